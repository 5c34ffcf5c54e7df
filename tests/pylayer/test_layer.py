"""A PyLayer as a Thinc layer, and the checks that no framework changes."""

import dataclasses
import pickle

import numpy
import pytest
from thinc.api import Linear, chain
from thinc.types import ArgsKwargs, Ragged

from tests.reference import close, random
from thinc_shims import PyLayer, ShimError

from .ops import Everything, Faulty, InPlace, Inverse, Product, Reverse, StraightThrough, Three

X, W, V, dY = (random(3, 2, seed=seed) for seed in range(4))


def define(forward, backward=None):
    methods = {"forward": staticmethod(forward)}
    return type(
        "Op", (PyLayer,), methods | ({"backward": staticmethod(backward)} if backward else {})
    )


def test_gradient_reversal_reverses_the_gradient_of_the_layer_before():
    linear = Linear(2, 2)
    model = chain(linear, Reverse.as_layer(scale=0.5)).initialize(X)
    Y, backprop = model.begin_update(X)
    close(Y, linear.predict(X))
    close(backprop(dY), -0.5 * dY @ linear.get_param("W"))
    close(linear.get_grad("W"), -0.5 * dY.T @ X)


def test_a_straight_through_estimator_also_after_a_copy_and_a_pickle():
    layer = StraightThrough.as_layer(step=0.25)
    for each in layer, layer.copy(), pickle.loads(pickle.dumps(layer)):
        Y, backprop = each.from_bytes(layer.to_bytes()).begin_update(X)
        close(Y, numpy.round(X * 4) / 4)
        close(backprop(dY), dY / (1 + X * X))


def test_the_gradient_has_the_structure_of_the_input():
    ids = numpy.arange(3)
    given = {"table": {"w": V, "v": V}, "ids": ids, "pair": [X, W]}
    (Y, more, _, nothing), backprop = Everything.as_layer(label="y").begin_update(given)
    close(Y, X * W)
    assert (more["label"], nothing) == ("y!", None)
    dX = backprop((dY, {"constant": dY}, None, None))
    close(dX["pair"], [3 * dY * W, dY * X])
    close([dX["table"]["w"], dX["table"]["v"]], [2 * dY * V, 0 * V])
    close(dX["ids"], [0, 0, 0])
    dX = Product.as_layer().begin_update(ArgsKwargs((), {"b": W, "a": X}))[1](dY)
    close([dX.kwargs["a"], dX.kwargs["b"]], [dY * W, 10 * dY * X])
    close(Product.as_layer(b=W).begin_update(X)[1](dY), dY * W)
    close(Product.as_layer().begin_update((X, X))[1](dY), [dY * X, 10 * dY * X])


@pytest.mark.parametrize(("materialize", "added"), [(True, 0), (False, 2)])
def test_an_output_with_no_gradient_gets_zeros_or_none(materialize, added):
    _, backprop = Three.as_layer(materialize=materialize).begin_update(X)
    close(backprop((dY, None, dY)), dY + added)


def test_nobody_sees_anybody_elses_changes_in_place():
    given, gradient = X.copy(), dY.copy()
    Y, backprop = InPlace.as_layer().begin_update(given)
    close(given, X)
    Y[...] = given[...] = 0
    for _ in range(2):
        close(backprop(gradient), dY * (2 * X + 1))


def test_each_call_has_its_own_context():
    layer = Inverse.as_layer(using="attribute")
    first, second = layer.begin_update(X)[1], layer.begin_update(W)[1]
    close([first(dY), second(dY)], [-dY / X**2, -dY / W**2])


def test_numpy_scalars_are_options_going_in_and_arrays_coming_out():
    op = define(lambda ctx, x, k: (x * k).sum(), lambda ctx, dy: numpy.full((3, 2), dy))
    Y, backprop = op.as_layer(k=numpy.float64(2)).begin_update(X)
    dX = backprop(numpy.ones(()))
    close(Y, 2 * X.sum())
    assert Y.dtype == dX.dtype == "float32"


def test_dataclasses_defaults_and_any_number_of_arguments():
    @dataclasses.dataclass
    class Pair:
        a: numpy.ndarray
        name: str

    op = define(lambda ctx, *xs, bias=V: xs[0].a + xs[1] + bias, lambda ctx, dy: (dy, 2 * dy, None))
    Y, backprop = op.as_layer().begin_update((Pair(X, "a"), W))
    d_pair, dW = backprop(dY)
    close([Y, d_pair.a, dW], [X + W + V, dY, 2 * dY])


@pytest.mark.parametrize("gradients", [lambda dy: [dy, -dy], lambda dy: ([dy, -dy],)])
def test_the_gradients_of_a_list_are_flat_or_nested(gradients):
    op = define(lambda ctx, xs: xs[0] - xs[1], lambda ctx, dy: gradients(dy))
    close(op.as_layer().begin_update(([X, W],))[1](dY), ([dY, -dY],))


def test_plain_arguments_and_attributes_stay_the_same_objects():
    def forward(ctx, x, log):
        ctx.log = log
        return x

    log = []
    layer = define(forward, lambda ctx, dy: ctx.log.append(ctx.saved_tensor())).as_layer(log=log)
    close(layer.begin_update(X)[1](dY), 0 * X)
    assert log == [None]


def marks_another(ctx, x):
    ctx.mark_non_differentiable(x * 2)
    return x * 2


def first_value(ctx, table):
    return table["a"]


TABLE = ({"a": X, "b": W},)


@pytest.mark.parametrize(
    ("layer", "given", "message"),
    [
        (Faulty.as_layer(fault="number"), X, "Faulty.backward returned 2 gradient"),
        (Faulty.as_layer(fault="rows"), X, r"shape \(1, 2\) for x, which has shape \(3, 2\)"),
        (Faulty.as_layer(fault="type"), X, "returned a float as the gradient of x"),
        (Faulty.as_layer(), X, "Can't call Faulty.forward.*'fault'"),
        (Reverse.as_layer(scale=1), {"x": X, "scale": 2}, "'scale' from both"),
        (Reverse.as_layer(), X[:2], r"Reverse: dY has shape \(3, 2\), but the output has"),
        (Reverse.as_layer(), Ragged(X, numpy.array([3])), "Reverse got no tensors.*with_array"),
        (Three.as_layer(materialize=True), X, "Three: dY is a ndarray, but the output is a tuple"),
        (PyLayer.as_layer(), X, "PyLayer has no forward"),
        (define(lambda ctx, x: x).as_layer(), X, "Op has no backward"),
        (define(lambda ctx, x: None).as_layer(), X, "Op.forward returned a NoneType"),
        (define(marks_another).as_layer(), X, "Op.forward marked a tensor.*did not return"),
        (define(first_value, lambda ctx, dy: (dy, None)).as_layer(), TABLE, "the same keys"),
        (define(first_value, lambda ctx, dy: {"c": dy}).as_layer(), TABLE, "other keys"),
    ],
)
def test_a_mistake_gets_an_error_with_the_class(layer, given, message):
    with pytest.raises(ShimError, match=message):
        layer.begin_update(given)[1](dY)
