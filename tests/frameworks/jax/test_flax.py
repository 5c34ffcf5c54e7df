import copy
import pickle
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
import pytest
from flax import linen, nnx
from thinc.api import Adam, ArgsKwargs, set_dropout_rate

from tests.conformance.models import DY, X
from tests.kits import jax_kit
from tests.reference import close, random, same, train
from thinc_shims import JaxWrapper, ShimError, gradients, parameters, register, wrap
from thinc_shims.backend.contract import MASKED


@register("tests.linen_net.v1")
class LinenNet(linen.Module):
    width: int = 6
    rate: float = 0.0
    dtype: Any = jnp.float32
    kernel_init: Callable = linen.initializers.normal(0.5)

    @linen.compact
    def __call__(self, X, train):
        hidden = linen.Dense(self.width, dtype=self.dtype, kernel_init=self.kernel_init)(X)
        hidden = linen.BatchNorm(use_running_average=not train)(hidden)
        return linen.Dense(3)(linen.Dropout(self.rate, deterministic=not train)(hidden))


@register("tests.nnx_net.v1")
class NnxNet(nnx.Module):
    def __init__(self, activation, dtype, *, rngs):
        self.linear = nnx.Linear(4, 3, param_dtype=dtype, rngs=rngs)
        self.activation = activation
        self.offset = jax.random.normal(rngs.noise(), (3,))
        self.scales = [1.0]

    def __call__(self, X):
        return self.activation(self.linear(X)) * self.scales[0] + self.offset


@pytest.mark.parametrize("how", ["bound", "apply"])
def test_linen_variables_get_jax_grads_gradient_and_their_statistics(how):
    net = LinenNet()
    variables = net.init(jax.random.key(0), X, False)
    model = wrap(net.bind(variables)) if how == "bound" else JaxWrapper(net.apply, variables)
    close(model.predict(X), net.apply(variables, X, False))

    def loss(params):
        Y, state = net.apply({**variables, "params": params}, X, True, mutable=["batch_stats"])
        return (Y * DY).sum(), state["batch_stats"]

    expected, statistics = jax.grad(loss, has_aux=True)(variables["params"])
    model.begin_update(X)[1](DY)
    close(gradients(model)["params.Dense_0.kernel"], expected["Dense_0"]["kernel"])
    model.finish_update(Adam(0.1, L2=0.5))
    jax.tree.map(close, model.shims[0].module.params["batch_stats"], statistics)


def test_a_lazy_linen_module_has_dropout_and_is_copied_and_rebuilt():
    model = train(wrap(LinenNet(5, dtype=jnp.bfloat16), dropout=0.5), Adam(0.1), X=X)
    assert (model.begin_update(X)[0] != model.begin_update(X)[0]).any()
    set_dropout_rate(model, 0.0)
    assert (model.begin_update(X)[0] == model.begin_update(X)[0]).all()
    data = model.shims[0].to_bytes()
    loaded = wrap(None)
    assert loaded.shims[0].from_bytes(data).to_bytes() == data
    for other in (loaded, pickle.loads(pickle.dumps(model))):
        close(other.predict(X), model.predict(X), 1e-6)
    assert same(parameters(model.copy()), parameters(model))


def test_an_nnx_class_is_rebuilt_with_its_rngs_type_activation_and_plain_arrays():
    model = wrap(NnxNet(nnx.relu, jnp.bfloat16, rngs=nnx.Rngs(1, noise=2)))
    loaded = wrap(None).from_bytes(model.to_bytes())
    assert loaded.to_bytes() == model.to_bytes()
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other.shims[0].module.activation is nnx.relu
        close(other.predict(X), model.predict(X), 1e-6)


def test_changes_to_an_nnx_module_are_seen_and_earlier_programs_are_kept():
    traces = []
    net = NnxNet(nnx.relu, jnp.float32, rngs=nnx.Rngs(0))
    net.activation = lambda X: traces.append(1) or X
    model = wrap(net)
    for scale in (1.0, 2.0, 1.0):
        net.scales[0] = scale
        net.linear.bias[...] += 1
        expected = (X @ net.linear.kernel[...] + net.linear.bias[...]) * scale + net.offset
        close(model.predict(X), expected)
    assert len(traces) == 2


def test_an_nnx_module_in_eval_mode_trains_with_dropout_and_keeps_its_modes():
    net = jax_kit.Net(rate=0.5)
    net.eval()
    model = wrap(net)
    assert (model.begin_update(X)[0] != model.begin_update(X)[0]).any()
    assert net.dropout.deterministic and not jax_kit.statistics(net).any()
    net.norm.train()
    assert (model.begin_update(X)[0] == model.begin_update(X)[0]).all()


def masked(model, padded, lengths):
    mask = numpy.arange(padded.shape[1]) < numpy.array(lengths)[:, None]
    return model.begin_update(ArgsKwargs((padded, mask), {MASKED: True}))


SEQUENCE_MODELS = {
    "own": jax_kit.Recurrent,
    "nnx-attention": lambda: nnx.MultiHeadAttention(2, 4, rngs=nnx.Rngs(0)),
    "linen-rnn": lambda: linen.RNN(linen.SimpleCell(3), reverse=True),
    "linen-attention": lambda: linen.MultiHeadAttention(2),
    "one-argument": lambda: JaxWrapper(lambda s, X, train: s * X, 2.0).shims[0].module,
}


@pytest.mark.parametrize("name", SEQUENCE_MODELS)
def test_padding_changes_neither_outputs_nor_gradients(name):
    model, padded = wrap(SEQUENCE_MODELS[name]()), random(2, 5, 4)
    Y, backprop = masked(model, padded, [3, 5])
    dY = numpy.zeros_like(Y)
    dY[0, :3] = 1
    assert not backprop(dY).args[0][0, 3:].any()
    padded[0, 3:] = 9
    close(masked(model, padded, [3, 5])[0][0, :3], Y[0, :3])


def test_a_sequential_that_would_lose_the_mask_is_refused():
    model = wrap(nnx.Sequential(nnx.relu, nnx.BatchNorm(4, rngs=nnx.Rngs(0))))
    with pytest.raises(ShimError, match="can't pass the mask on to its BatchNorm"):
        masked(model, random(2, 5, 4), [3, 5])


def test_linen_layers_without_a_mode_are_given_one():
    model = wrap(linen.Sequential([linen.Dropout(0.5)]))
    close(model.predict(X), X)
    assert (model.begin_update(X)[0] == 0).any()
