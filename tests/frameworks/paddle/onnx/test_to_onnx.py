import functools
from unittest import mock

import numpy
import onnx
import paddle
import pytest
import tensorflow as tf
from paddle import nn

from tests.exporting.onnx_to_tf.running import in_onnxruntime, lowered
from thinc_shims import ShimError, export, wrap
from thinc_shims.frameworks.paddle.onnx import OPERATORS, program, to_onnx

from .models import IDS, MODELS, STEPS, Each

SIZES = (
    {"batch": 3, "steps": 6, "height": 7, "width": 10},
    {"batch": 1, "steps": 1, "height": 4, "width": 5},
)
USED = set()


def arrays(inputs, sizes):
    rng = numpy.random.default_rng(0)
    for _, dtype, shape in inputs:
        shape = [sizes.get(n, n) for n in shape]
        if dtype == "bool":
            yield numpy.arange(shape[1]) < numpy.array([shape[1], 2, 1])[: shape[0], None]
        else:
            yield (
                rng.integers(0, 9, shape) if dtype == "int64" else rng.normal(size=shape)
            ).astype(dtype)


@functools.cache
def exported(name):
    layer, inputs = MODELS[name]()
    for weight in layer.parameters():  # Not the zeros and ones that would hide a mix-up.
        weight.set_value(weight + paddle.rand(weight.shape) / 4)

    def recording(g, op, *rest, translate=program._translate):
        USED.add(op.name().removeprefix("pd_op."))
        translate(g, op, *rest)

    with mock.patch.object(program, "_translate", recording):
        model = to_onnx(layer, inputs)
    return layer, inputs, model


def live(layer, X):
    for each in layer.sublayers(include_self=True):
        each.training = False
    return layer(*map(paddle.to_tensor, X))


def check(found, expected):
    for index, (y, tensor) in enumerate(zip(found, expected, strict=True)):
        numpy.testing.assert_allclose(
            y, tensor.numpy(), 1e-4, 1e-5, err_msg=f"output {index}", strict=True
        )


@pytest.mark.parametrize("name", MODELS)
def test_both_runtimes_give_what_paddle_does_at_any_size(name):
    layer, inputs, model = exported(name)
    onnx.checker.check_model(model, full_check=True)
    for run in (in_onnxruntime(model), lowered(model).run):
        for sizes in SIZES:
            X = list(arrays(inputs, sizes))
            check(run(*X), live(layer, X))


@pytest.mark.parametrize("name", ["dense", "lines", "images", "encoder"])
def test_tensorflow_finds_the_gradients_that_paddle_does(name):
    layer, inputs, model = exported(name)
    X, module = list(arrays(inputs, SIZES[0])), lowered(model)
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum(tf.sin(y)) for y in module.run(*X))
    found = tape.gradient(loss, module.weights)
    live(layer, X)
    # PReLU's backward kernel crashes unless its input takes a gradient too.
    tensors = [paddle.to_tensor(x, stop_gradient=x.dtype.kind != "f") for x in X]
    sum(y.sin().sum() for y in layer(*tensors)).backward()
    for path, weight in layer.named_parameters():
        if not weight.stop_gradient:
            gradient = tf.convert_to_tensor(found[path])
            numpy.testing.assert_allclose(gradient, weight.grad.numpy(), 1e-3, 1e-3, err_msg=path)


def test_recurrent_gradients_agree_with_finite_differences():
    """Paddle's own are wrong for a GRU that runs backwards from a given state."""
    layer, inputs, model = exported("recurrent")
    X, module = list(arrays(inputs, SIZES[0])), lowered(model)
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum(tf.sin(y)) for y in module.run(*X))
    found = tape.gradient(loss, module.weights)
    for path, weight in layer.named_parameters():
        value, losses = weight.numpy(), []
        step = numpy.random.default_rng(0).normal(size=value.shape).astype("float32")
        for scale in (2e-4, -2e-4, 0):
            weight.set_value(value + scale * step)
            losses.append(sum(numpy.sin(y.numpy(), dtype="d").sum() for y in live(layer, X)))
        slope = numpy.sum(tf.convert_to_tensor(found[path]) * step)
        assert slope == pytest.approx((losses[0] - losses[1]) / 4e-4, rel=0.02, abs=0.05), path


@pytest.mark.slow
@pytest.mark.parametrize("file", ["saved", "model.onnx"])
@pytest.mark.parametrize("name", ["lines", "images", "recurrent", "encoder"])
def test_the_models_pass_the_checks_of_an_export(name, file, tmp_path):
    layer, inputs = MODELS[name]()
    X = tuple(arrays(inputs, SIZES[0]))
    signature = export(wrap(layer), tmp_path / file, X if len(X) > 1 else X[0])
    assert len(signature.user_inputs) == len(X)
    assert (tmp_path / file).exists()


def test_the_models_use_every_operator():
    for name in MODELS:
        exported(name)
    assert set(OPERATORS) - USED == set()


def test_weights_are_named_by_their_paths_and_a_tied_one_is_stored_once():
    layer, _, model = exported("encoder")
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    for path, tensor in (*layer.state_dict().items(), ("shift", layer.shift)):
        numpy.testing.assert_array_equal(stored.pop(path), tensor.numpy())
    (loose,) = stored.values()
    numpy.testing.assert_array_equal(loose, layer.loose.numpy())
    assert [dim.dim_param for dim in model.graph.input[0].type.tensor_type.shape.dim] == [*IDS[2]]


class Calling(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def state(layer):
    return [
        {name: id(value) for name, value in vars(each).items()}
        | {"hooks": list(each._forward_pre_hooks.values()), "buffers": list(each._buffers)}
        for each in layer.sublayers(include_self=True)
    ]


def test_the_layer_is_left_as_it_was():
    layer = Each(nn.Dropout(), nn.BatchNorm1D(8, data_format="NLC"), Calling(paddle.tanh))
    layer.layers[0].eval()
    layer.layers[2].register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2,))
    before = state(layer)
    run = in_onnxruntime(to_onnx(layer, [STEPS]))
    assert state(layer) == before
    assert paddle.in_dynamic_mode()
    X = list(arrays([STEPS], SIZES[0]))
    check(run(*X), live(layer, X))


def test_static_and_half_precision_layers_export():
    linear = nn.Linear(8, 3)
    X = list(arrays([STEPS], SIZES[0]))
    layer = paddle.jit.to_static(Each(linear), full_graph=True, backend=None)
    check(in_onnxruntime(to_onnx(layer, [STEPS]))(*X), [linear(paddle.to_tensor(X[0]))])
    linear.to(dtype="float16")
    model = to_onnx(Each(linear), [STEPS])
    assert {each.data_type for each in model.graph.initializer} == {onnx.TensorProto.FLOAT16}
    numpy.testing.assert_allclose(in_onnxruntime(model)(*X)[0], X[0] @ linear.weight.numpy(), 1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Calling(paddle.lgamma), "'lgamma' in the layer 'layers.1'"),
        (lambda: Calling(nn.functional.dropout), "'dropout' with training=True.*'layers.1'"),
        (lambda: Calling(lambda x: x.norm(3, -1)), "'p_norm' with p=3"),
        (lambda: nn.RNN(nn.GRUCell(8, 2)), "loop.*'layers.1.*paddle.nn.GRU"),
        (lambda: Calling(lambda x: x.no_such_method()), "(?s)static program.*no_such_method"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(make, message):
    layer = Each(nn.ReLU(), make())
    before = state(layer)
    with pytest.raises(ShimError, match=message):
        to_onnx(layer, [STEPS])
    assert state(layer) == before
    assert paddle.in_dynamic_mode()
