"""Compiled programs stay within the process's memory mappings, and go with their models."""

import gc
import sys

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from thinc.api import Adam

import thinc_shims as ts
from tests.reference import close, in_new_process, random, train
from thinc_shims.frameworks.jax import programs

X = random(8, 4)


@pytest.fixture(autouse=True)
def quick_collections():
    gc.collect()
    gc.freeze()  # Otherwise each collection walks all that the frameworks have imported.
    yield
    gc.unfreeze()


def count_programs():
    gc.collect()
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


@pytest.mark.parametrize(
    "make", [lambda: nnx.Linear(4, 3, rngs=nnx.Rngs(0)), lambda: linen.Dense(3)]
)
def test_a_dropped_model_and_its_copy_free_their_programs(make):
    def use():
        train(train(ts.wrap(make()), Adam()).copy(), Adam()).predict(X)

    use()
    before = count_programs()
    use()
    assert count_programs() <= before


def test_the_programs_that_were_used_longest_ago_make_room(monkeypatch):
    traces = []

    def apply(W, x):
        traces.append(len(x))
        return jnp.tanh(x * W)

    models = [ts.JaxWrapper(apply, X[0]) for _ in range(3)]
    Y, pending = models[0].begin_update(X)
    limit = count_programs() + 6
    # Each program stands for one kernel, and mappings run short above the limit.
    monkeypatch.setattr(programs, "count_mappings", lambda: (1.5 * limit, count_programs()))
    room = programs._room
    monkeypatch.setattr(room, "foreign_kernels", 0)
    monkeypatch.setattr(room, "caches", [x.shims[0].backend._programs for x in models])
    for length in range(1, 6):
        for model in models:
            models[0].predict(X)
            model.predict(X[:length])
            assert count_programs() <= limit + 1
    assert traces.count(len(X)) == 2
    close(pending(Y * 0 + 1), (1 - Y**2) * X[0])


CROWDED = """
    import mmap, sys, warnings, jax, jax.numpy as jnp, keras, numpy, thinc.api, thinc_shims as ts
    from thinc_shims.frameworks.jax.programs import count_mappings

    def deep(W, x):
        for _ in range(3):
            x = jax.nn.softmax(x @ W, 0)
        return x

    class Square(ts.PyLayer):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return jnp.cumsum(x * x, 0)

        @staticmethod
        def backward(ctx, dY):
            return 2 * ctx.saved_tensor()[0] * jnp.cumsum(dY[::-1], 0)[::-1]

    def step(model):
        return lambda x: model.begin_update(x)[1](x)

    W = numpy.eye(4, dtype="f")
    hosted = ts.as_jax(thinc.api.Linear(4, 4).initialize())
    dense = lambda: keras.Sequential([keras.layers.Dense(4), keras.layers.LayerNormalization()])
    runs = {
        "layers": step(thinc.api.chain(*[ts.JaxWrapper(deep, W) for _ in range(4)])),
        "keras": step(thinc.api.chain(ts.wrap(dense()), ts.wrap(dense()))),
        "eager": step(ts.JaxWrapper(lambda W, x: deep(W, x) if x.sum() > 0 else x, W)),
        "host": jax.grad(lambda x: deep(W, hosted(x)).std()),
        "jitted host": jax.jit(jax.grad(lambda x: deep(W, hosted(x)).std())),
        "pylayer": jax.grad(lambda x: deep(W, Square.apply(x)).std()),
    }
    for run in runs.values():
        run(numpy.ones((1, 4), "f"))
    jax.clear_caches()
    held = [mmap.mmap(-1, 4096) for _ in range(count_mappings()[0] - 1500)]
    for name, run in runs.items():
        for length in range(2, 9):
            run(numpy.ones((length, 4), "f"))
        print(name, count_mappings(), flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows its mappings")
def test_ever_new_shapes_never_exhaust_the_mappings(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    print(in_new_process(CROWDED))
