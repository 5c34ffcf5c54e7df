"""What differs between the frameworks: variables, transformations and second derivatives."""

import gc
import weakref

import jax
import keras
import numpy
import paddle
import pytest
import tensorflow as tf
import torch
from flax import nnx

from tests.manual import run_code
from tests.reference import close, in_new_process, random
from thinc_shims import JaxWrapper, PyLayer, ShimError, gradients, wrap

from .ops import Inverse, Product, Reverse, StraightThrough
from .settings import ALL, COMPILED, EAGER, OTHER_COMPILERS, slow_but, weights

X, W = random(3, 2), random(3, 2, seed=1)
dY = weights((3, 2))


def second_torch(function):
    x = torch.tensor(2.0, requires_grad=True)
    (first,) = torch.autograd.grad(function(x), x, create_graph=True)
    return torch.autograd.grad(first, x)[0].item()


def second_tensorflow(function):
    x = tf.constant(2.0)
    with tf.GradientTape() as outer, tf.GradientTape() as inner:
        outer.watch(x)
        inner.watch(x)
        first = inner.gradient(function(x), x)
    return outer.gradient(first, x)


def second_paddle(function):
    x = paddle.to_tensor(2.0, stop_gradient=False)
    (first,) = paddle.grad(function(x), x, create_graph=True)
    return paddle.grad(first, x)[0].item()


SECOND = {
    "torch": second_torch,
    "tensorflow": second_tensorflow,
    "tf.function": lambda function: tf.function(
        lambda: second_tensorflow(function), autograph=False
    )(),
    "jax": lambda function: jax.grad(jax.grad(function))(2.0),
    "jax.jit": lambda function: jax.grad(jax.grad(jax.jit(function)))(2.0),
    "paddle": second_paddle,
}


@pytest.mark.parametrize("name", slow_but(SECOND, *EAGER))
def test_a_second_derivative_is_right_or_refused(name):
    second = SECOND[name]
    close(second(lambda x: Inverse.apply(x, "input")), 2 / 2**3)
    close(second(lambda x: Inverse.apply(x, "output")), 2 / 2**3)
    close(second(lambda x: Reverse.apply(x) * Reverse.apply(x)), 2.0)
    for using in ["hidden", "attribute"] if name in EAGER else ["hidden"]:
        with pytest.raises((ShimError, OSError), match="second derivative through Inverse"):
            second(lambda x, using=using: Inverse.apply(x, using))


class OnTheHost(PyLayer):
    @staticmethod
    def forward(ctx, x):
        array = x.numpy() if hasattr(x, "numpy") else numpy.asarray(x)
        ctx.factor = float(numpy.sign(array).sum() + array.mean())
        return x * ctx.factor

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.factor


@pytest.mark.parametrize("name", slow_but([*EAGER, "sot"], *EAGER))
def test_eager_methods_can_read_their_tensors(name):
    def function(x):
        return OnTheHost.apply(x)

    _, (dX,) = (EAGER | OTHER_COMPILERS)[name](function, X)
    close(dX, dY * (numpy.sign(X).sum() + X.mean()))


class Branching(PyLayer):
    @staticmethod
    def forward(ctx, x):
        if x[0, 0] > 0:  # noqa: SIM108
            y = Reverse.apply(x) * 2
        else:
            y = x * 3
        return y

    @staticmethod
    def backward(ctx, dy):
        return Reverse.apply(dy) * 5


@pytest.mark.parametrize("name", ["tf.function", "to_static"])
def test_compilers_that_convert_control_flow_do_so_in_the_methods(name):
    def function(x, w):
        return Branching.apply(x) + Branching.apply(w)

    (Y,), (dX, _) = COMPILED[name](function, abs(X), -abs(W))
    close(Y, 2 * abs(X) - 3 * abs(W))
    close(dX, 5 * dY)


class TorchModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.tensor(W))

    def forward(self, x):
        return Product.apply(x, self.w)


class KerasModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.w = self.add_weight(shape=W.shape, initializer=lambda *_, **__: W, name="w")

    def call(self, x):
        return Product.apply(x, self.w)


class TensorFlowModel(tf.Module):
    def __init__(self):
        self.w = tf.Variable(W)

    def __call__(self, x):
        return Product.apply(x, self.w)


class FlaxModel(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jax.numpy.asarray(W))

    def __call__(self, x):
        return Product.apply(x, self.w)


