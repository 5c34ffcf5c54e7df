import pickle

import jax
import jax.numpy as jnp
import numpy
import pytest
from thinc.api import SGD, Adam

import thinc_shims
from tests.conformance.models import DY, W, X
from tests.reference import close, in_new_process, train
from thinc_shims import JaxWrapper, ShimError, gradients, parameters
from thinc_shims.arrays import aligned_copy


@jax.custom_vjp
def tripled_slope(X):
    return X


tripled_slope.defvjp(lambda X: (X, None), lambda _, dY: (3 * dY,))


@jax.jit
def winding(params, X):
    hidden = jax.checkpoint(lambda X: jnp.tanh(X @ params["W"]))(X)
    _, hidden = jax.lax.scan(lambda c, x: (jnp.sin(c + x), c * x), params["rest"][0], hidden)
    return jax.lax.cond(X.sum() > -99, tripled_slope, jnp.cos, hidden) * params["rest"][1]


def test_gradients_match_jax_grad_and_integers_stay():
    params = {"W": W, "rest": [numpy.ones(3), numpy.array(2)]}
    model = JaxWrapper(winding, params)
    dX = model.begin_update(X)[1](DY)
    loss = jax.grad(lambda *args: (winding(*args) * DY).sum(), (0, 1), allow_int=True)
    expected, expected_dX = loss(params, X)
    close(dX, expected_dX)
    model.finish_update(SGD(0.1, grad_clip=0.0))
    trained = model.shims[0].module.params
    close(trained["W"], W - 0.1 * expected["W"])
    close(trained["rest"][0], 1 - 0.1 * expected["rest"][0])
    assert trained["rest"][1] == 2


def test_params_can_be_assigned_and_frozen_with_one_trace_for_each_shape():
    traces = []
    model = JaxWrapper(lambda p, X: traces.append(X.shape) or X @ p["W"], {"W": W})
    function = train(model, Adam(), 3).shims[0].module
    function.params = {"W": -W}
    close(model.begin_update(X)[0], X @ -W)
    function.params["W"] = 2 * W
    close(model.begin_update(X)[0], X @ W * 2)
    assert traces == [(8, 4), (5, 4)]
    function.frozen = {"W"}
    assert (parameters(train(model, Adam()))["W"] == 2 * W).all()
    function.frozen = {"V"}
    with pytest.raises(ShimError, match="Can't freeze 'V'"):
        model.predict(X)


def test_an_unused_output_gives_no_nan_and_a_stopped_weight_no_decay():
    def apply(p, X):
        hidden = X @ p["W"] + jax.lax.stop_gradient(p["b"])
        return hidden, jnp.sqrt(hidden * 0)

    model = JaxWrapper(apply, {"W": W, "b": W[0]})
    model.begin_update(X)[1]((DY, None))
    close(gradients(model)["W"], X.T @ DY)
    model.finish_update(Adam(0.1, L2=0.5))
    assert (parameters(model)["b"] == W[0]).all()


def test_a_flag_and_a_key_are_given_and_a_pickle_goes_on_alike():
    def apply(scale, X, train, rng):
        return X * scale + train * jax.random.normal(rng, X.shape)

    model = JaxWrapper(apply, 2.0)
    close(model.predict(X), 2 * X)
    assert (model.begin_update(X)[0] != model.begin_update(X)[0]).all()
    copied = pickle.loads(pickle.dumps(model))
    close(copied.begin_update(X)[0], model.begin_update(X)[0])


def test_a_function_that_cannot_be_traced_runs_eagerly_with_one_warning():
    model = JaxWrapper(lambda W, X: X @ W if X[0, 0] > 0 else -X @ W, W)
    with pytest.warns(UserWarning, match="runs eagerly") as caught:
        for given in (abs(X), -abs(X)):
            close(model.begin_update(given)[1](DY), numpy.sign(given[0, 0]) * DY @ W.T)
    assert len(caught) == 1


@pytest.mark.parametrize("lookup", [lambda W, ids: W[ids], lambda W, ids: jnp.take(W, ids, 0)])
def test_an_id_beyond_its_table_is_refused_unless_the_model_mends_it(lookup):
    ids = numpy.array([-1, 4])
    model = JaxWrapper(lookup, W)
    for run in (model.predict, model.begin_update):
        with pytest.raises(ShimError, match=r"-1 to 4.*table of 4 rows"):
            run(ids)
    mending = JaxWrapper(lambda W, ids: lookup(W, jnp.where(ids < 4, ids, 0)), W)
    close(mending.predict(ids), W[[-1, 0]])


def test_a_weight_adopts_the_memory_of_its_new_value():
    model = JaxWrapper(lambda W, X: X @ W, W)
    shim = model.shims[0]
    (slot,) = shim.weights.of_kind("trainable")
    value = aligned_copy(-W)
    shim.backend.write(slot.handle, value)
    assert shim.module.params.unsafe_buffer_pointer() == value.ctypes.data


def test_a_function_needs_no_flax():
    code = """
        import sys
        sys.modules["flax"] = None
        import numpy
        from thinc_shims import JaxWrapper
        assert JaxWrapper(lambda s, X: s * X, 2.0).predict(numpy.ones(1)) == 2
    """
    in_new_process(code)


def test_a_function_goes_into_wrap_sequences_and_a_registered_factory():
    @thinc_shims.register("tests.jax_function.v1")
    def make(scale):
        return thinc_shims.JaxWrapper(lambda p, X, mask: X * p["s"], {"s": numpy.float32(scale)})

    data = thinc_shims.wrap_sequences(make(3.0)).to_bytes()
    (Y,) = thinc_shims.wrap_sequences(None).from_bytes(data).predict([numpy.ones((2, 1), "f")])
    assert Y.tolist() == [[3.0], [3.0]]
