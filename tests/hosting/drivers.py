"""Each host, used as its own users would use it.

`gradients(hosted, function, *X)` differentiates the sum of `function(f, *X)` times `cotangent`,
where `f` calls the hosted model. It gives the output, the gradient of each float input, and the
weights' gradients in the model's order. `train` takes steps of the host's SGD on a squared error.
"""

import functools
import importlib

import numpy

import thinc_shims
from tests.reference import random

RATE = 0.05


def cotangent(Y):
    return random(*Y.shape, seed=9)


def once(f, *X):
    return f(*X)


def is_float(array):
    return array.dtype.kind == "f"


class Driver:
    def __init__(self, compiled=False):
        self.compiled = compiled

    @functools.cached_property
    def lib(self):
        return importlib.import_module(self.name)

    def host(self, model, **options):
        return getattr(thinc_shims, f"as_{self.name}")(model, **options)


class Torch(Driver):
    name = "torch"

    def callable(self, hosted, training):
        hosted.train(training)
        return self.lib.compile(hosted, backend="aot_eager") if self.compiled else hosted

    def call(self, hosted, *X, training=False):
        with self.lib.no_grad():
            return self.callable(hosted, training)(*map(self.lib.tensor, X)).numpy()

    def gradients(self, hosted, function, *X, training=True):
        tensors = [self.lib.tensor(x, requires_grad=is_float(x)) for x in X]
        hosted.zero_grad()
        Y = function(self.callable(hosted, training), *tensors)
        Y.backward(self.lib.tensor(cotangent(Y)))
        dX = [x.grad.numpy() for x in tensors if x.requires_grad]
        d_weights = [x.grad.numpy() for x in hosted.parameters() if x.requires_grad]
        return Y.detach().numpy(), dX, d_weights

    def train(self, hosted, X, truth, steps):
        optimizer, f = self.lib.optim.SGD(hosted.parameters(), RATE), self.callable(hosted, True)
        for _ in range(steps):
            optimizer.zero_grad()
            ((f(self.lib.tensor(X)) - self.lib.tensor(truth)) ** 2).mean().backward()
            optimizer.step()

    def weights(self, hosted):
        return [x.numpy().copy() for x in hosted.state_dict().values()]

    def assign(self, hosted, arrays):
        pairs = zip(hosted.state_dict(), arrays, strict=True)
        hosted.load_state_dict({key: self.lib.tensor(x) for key, x in pairs})


class Paddle(Driver):
    name = "paddle"

    def callable(self, hosted, training):
        hosted.train() if training else hosted.eval()
        return hosted

    def call(self, hosted, *X, training=False):
        with self.lib.no_grad():
            return self.callable(hosted, training)(*map(self.lib.to_tensor, X)).numpy()

    def gradients(self, hosted, function, *X, training=True):
        tensors = [self.lib.to_tensor(x, stop_gradient=not is_float(x)) for x in X]
        hosted.clear_gradients()
        Y = function(self.callable(hosted, training), *tensors)
        Y.backward(self.lib.to_tensor(cotangent(Y)))
        dX = [x.grad.numpy() for x in tensors if not x.stop_gradient]
        return Y.numpy(), dX, [x.grad.numpy() for x in hosted.parameters() if not x.stop_gradient]

    def train(self, hosted, X, truth, steps):
        optimizer = self.lib.optimizer.SGD(RATE, parameters=hosted.parameters())
        f = self.callable(hosted, True)
        for _ in range(steps):
            optimizer.clear_grad()
            ((f(self.lib.to_tensor(X)) - self.lib.to_tensor(truth)) ** 2).mean().backward()
            optimizer.step()

    def weights(self, hosted):
        return [x.numpy() for x in hosted.state_dict().values()]

    def assign(self, hosted, arrays):
        hosted.set_state_dict(dict(zip(hosted.state_dict(), arrays, strict=True)))


class Keras(Driver):
    name = "keras"

    def staged(self, function):
        import tensorflow as tf

        return tf.function(function, autograph=False) if self.compiled else function

    def call(self, hosted, *X, training=False):
        return self.staged(lambda *X: hosted(*X, training=training))(*X).numpy()

    def gradients(self, hosted, function, *X, training=True):
        import tensorflow as tf

        def step(*tensors):
            floats = [x for x in tensors if x.dtype.is_floating]
            with tf.GradientTape() as tape:
                tape.watch(floats)
                Y = function(functools.partial(hosted, training=training), *tensors)
            sources = (floats, hosted.trainable_weights)
            return Y, *tape.gradient(Y, sources, tf.constant(cotangent(Y)))

        return tf.nest.map_structure(numpy.array, self.staged(step)(*map(tf.constant, X)))

    def train(self, hosted, X, truth, steps):
        model = self.lib.Sequential([self.lib.Input(X.shape[1:]), hosted])
        model.compile(self.lib.optimizers.SGD(RATE), "mse", run_eagerly=not self.compiled)
        for _ in range(steps):
            model.train_on_batch(X, truth)

    def weights(self, hosted):
        return hosted.get_weights()

    def assign(self, hosted, arrays):
        hosted.set_weights(arrays)


class Jax(Driver):
    name = "jax"

    def staged(self, function):
        return self.lib.jit(function) if self.compiled else function

    def call(self, hosted, *X, training=False):
        return numpy.array(self.staged(lambda *X: hosted(*X, training=training))(*X))

    def gradients(self, hosted, function, *X, training=True):
        def step(params, *tensors):
            def apply(params, *tensors):
                f = functools.partial(hosted.apply, params, training=training)
                return function(f, *tensors)

            Y, pullback = self.lib.vjp(apply, params, *tensors)
            d_params, *dX = pullback(cotangent(Y))
            return Y, [x for x, given in zip(dX, X, strict=True) if is_float(given)], d_params

        found = self.staged(step)(hosted.params, *X)
        Y, dX, d_params = self.lib.tree.map(numpy.array, found)
        return Y, dX, [d_params[path] for path in hosted.params]

    def train(self, hosted, X, truth, steps):
        import optax

        def loss(params):
            return ((hosted.apply(params, X, training=True) - truth) ** 2).mean()

        @self.staged
        def step(params, state):
            updates, state = optimizer.update(self.lib.grad(loss)(params), state)
            return optax.apply_updates(params, updates), state

        optimizer, params = optax.sgd(RATE), hosted.params
        state = optimizer.init(params)
        for _ in range(steps):
            params, state = step(params, state)
        hosted.params = params

    def weights(self, hosted):
        return [numpy.array(x) for x in hosted.params.values()]

    def assign(self, hosted, arrays):
        hosted.params = dict(zip(hosted.params, arrays, strict=True))


DRIVERS = {
    "torch": Torch(),
    "keras": Keras(),
    "jax": Jax(),
    "paddle": Paddle(),
    "torch.compile": Torch(compiled=True),
    "tf.function": Keras(compiled=True),
    "jax.jit": Jax(compiled=True),
}
