import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import thinc_shims as ts

from .runs import batch, check_refused, check_resumes, guest

RULES = {
    "injected": optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.05, 0.01, 9)),
    "accumulating": optax.MultiSteps(
        optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.adam(0.05, mu_dtype="bfloat16")), 2
    ),
}


@functools.cache
def compiled(hosted, rule):
    def update(params, state, X):
        def loss(params):
            return jnp.square(hosted.apply(params, X, training=True) - X).mean()

        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = rule.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return jax.jit(update, donate_argnums=(0, 1))


@pytest.mark.parametrize("name", ["injected", pytest.param("accumulating", marks=pytest.mark.slow)])
def test_optax_resumes_exactly(name, file):
    def make(seed):
        hosted = ts.as_jax(guest(seed))
        state = jax.tree.map(jnp.copy, RULES[name].init(hosted.params))
        return ts.Checkpoint(hosted=hosted, params=hosted.params, state=state)

    def step(run):
        run.params, run.state, loss = compiled(run.hosted, RULES[name])(
            run.params, run.state, batch()
        )
        return float(loss)

    check_resumes(make, step, file)


def test_a_train_state_keeps_its_class_and_code(file):
    def make(value):
        return TrainState.create(apply_fn=len, params={"w": jnp.full(2, value)}, tx=optax.adam(0.1))

    state = jax.jit(lambda x: x.apply_gradients(grads=x.params))(make(1.0))
    ts.Checkpoint(state=state).save(file)
    (run := ts.Checkpoint(state=(fresh := make(2.0)))).restore(file)
    assert type(run.state) is TrainState and run.state.tx is fresh.tx and fresh.step == 0
    for found, expected in zip(jax.tree.leaves(run.state), jax.tree.leaves(state), strict=True):
        assert jax.typeof(found) == jax.typeof(expected) and (found == expected).all()


@pytest.mark.slow
def test_nnx_objects_are_restored_in_place(file):
    def make(seed):
        rngs = nnx.Rngs(seed)
        net = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs))
        optimizer = nnx.Optimizer(net, optax.adam(0.1), wrt=nnx.Param)
        return ts.Checkpoint(net=net, optimizer=optimizer, count=nnx.Variable(jnp.zeros(())))

    def step(run):
        X = batch()
        loss, gradients = nnx.value_and_grad(lambda net: jnp.square(net(X)).mean())(run.net)
        run.optimizer.update(run.net, gradients)
        run.count[...] += 1
        return float(loss), int(run.count[...])

    check_resumes(make, step, file)


def test_arrays_keep_their_types(file):
    values = {
        "keys": jax.random.split(jax.random.key(1, impl="rbg")),
        "narrow": jnp.ones(2, "bfloat16"),
        "weak": jnp.full(2, 0.5),
        "pair": optax.ScaleByScheduleState(3),
    }
    ts.Checkpoint(**values).save(file)
    keys = jax.random.split(jax.random.key(0, impl="rbg"))
    run = ts.Checkpoint(keys=keys, narrow=None, weak=0.0, pair=optax.ScaleByScheduleState(0))
    run.restore(file)
    assert run.pair == values.pop("pair") and type(run.pair.count) is int
    for name, expected in values.items():
        found = getattr(run, name)
        assert jax.typeof(found) == jax.typeof(expected) and (found == expected).all()


def test_what_does_not_fit_is_refused(file):
    def state(rule, **shapes):
        return ts.Checkpoint(state=rule.init({key: jnp.ones(x) for key, x in shapes.items()}))

    def params(**shapes):
        return ts.Checkpoint(params={key: jnp.ones(x) for key, x in shapes.items()})

    adam = optax.adam(0.1)
    check_refused(state(adam, w=2), state(optax.sgd(0.1), w=2), "'ScaleByAdamState'", file)
    check_refused(state(adam, w=2), state(adam, w=3), r"mu\['w'\].*saved as \(2,\)", file)
    check_refused(state(adam, w=2), state(adam, v=2), "lacks", file)
    check_refused(params(w=2), params(w=3), r"'params/w': saved as \(2,\)", file)
    check_refused(params(w=2), params(v=2), "Not in the file: 'params/v'", file)


def test_a_donated_array_can_be_restored_but_not_saved(file):
    (run := ts.Checkpoint(params={"w": jnp.ones(2)})).save(file)
    run.params["w"].delete()
    with pytest.raises(ts.ShimError, match="donated"):
        run.save(file)
    run.restore(file)
    assert run.params["w"].tolist() == [1, 1]
