import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy
from flax import linen, nnx

from thinc_shims import JaxWrapper

from . import floats, ids


def key():
    return jax.random.key(numpy.random.randint(2**31))


class NnxEncoder(nnx.Module):
    def __init__(self, rngs):
        self.words, self.places = nnx.Embed(50, 8, rngs=rngs), nnx.Embed(128, 8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.norm = nnx.LayerNorm(8, rngs=rngs)
        self.up, self.down = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)

    def __call__(self, ids):
        x = self.words(ids) + self.places(jnp.arange(ids.shape[1]))
        x = self.norm(x + self.attention(x))
        return self.words.attend(x + self.down(nnx.gelu(self.up(x))))


class LinenUNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        skip = linen.relu(linen.BatchNorm(use_running_average=not train)(linen.Conv(4, (3, 3))(x)))
        low = linen.GroupNorm(2)(linen.Conv(8, (3, 3))(linen.max_pool(skip, (2, 2), (2, 2))))
        up = linen.ConvTranspose(4, (2, 2), (2, 2))(linen.silu(low))
        return linen.Conv(2, (1, 1))(jnp.concatenate([up, skip], -1))


class LinenTagger(linen.Module):
    @linen.compact
    def __call__(self, ids, train):
        both = linen.Bidirectional(*(linen.RNN(linen.OptimizedLSTMCell(4)) for _ in range(2)))
        return linen.Dense(3)(both(linen.Embed(50, 4)(ids)))


class EquinoxDecoder(eqx.Module):
    words: eqx.nn.Embedding
    rotary: eqx.nn.RotaryPositionalEmbedding
    attention: eqx.nn.MultiheadAttention
    norm: eqx.nn.RMSNorm
    head: eqx.nn.MLP

    def __init__(self):
        self.words = eqx.nn.Embedding(50, 8, key=key())
        self.rotary = eqx.nn.RotaryPositionalEmbedding(8)
        self.attention = eqx.nn.MultiheadAttention(2, 8, key=key())
        self.norm = eqx.nn.RMSNorm(8)
        self.head = eqx.nn.MLP(8, 50, 16, 1, jax.nn.silu, key=key())

    def __call__(self, ids):
        x = jax.vmap(self.words)(ids)
        turned, causal = self.rotary(x), jnp.tri(len(ids), dtype=bool)
        x = x + self.attention(turned, turned, x, causal)
        return jax.vmap(self.head)(jax.vmap(self.norm)(x))


class EquinoxGru(eqx.Module):
    cell: eqx.nn.GRUCell
    head: eqx.nn.Linear

    def __init__(self):
        self.cell, self.head = eqx.nn.GRUCell(3, 4, key=key()), eqx.nn.Linear(4, 2, key=key())

    def __call__(self, steps):
        last, _ = jax.lax.scan(lambda h, x: (self.cell(x, h), None), jnp.zeros(4), steps)
        return self.head(last)


def equinox_cnn():
    layers = [
        eqx.nn.Conv2d(3, 4, 3, key=key()),
        eqx.nn.BatchNorm(4, "batch", mode="batch"),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.MaxPool2d(2, 2),
        eqx.nn.Lambda(jnp.ravel),
        eqx.nn.Linear(36, 2, key=key()),
    ]
    return eqx.nn.make_with_state(eqx.nn.Sequential)(layers), floats(4, 3, 8, 8)


def haiku_resnet(x, is_training):
    sizes = {"channels_per_group": (4, 4, 8, 8), "initial_conv_config": {"output_channels": 4}}
    return hk.nets.ResNet((1, 1, 1, 1), 5, bottleneck=False, logits_config=_RANDOM, **sizes)(
        x, is_training
    )


_RANDOM = {"w_init": hk.initializers.RandomNormal(0.5)}


def haiku_lstm(x, is_training):
    core = hk.DeepRNN([hk.LSTM(4), jax.nn.relu, hk.GRU(4), hk.nets.MLP([4, 2])])
    return hk.dynamic_unroll(core, x, core.initial_state(x.shape[0]), time_major=False)[0]


def haiku_attention(x, is_training):
    x = hk.LayerNorm(-1, True, True)(hk.Embed(50, 8)(x))
    x = x + hk.MultiHeadAttention(2, 4, w_init=hk.initializers.VarianceScaling())(x, x, x)
    return hk.nets.MLP([16, 2])(x.mean(axis=1))


def of_linen(module, X):
    return module.bind(module.init(key(), X, True)), X


def of_haiku(function, X):
    transformed = hk.transform_with_state(function)
    params, state = transformed.init(key(), X, True)
    state = transformed.apply(params, state, None, X, True)[1]  # Its averages start at zero.
    return JaxWrapper(transformed.apply, (params, state)).shims[0].module, X


MODELS = {
    "A transformer encoder in NNX": lambda: (NnxEncoder(nnx.Rngs(key())), ids(2, 7)),
    "A U-Net in Linen": lambda: of_linen(LinenUNet(), floats(2, 8, 8, 3)),
    "A BiLSTM tagger in Linen": lambda: of_linen(LinenTagger(), ids(2, 7)),
    "A CNN with BatchNorm": equinox_cnn,
    "A decoder with rotary positions": lambda: (EquinoxDecoder(), ids(2, 7)),
    "A GRU under scan": lambda: (EquinoxGru(), floats(2, 7, 3)),
    "ResNet": lambda: of_haiku(haiku_resnet, floats(4, 32, 32, 3)),
    "DeepRNN": lambda: of_haiku(haiku_lstm, floats(2, 7, 3)),
    "An attention classifier": lambda: of_haiku(haiku_attention, ids(2, 7)),
}


def _pure(model, X):
    """Return a model's weights, and its output as a function of them and of the mode."""
    if isinstance(model, nnx.Module):
        graph, weights = nnx.split(model)
        return weights, lambda weights, _: nnx.merge(graph, weights)(X)
    if isinstance(model, linen.Module):
        module, variables = model.unbind()
        return {"params": variables["params"]}, lambda weights, training: module.apply(
            {**variables, **weights}, X, training, mutable=["batch_stats"]
        )[0]
    if not isinstance(model, tuple | eqx.Module):
        state = model.state
        return model.params, lambda weights, mode: model.apply(weights, state, None, X, mode)[0]
    module, *state = model if isinstance(model, tuple) else [model]
    weights, rest = eqx.partition(module, eqx.is_inexact_array)

    def run(weights, training):
        whole = eqx.nn.inference_mode(eqx.combine(weights, rest), not training)
        if not state:
            return jax.vmap(whole)(X)
        return jax.vmap(whole, (0, None), (0, None), "batch")(X, *state)[0]

    return weights, run


def reference(model, X):
    weights, run = _pure(model, jnp.asarray(X))

    def gradients(dY):
        found = jax.jit(jax.grad(lambda weights: (run(weights, True) * dY).sum()))(weights)
        return {
            jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): x
            for path, x in jax.tree.leaves_with_path(found)
        }

    return numpy.asarray(jax.jit(run, static_argnums=1)(weights, False)), gradients
