"""One PyLayer in every framework, eager and compiled, against gradients worked out by hand."""

import numpy
import pytest

from tests.reference import close, random

from .ops import Everything, Faulty, InPlace, Inverse, Product, Reverse, StraightThrough, Three
from .settings import ALL, COMPILED, EAGER, OTHER_COMPILERS, weights

X, W, V = (random(3, 2, seed=seed) for seed in range(3))
dY = weights((3, 2))
IDS = numpy.array([4, 5, 6], "int32")


def over(settings, slow=()):
    marks = dict.fromkeys(slow, pytest.mark.slow)
    params = [pytest.param(run, id=key, marks=marks.get(key, ())) for key, run in settings.items()]
    return pytest.mark.parametrize("run", params)


@over(ALL | OTHER_COMPILERS, slow=["dynamic", "inductor"])
def test_gradient_reversal_and_a_straight_through_estimator(run):
    def function(x, w, v):
        reversed_, rounded = Reverse.apply(x, scale=0.5), StraightThrough.apply(w)
        # Paddle's compiler overwrites any returned value that is the left side of a sum.
        return Reverse.apply(v) + 3 * v + reversed_ + rounded, reversed_, rounded

    (_, reversed_, rounded), (dX, dW, dV) = run(function, X, W, V)
    close(reversed_, X)
    close(dX, -0.5 * dY)
    close(rounded, numpy.round(W * 2) / 2)
    close(dW, dY / (1 + W * W))
    close(dV, 2 * dY)


@over(ALL)
def test_all_five_methods_with_nested_keyword_integer_and_plain_values(run):
    def function(x, w, v, unused, ids):
        y, more, ids, nothing = Everything.apply(table={"w": v, "v": unused}, ids=ids, pair=[x, w])
        assert more["label"] == "x!"
        assert nothing is None
        return y + more["constant"], ids

    (Y, ids), gradients = run(function, X, W, V, V, IDS)
    close(Y, X * W + X + 1)
    close(ids, IDS + 1)
    close(gradients, [3 * dY * W, dY * X, 2 * dY * V, 0 * dY])


@over(ALL, slow=["torch.compile"])
def test_an_output_with_no_gradient_gets_zeros_or_none(run):
    def function(x, w):
        return Three.apply(x, True)[0] + Three.apply(w, False)[0]

    _, (dX, dW) = run(function, X, W)
    close(dX, dY)
    # torch.compile traces backward before it knows which outputs are used.
    close(dW, dY + (1 if run is COMPILED["torch.compile"] else 2))


@over(ALL, slow=["torch.compile"])
def test_changes_in_place_repeated_arguments_and_constant_ones(run):
    def function(x, w, ids):
        constant = Reverse.apply(ids)
        return InPlace.apply(x) + x + Product.apply(w, w), constant

    (Y, ids), (dX, dW) = run(function, X, W, IDS)
    close(Y, 3 * X + W * W)
    close(ids, IDS)
    close(dX, dY * (2 * X + 1) + dY)
    close(dW, 11 * dY * W)


@over(EAGER)
def test_a_tensor_can_be_an_attribute_in_eager_code(run):
    _, (dX,) = run(lambda x: Inverse.apply(x, "attribute"), X)
    close(dX, -dY / X**2)


@over(COMPILED)
def test_a_tensor_as_an_attribute_is_refused_while_tracing(run):
    def function(x):
        return Inverse.apply(x, "attribute")

    with pytest.raises(Exception, match=r"Inverse.forward keeps a tensor in ctx.square.*save_for"):
        run(function, X)


@over(ALL, slow=["torch.compile"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("number", r"Faulty.backward returned 2 gradient.*got 1 tensor.*: x. Return one"),
        ("rank", r"Faulty.backward returned a gradient of shape \(\w+,\) for x, which has"),
        ("signature", r"Faulty.forward returned 2 tensor.*one parameter for each"),
    ],
)
def test_wrong_gradients_get_an_error_with_the_class_and_the_fix(run, fault, message):
    def function(x):
        return Faulty.apply(x, fault)

    with pytest.raises(Exception, match=message):
        run(function, X)


@over(ALL | {"xla": OTHER_COMPILERS["xla"]}, slow=["torch.compile", "xla"])
def test_a_wrong_size_is_found_even_if_it_is_unknown_while_tracing(run):
    def function(x):
        return Faulty.apply(x, "rows")

    unnamed = run in (COMPILED["to_static"], OTHER_COMPILERS["xla"])
    with pytest.raises(Exception, match="(?i)reshape" if unnamed else r"Faulty.backward.* shape"):
        run(function, X)
