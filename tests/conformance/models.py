"""Functions for a kit's `custom`. They stand at module level so that pickle finds them."""

from tests.reference import evaluate, random, slope

X, W, DY = random(5, 4), random(4, 3), random(5, 3)


def linear(F, w, X):
    return X @ w.W


def squashed(F, w, X):
    return F.sigmoid(X @ w.W)


def two_heads(F, w, X):
    return X @ w.W, F.tanh(X @ w.V)


def square(F, w, X):
    return F.tanh(X @ w.W)


def expected_gradients(function, weights, X, dY):
    """dX, and the gradient of each weight."""

    def loss(weights, X):
        return (evaluate(function, weights, X) * dY).sum()

    return slope(lambda X: loss(weights, X), X), {
        name: slope(lambda value, name=name: loss({**weights, name: value}, X), array)
        for name, array in weights.items()
    }
