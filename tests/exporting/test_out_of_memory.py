"""Running out of memory in an export comes out as that, and not as a fault of the model."""

import jax
import numpy
import paddle
import pytest
import tensorflow as tf
import torch
from onnx import TensorProto, helper

from thinc_shims import JaxWrapper, export
from thinc_shims.exporting import onnx_file
from thinc_shims.exporting.comparing import compare
from thinc_shims.exporting.onnx_graphs import Runner, model_of
from thinc_shims.frameworks.torch.export_operators import TRANSLATIONS

from .covered import floats

# The models below run out of memory once this has an item.
EXHAUSTED = []


def doubled(x):
    if EXHAUSTED:
        raise MemoryError
    return x * 2


class InTorch(torch.nn.Module):
    def forward(self, x):
        return doubled(x)


class InTensorFlow(tf.Module):
    def __call__(self, x):
        return doubled(x)


class InPaddle(paddle.nn.Layer):
    def forward(self, x):
        return doubled(x)


def in_jax():
    return JaxWrapper(lambda weights, x: doubled(x), {"w": jax.numpy.ones(1)})


@pytest.mark.parametrize("make", [InTorch, InTensorFlow, InPaddle, in_jax])
def test_in_an_exporters_trace(make, tmp_path, monkeypatch):
    def exhausted(step, convert=onnx_file.fragment_of):
        monkeypatch.setitem(globals(), "EXHAUSTED", [True])
        return convert(step)

    monkeypatch.setattr(onnx_file, "fragment_of", exhausted)
    with pytest.raises(MemoryError):
        export(make(), tmp_path / "m.onnx", floats(2, 3))


def test_in_an_exporter_that_wraps_the_error(tmp_path, monkeypatch):
    def exhausted(x):
        raise MemoryError

    monkeypatch.setitem(TRANSLATIONS, torch.ops.aten.log_sigmoid.default, exhausted)
    with pytest.raises(MemoryError):
        export(torch.nn.LogSigmoid(), tmp_path / "m.onnx", floats(2, 3))


def test_in_onnxruntime():
    shape = helper.make_tensor_value_info("shape", TensorProto.INT64, [1])
    zeros = helper.make_tensor_value_info("zeros", TensorProto.FLOAT, [None])
    node = helper.make_node("ConstantOfShape", ["shape"], ["zeros"])
    run = Runner(model_of(helper.make_graph([node], "zeros", [shape], [zeros])).SerializeToString())
    beyond_any_address = numpy.array([2**58])
    with pytest.raises(MemoryError):
        compare(run, [[beyond_any_address]], [[floats(1, 1)]], 1e-4, [])
