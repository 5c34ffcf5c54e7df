"""What is particular to Equinox and to Haiku."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy
import pytest
from thinc.api import SGD, ArgsKwargs, Linear

import thinc_shims as ts
from tests.kits.equinox_kit import Module
from tests.reference import close, random, train

X, KEY = random(8, 4), jax.random.key(0)


@ts.register("tests.equinox_scale.v1")
class Scale(eqx.Module):
    factor: jax.Array

    def __init__(self, width):
        self.factor = jnp.ones(width)

    def __call__(self, x):
        return (x - x.mean(axis=0)) * self.factor


def test_a_module_is_mapped_over_the_batch_unless_told_otherwise():
    close(ts.wrap(Scale(4)).predict(X), X - X.mean(axis=1, keepdims=True))
    whole = ts.wrap(Scale(4), vmap=False)
    for model in (whole, whole.copy(), ts.wrap(None).from_bytes(whole.to_bytes())):
        close(model.predict(X), X - X.mean(axis=0))
    with pytest.raises(ts.ShimError, match="vmap=False"):
        ts.wrap(Scale(4)).predict((X, X[:3]))
    with pytest.raises(ts.ShimError, match="Only an Equinox module"):
        ts.JaxWrapper(jnp.multiply, jnp.ones(4), vmap=False)


@pytest.mark.parametrize("given", ["alone", "with its state"])
def test_weights_and_state_follow_equinoxs_own_loop(given):
    module = Module(5, 0.0, True)
    twin, state = eqx.nn.make_with_state(lambda: module)()
    model = ts.wrap(module if given == "alone" else (twin, state))
    train(model, SGD(0.1, grad_clip=0.0, L2=0.0), 3, X)

    def run(twin, state):
        return jax.vmap(lambda x: twin(x, state.substate(twin), key=KEY), 0, (0, None), "rows")(X)

    def loss(twin, state):
        Y, state = run(twin, state)
        return ((Y - 1) ** 2).sum() / 2, state

    for _ in range(3):
        slopes, state = eqx.filter_grad(loss, has_aux=True)(twin, state)
        twin = eqx.apply_updates(twin, jax.tree.map(lambda x: -0.1 * x, slopes))
    close(model.predict(X), run(eqx.nn.inference_mode(twin), state)[0], 1e-3)
    close(model.shims[0].module.params.last.weight, twin.last.weight, 1e-3)
    assert "dropout.p" not in ts.parameters(model)


def test_a_module_without_its_state_is_refused():
    with pytest.raises(ts.ShimError, match=r"wrap\(\(model, state\)\)"):
        ts.wrap(eqx.nn.make_with_state(Module)(5, 0.0, True)[0])


@pytest.mark.parametrize("inference", [False, True])
def test_each_example_has_its_own_dropout_whatever_mode_the_module_came_in(inference):
    model, ones = ts.wrap(eqx.nn.Dropout(0.5, inference=inference)), numpy.ones((2, 64), "float32")
    first, second = model.begin_update(ones)[0]
    assert set(first) == {0, 2} and (first != second).any()
    assert (model.predict(ones) == 1).all()


def test_a_function_is_told_of_inference():
    def apply(params, x, *, key=None, inference=False):
        return eqx.nn.Dropout(0.5)(x * params, key=key, inference=inference)

    model = ts.JaxWrapper(apply, jnp.ones(4))
    assert (model.predict(X) == X).all() and (model.begin_update(X)[0] == 0).any()


def linear(x):
    return hk.Linear(2)(x)


@pytest.mark.parametrize("transform", [hk.transform, hk.transform_with_state])
@pytest.mark.parametrize("has_key", [True, False])
def test_each_kind_of_transformed_function_is_built_trained_and_loaded(transform, has_key):
    function = transform(linear) if has_key else hk.without_apply_rng(transform(linear))
    model = train(ts.wrap(function), SGD(0.1), 2)
    params = model.shims[0].module.params
    expected = X @ params["linear"]["w"] + params["linear"]["b"]
    assert params["linear"]["b"].any()
    given = params if transform is hk.transform else (params, {})
    loaded = ts.wrap(function).from_bytes(model.to_bytes())
    for each in (model, loaded, ts.JaxWrapper(function.apply, given)):
        close(each.predict(X), expected)


def test_a_caller_may_still_fill_haikus_rng():
    function = hk.transform(lambda x: hk.dropout(hk.next_rng_key(), 0.5, linear(x)))
    params = function.init(KEY, X)

    def with_key(model, X, is_train):
        return ArgsKwargs((KEY, jnp.asarray(X)), {}), lambda dX: dX

    model = ts.JaxWrapper(function.apply, params, convert_inputs=with_key)
    close(model.predict(X), function.apply(params, KEY, X))
    plain = hk.transform(linear)
    for inputs in ((None, X), {"rng": None, "x": X}, {"x": X}):
        close(ts.JaxWrapper(plain.apply, params).predict(inputs), plain.apply(params, None, X))
    filled = ts.JaxWrapper(function.apply, params)
    assert (filled.begin_update(X)[0] != filled.begin_update(X)[0]).any()


@pytest.mark.parametrize(
    ("obj", "advice"),
    [
        (linear, r"JaxWrapper\(apply, params\)"),
        (hk.multi_transform(lambda: (linear, (linear,))), r"f\.apply\[0\]"),
        (eqx.nn.State(None), r"wrap\(\(model, state\)\)"),
        ({"W": X}, "load_state_dict"),
        (Linear(), "Thinc layer already"),
        ([Scale(1), Scale(1)], "chain"),
    ],
)
def test_what_wrap_cannot_take_is_told_the_way_in(obj, advice):
    with pytest.raises(ts.ShimError, match=advice):
        ts.wrap(obj)


def test_an_equinox_sequential_that_would_drop_the_mask_is_refused():
    class Block(eqx.Module):
        def __call__(self, x, mask=None, *, key=None):
            return x - x.mean(0, where=None if mask is None else mask[:, None])

    items, relu = [random(2, 4), random(5, 4)], eqx.nn.Lambda(jax.nn.relu)
    close(ts.wrap_sequences(eqx.nn.Sequential([relu])).predict(items)[0], items[0].clip(0))
    with pytest.raises(ts.ShimError, match="can't pass the mask"):
        ts.wrap_sequences(eqx.nn.Sequential([relu, eqx.nn.Sequential([Block()])])).predict(items)
