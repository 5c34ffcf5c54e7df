"""A tiny framework on NumPy, with reverse-mode autodiff. It knows nothing of thinc-shims."""

import numpy

# Like the real frameworks, it lets a NaN or an overflow pass in silence.
quietly = numpy.errstate(all="ignore")


class Random:
    """The framework's global random state, from which new layers draw."""

    generator = numpy.random.default_rng()


class Tensor:
    """An array, with its parents and the function that gives each of them its gradient."""

    def __init__(self, value, *parents):
        self.value, self.parents = numpy.asarray(value), parents

    @property
    def shape(self):
        return self.value.shape

    @quietly
    def __add__(self, other):
        return Tensor(self.value + value_of(other), (self, lambda d: d), (other, lambda d: d))

    @quietly
    def __mul__(self, other):
        a, b = self.value, value_of(other)
        return Tensor(a * b, (self, lambda d: d * b), (other, lambda d: d * a))

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other):
        return self + other * -1

    @quietly
    def __pow__(self, power):
        a = self.value
        return Tensor(a**power, (self, lambda d: d * power * a ** (power - 1)))

    @quietly
    def __matmul__(self, other):
        a, b = self.value, other.value
        return Tensor(
            a @ b,
            (self, lambda d: d @ b.swapaxes(-1, -2)),
            (other, lambda d: a.swapaxes(-1, -2) @ d),
        )

    def __getitem__(self, index):
        index, shape = value_of(index), self.shape

        def scatter(d):
            result = numpy.zeros(shape, d.dtype)
            numpy.add.at(result, index, d)
            return result

        return Tensor(self.value[index], (self, scatter))


class Variable(Tensor):
    def __init__(self, value, kind="trainable"):
        super().__init__(value)
        self.kind = kind


def value_of(x):
    return x.value if isinstance(x, Tensor) else x


def tanh(X):
    Y = numpy.tanh(X.value)
    return Tensor(Y, (X, lambda d: d * (1 - Y * Y)))


def where(mask, X):
    mask = value_of(mask)
    return Tensor(numpy.where(mask, X.value, 0), (X, lambda d: numpy.where(mask, d, 0)))


@quietly
def total(X, axis=None):
    """Sum all elements, or with `axis=0` the rows."""
    shape = X.shape
    return Tensor(X.value.sum(axis), (X, lambda d: numpy.broadcast_to(d, shape)))


def transposed(X):
    return Tensor(X.value.swapaxes(-1, -2), (X, lambda d: d.swapaxes(-1, -2)))


@quietly
def backward(outputs, gradients):
    """Return the gradient of each tensor that the outputs depend on, by tensor."""
    found, order = {}, {}

    def visit(tensor):
        if isinstance(tensor, Tensor) and tensor not in order:
            for parent, _ in tensor.parents:
                visit(parent)
            order[tensor] = None

    def add(tensor, gradient):
        gradient = _unbroadcast(gradient, tensor.shape)
        found[tensor] = found[tensor] + gradient if tensor in found else gradient

    for output, gradient in zip(outputs, gradients, strict=True):
        if gradient is not None:
            visit(output)
            add(output, gradient.value)
    for tensor in reversed(order):
        for parent, pull in tensor.parents:
            if isinstance(parent, Tensor):
                add(parent, pull(found[tensor]))
    return {tensor: Tensor(gradient) for tensor, gradient in found.items()}


def _unbroadcast(gradient, shape):
    gradient = numpy.sum(gradient, tuple(range(numpy.ndim(gradient) - len(shape))))
    return gradient.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


class Module:
    training = False

    def walk(self, kind, prefix=""):
        """Yield the path and value of each attribute of this class, at any depth."""
        for name, value in vars(self).items():
            if isinstance(value, kind):
                yield prefix + name, value
            if isinstance(value, Module):
                yield from value.walk(kind, f"{prefix}{name}.")


class Dense(Module):
    """A dense layer, which without `nI` makes its weights at the first call."""

    def __init__(self, nO, nI=None):
        self.W, self.b = None, Variable(numpy.zeros(nO, "float32"))
        if nI is not None:
            self.build(nI)

    def build(self, nI):
        self.W = Variable(Random.generator.standard_normal((nI, *self.b.shape), "f") / nI**0.5)

    def __call__(self, X):
        if self.W is None:
            self.build(X.shape[-1])
        return X @ self.W + self.b


class BatchNorm(Module):
    is_held = False

    def __init__(self, width):
        ones, zeros = numpy.ones(width, "float32"), numpy.zeros(width, "float32")
        self.scale, self.offset = Variable(ones.copy()), Variable(zeros.copy())
        self.mean, self.variance = Variable(zeros, "buffer"), Variable(ones, "buffer")

    def __call__(self, X):
        mean, variance = self.mean, self.variance
        if self.training and not self.is_held:
            mean = total(X, 0) * (1 / X.shape[0])
            variance = total((X - mean) ** 2, 0) * (1 / X.shape[0])
            self.mean.value = (self.mean * 0.9 + mean * 0.1).value
            self.variance.value = (self.variance * 0.9 + variance * 0.1).value
        return (X - mean) * (variance + 1e-5) ** -0.5 * self.scale + self.offset


class Dropout(Module):
    """Dropout with a random state of its own, which is the seed of its next mask."""

    def __init__(self, rate):
        self.rate, self.state = rate, Variable(0, "rng")
        self.reseed(Random.generator)

    def reseed(self, generator):
        self.state.value = generator.integers(2**32, size=2, dtype="uint32")

    def __call__(self, X):
        if not self.training:
            return X
        generator = numpy.random.default_rng(self.state.value)
        self.reseed(generator)
        return where(generator.random(X.shape) >= self.rate, X) * (1 / (1 - self.rate))
