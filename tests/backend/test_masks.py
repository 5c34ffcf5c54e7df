"""Where a model of the user's own gets the mask of a padded batch, in each framework."""

import copy
import pickle

import jax.numpy as jnp
import keras
import paddle
import pytest
import tensorflow as tf
import torch

import thinc_shims as ts
from tests.kits.exported_kit import exported
from tests.kits.saved_model_kit import reloaded
from tests.reference import close, random

ITEMS = [random(length, 4) for length in (5, 2, 3)]


def check(model):
    """Compare a model that sums `x + 1` over the real steps with NumPy."""
    layer = ts.wrap_sequences(model)
    close(layer.predict(ITEMS), [(item + 1).sum(0) for item in ITEMS])
    Y, backprop = layer.begin_update(ITEMS)
    close(backprop(Y * 0 + 1)[1], ITEMS[1] * 0 + 1)
    return layer


def torch_sum(x, mask):
    assert mask.dtype == torch.bool
    return ((x + 1) * mask[:, :, None]).sum(1)


def tf_sum(x, mask):
    return tf.reduce_sum(tf.where(mask[:, :, None], x + 1, 0.0), 1)


def paddle_sum(x, mask):
    return ((x + 1) * mask.unsqueeze(-1).astype("float32")).sum(1)


def jax_sum(x, mask):
    return jnp.where(mask[:, :, None], x + 1, 0).sum(1)


def instance(base, method, function):
    return type("Own", (base,), {method: function})()


MODELS = {
    "torch": (torch_sum, lambda f: instance(torch.nn.Module, "forward", f)),
    "paddle": (paddle_sum, lambda f: instance(paddle.nn.Layer, "forward", f)),
    "tf.Module": (tf_sum, lambda f: instance(tf.Module, "__call__", f)),
    "keras": (tf_sum, lambda f: instance(keras.Layer, "call", f)),
    "jax": (jax_sum, lambda f: ts.JaxWrapper(f, {})),
}
SIGNATURES = {
    "second": lambda F: lambda _, x, real: F(x, real),
    "after the mode": lambda F: lambda _, x, training=False, mask=None: F(x, mask),
    "after a setting": lambda F: lambda _, x, scale=1.0, pad_mask=None: F(x * scale, pad_mask),
    "keyword only": lambda F: lambda _, x, *, attention_mask=None: F(x, attention_mask),
    "not causal": lambda F: lambda _, x, causal_mask=None, padding_mask=None: F(x, padding_mask),
}


@pytest.mark.parametrize("signature", SIGNATURES)
@pytest.mark.parametrize("name", MODELS)
def test_the_mask_goes_to_the_parameter_that_is_meant_for_it(name, signature):
    function, make = MODELS[name]
    check(make(SIGNATURES[signature](function)))


@pytest.mark.parametrize("name", MODELS)
def test_a_mode_or_a_setting_never_gets_the_mask(name):
    for function in (lambda _, x, training=False: x * (1 + training), lambda _, x, by=1: x * by):
        close(ts.wrap_sequences(MODELS[name][1](function)).predict(ITEMS)[1], ITEMS[1])


@pytest.mark.parametrize("name", ["tf.Module", "jax"])
def test_the_mask_passes_a_mode_that_is_required(name):
    function, make = MODELS[name]
    check(make(lambda _, x, training, real: function(x, real)))


STEPS = tf.TensorSpec((None, None, 4))


def mask_spec(dtype, *last):
    return tf.TensorSpec((None, None, *last), dtype)


def test_a_tf_function_gets_the_type_of_its_signature():
    decorate = tf.function(input_signature=[STEPS, mask_spec("int32")], autograph=False)
    check(instance(tf.Module, "__call__", decorate(lambda self, x, mask: tf_sum(x, mask > 0))))


