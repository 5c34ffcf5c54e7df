"""Train a Keras model, which runs on TensorFlow, with optax under `jax.jit`."""

import argparse
from typing import Any

import jax
import keras
import numpy
import optax
import sklearn.datasets

from thinc_shims import as_jax, fix_random_seed, wrap

TRAINING_ROWS = 1400


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args(argv)
    fix_random_seed(0)
    X, y = sklearn.datasets.load_digits(return_X_y=True)
    X = (X / 16).astype("float32")

    layers = [keras.layers.Dense(128, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(10)]
    network = keras.Sequential([keras.Input((64,)), *layers])
    hosted, optimizer = as_jax(wrap(network)), optax.adam(0.01)

    def loss(params: Any, X: jax.Array, y: jax.Array) -> jax.Array:
        logits = hosted.apply(params, X, training=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @jax.jit
    def step(params: Any, state: Any, X: jax.Array, y: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(params, X, y)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    params = hosted.params
    state = optimizer.init(params)
    for epoch in range(1, args.epochs + 1):
        for rows in numpy.random.permutation(TRAINING_ROWS).reshape(-1, 50):
            params, state, value = step(params, state, X[rows], y[rows])
        print(f"Epoch {epoch}: loss {value:.3f}")

    hosted.params = params  # The Keras model itself now holds the trained weights.
    guesses = numpy.argmax(network(X[TRAINING_ROWS:]), axis=1)
    accuracy = float((guesses == y[TRAINING_ROWS:]).mean())
    print(f"Held-out accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
