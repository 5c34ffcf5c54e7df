"""Running an ONNX model in onnxruntime, and lowered with its dimensions dynamic."""

import onnxruntime
import tensorflow as tf
from onnx import TensorProto, helper, numpy_helper

from thinc_shims.exporting.onnx_to_tf import lower


def in_onnxruntime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [each.name for each in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def lowered(model):
    """A module with the model's float initializers as `weights`, and the function `run`."""
    module = tf.Module()
    module.weights = weights = {
        each.name: tf.Variable(numpy_helper.to_array(each))
        for each in model.graph.initializer
        if each.data_type in (TensorProto.FLOAT, TensorProto.DOUBLE)
    }
    specs = [
        tf.TensorSpec(
            [dim.dim_value or None for dim in kind.shape.dim],
            helper.tensor_dtype_to_np_dtype(kind.elem_type),
        )
        for kind in (each.type.tensor_type for each in model.graph.input)
    ]
    module.run = tf.function(lower(model, weights), specs, autograph=False)
    return module