@pytest.mark.parametrize(
    "function, arguments",
    [
        (lambda x, training, mask: tf_sum(x, mask), (STEPS, False, mask_spec("bool"))),
        (lambda real, x: tf_sum(x, real[..., 0] > 0), (mask_spec("float32", 1), STEPS)),
        (lambda d: tf_sum(d["x"], d["mask"] > 0), ({"x": STEPS, "mask": mask_spec("int64")},)),
        (lambda *given: tf_sum(*given[0]), ([STEPS, mask_spec("bool")],)),
    ],
)
def test_a_saved_model_gets_the_mask_as_it_was_traced(function, arguments):
    module = tf.Module()
    module.__call__ = tf.function(function, autograph=False)
    trace = module.__call__.get_concrete_function(*arguments)
    loaded = reloaded(module, signatures=trace)
    check(loaded)
    check(loaded.signatures["serving_default"])


def test_a_saved_model_without_a_mask_gets_none():
    module = tf.Module()
    module.__call__ = tf.function(lambda x, training=False, mask=None: 2 * x, autograph=False)
    module.__call__.get_concrete_function(STEPS, False, None)
    close(ts.wrap_sequences(reloaded(module)).predict(ITEMS)[1], 2 * ITEMS[1])


@pytest.mark.parametrize("nest", [lambda x, m: [m, x], lambda x, m: {"x": x, "mask": m}])
def test_a_functional_model_gets_the_mask_at_its_own_input(nest):
    x, mask = keras.Input((None, 4)), keras.Input((None,), dtype="int32")
    total = keras.ops.sum((x + 1) * keras.ops.cast(mask, "float32")[:, :, None], 1)
    check(keras.Model(nest(x, mask), total))


def test_grouped_attention_gets_no_mask_as_its_values():
    layer = keras.layers.GroupQueryAttention(2, 2, 1)
    alone = ITEMS[1][None]
    close(ts.wrap_sequences(layer).predict(ITEMS)[1], layer(alone, alone)[0])


def test_scripted_layers_get_the_mask_that_they_expect():
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, 0.0)
    Y = ts.wrap_sequences(torch.jit.script(layer)).predict(ITEMS)[1]
    close(Y, layer(torch.tensor(ITEMS[1])).detach())
    with pytest.raises(ts.ShimError, match="scripted LSTM"):
        ts.wrap_sequences(torch.jit.script(torch.nn.LSTM(4, 3))).predict(ITEMS)


class Inverted(torch.nn.Module):
    def forward(self, x, key_padding_mask):
        return ((x + 1) * ~key_padding_mask[:, :, None]).sum(1)


class Subtracting(torch.nn.Module):
    def forward(self, mask, x):
        return ((x + 1) - (x + 1) * (1 - mask[:, :, None])).sum(1)


def test_torch_programs_get_the_mask_as_they_were_made():
    x, mask = torch.ones(2, 3, 4), torch.ones(2, 3)
    dynamic = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * 2
    check(torch.jit.script(Inverted()))
    check(torch.jit.trace(Inverted(), (x, mask.bool())))
    check(exported(Inverted(), x, mask.bool(), dynamic=dynamic))
    layer = check(exported(Subtracting(), mask, x, dynamic=dynamic).module())
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        close(other.predict(ITEMS), layer.predict(ITEMS))


def test_a_subclass_of_a_stock_layer_gets_the_mask_that_its_own_forward_takes():
    class Own(torch.nn.GRU):
        def forward(self, x, mask):
            return torch_sum(x, mask)

    check(Own(4, 4))


class PaddleFloats(paddle.nn.Layer):
    def forward(self, mask, x):
        return ((x + 1) * mask.unsqueeze(-1)).sum(1)


def test_a_loaded_paddle_program_gets_the_mask_as_it_was_saved(tmp_path):
    specs = [paddle.static.InputSpec(shape) for shape in ([None, None], [None, None, 4])]
    paddle.jit.save(PaddleFloats(), str(tmp_path / "net"), specs)
    check(paddle.jit.load(str(tmp_path / "net")))