class PaddleModel(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.w = self.create_parameter(W.shape, default_initializer=paddle.nn.initializer.Assign(W))

    def forward(self, x):
        return Product.apply(x, self.w)


MODELS = {
    "torch": lambda: wrap(TorchModel()),
    "keras": lambda: wrap(KerasModel()),
    "tf.Module": lambda: wrap(TensorFlowModel()),
    "flax": lambda: wrap(FlaxModel()),
    "jax": lambda: JaxWrapper(lambda params, x: Product.apply(x, params["w"]), {"w": W}),
    "paddle": lambda: wrap(PaddleModel()),
    "to_static": lambda: wrap(paddle.jit.to_static(PaddleModel(), full_graph=True, backend=None)),
}


@pytest.mark.parametrize("name", MODELS)
def test_in_a_wrapped_model_with_a_variable_as_an_argument(name):
    model = MODELS[name]().initialize(X)
    close(model.predict(X), X * W)
    close(model.begin_update(X)[1](dY), dY * W)
    close(list(gradients(model).values()), [10 * dY * X])


def test_vmap_in_jax():
    expected = 1 / (1 + X * X)
    close(jax.jit(jax.vmap(jax.grad(lambda x: StraightThrough.apply(x).sum())))(X), expected)
    close(jax.jit(jax.grad(lambda x: jax.vmap(StraightThrough.apply)(x).sum()))(X), expected)


def test_vmap_in_torch():
    per_row = torch.func.vmap(torch.func.grad(lambda x: StraightThrough.apply(x).sum()))
    close(per_row(torch.tensor(X)), 1 / (1 + X * X))


def test_a_trainable_value_that_is_not_an_argument_is_refused():
    class Hidden(PyLayer):
        @staticmethod
        def forward(ctx, x, get):
            return x * get()

    with pytest.raises(ShimError, match=r"Hidden.forward uses a value.*Pass it as an argument"):
        jax.grad(lambda w: Hidden.apply(jax.numpy.ones(()), lambda: w))(2.0)
    variable = tf.Variable(2.0, name="w")
    with pytest.raises(ShimError, match=r"Hidden.forward uses the trainable variable w"):
        Hidden.apply(tf.ones(()), lambda: variable)


def test_tensors_that_cant_be_used_are_refused():
    with pytest.raises(ShimError, match=r"Product.apply.*a is from torch, b is from jax"):
        Product.apply(torch.ones(1), jax.numpy.ones(1))
    with pytest.raises(ShimError, match="Reverse takes and returns dense tensors, not a Ragged"):
        Reverse.apply(tf.ragged.constant([[1.0], []]))
    with pytest.raises(ShimError, match=r"symbolic Keras tensor.*Lambda\(Reverse.apply\)"):
        Reverse.apply(keras.Input((2,)))


def test_in_a_functional_keras_model_that_is_fitted():
    inputs, dense = keras.Input((2,)), keras.layers.Dense(2, use_bias=False)
    model = keras.Model(inputs, keras.layers.Lambda(Reverse.apply)(dense(inputs)))
    before = dense.kernel.numpy()
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(X, W, verbose=0)
    close(dense.kernel.numpy(), before + 0.1 * X.T @ (X @ before - W) * 2 / W.size)


def test_a_sparse_gradient_in_tensorflow_arrives_dense():
    rows = numpy.array([2, 2, 0], "int32")
    _, (dX,) = EAGER["tensorflow"](lambda x: tf.gather(Reverse.apply(x), rows), X)
    close(dX, [-dY[2], [0, 0], -dY[0] - dY[1]])


@pytest.mark.slow
def test_a_saved_model_keeps_the_gradient(tmp_path):
    module = tf.Module()
    module.call = tf.function(StraightThrough.apply).get_concrete_function(tf.TensorSpec([None, 2]))
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    close(EAGER["tensorflow"](loaded.call, X)[1], [dY / (1 + X * X)])


@pytest.mark.slow
def test_a_compiled_torch_transform_is_refused_and_gives_no_zeros():
    with pytest.raises(Exception, match=r"can't keep Reverse.backward inside a torch.func"):
        COMPILED["torch.compile"](lambda x: torch.vmap(Reverse.apply)(x), X)


@pytest.mark.slow
def test_torch_compiles_once_and_runs_without_gradients():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: Reverse.apply(x), fullgraph=True, backend="aot_eager")
    with torch.inference_mode(), torch._dynamo.config.patch(error_on_recompile=True):
        for function in compiled, Reverse.apply, compiled:
            close(function(torch.tensor(X)), X)


@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_the_caller_may_change_inputs_and_outputs_in_place(name):
    def function(x):
        hidden = x * 1
        y = Reverse.apply(hidden)
        y.add_(x)
        hidden.add_(y)
        return hidden

    (Y,), (dX,) = ALL[name](function, X)
    close([Y, dX], [3 * X, dY])


@pytest.mark.parametrize(
    "make",
    [lambda: torch.ones(2, requires_grad=True), lambda: paddle.to_tensor(X, stop_gradient=False)],
)
def test_a_call_that_is_never_differentiated_is_freed(make):
    class Using(str):
        pass

    for using in map(Using, ["output", "hidden"]):
        Inverse.apply(make(), using)
        reference = weakref.ref(using)
        del using
        gc.collect()
        assert reference() is None


@pytest.mark.slow
def test_the_first_call_may_be_a_compiled_one_and_imports_no_other_framework():
    in_new_process(
        """
        import sys, torch
        from tests.pylayer.ops import Reverse
        x = torch.ones(2, requires_grad=True)
        compiled = torch.compile(lambda x: Reverse.apply(x), fullgraph=True, backend="aot_eager")
        compiled(x).sum().backward()
        assert x.grad.tolist() == [-1, -1]
        assert not sys.modules.keys() & {"tensorflow", "jax", "paddle"}
        """
    )


def test_the_code_in_the_manual_runs():
    close(run_code("docs/pylayer.md").x.grad, [-0.5, -0.5])
