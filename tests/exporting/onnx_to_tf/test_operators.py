import warnings

import numpy
import onnx
import onnx.parser
import pytest
import tensorflow as tf
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from thinc_shims import ShimError
from thinc_shims.exporting.onnx_to_tf import OPERATORS, lower

from .running import in_onnxruntime, lowered

# It counts a window's overhang as padding, which torch and Paddle don't.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
KINDS = {helper.np_dtype_to_tensor_dtype(numpy.dtype(code)) for code in "fd?bBhHiIlL"}


def parsed(text, opset=20):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return numpy_helper.to_array(value) if is_proto else numpy.asarray(value)


def onnxs_own_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    for case in cases:
        graph = case.model.graph
        kinds = {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)}
        is_ours = all(node.op_type in OPERATORS for node in graph.node) and kinds <= KINDS
        if is_ours and "expanded" not in case.name and case.name != DISPUTED:
            case.model.opset_import[0].version = 20
            try:
                onnx.checker.check_model(case.model, full_check=True)
            except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
                continue  # It needs a later opset.
            yield case


def test_onnxs_own_cases_pass_or_are_refused():
    passed = []
    for case in onnxs_own_cases():
        graph = case.model.graph
        inputs, expected = ([*map(as_array, each)] for each in case.data_sets[0])
        for info, array in list(zip(graph.input, inputs, strict=True))[1:]:
            graph.initializer.append(numpy_helper.from_array(array, info.name))
        if graph.node[0].op_type == "LayerNormalization":  # Only training reads the statistics.
            del graph.output[1:], expected[1:]
        try:
            found = lower(case.model, {})(*inputs[:1])
        except ShimError:
            continue
        for y, array in zip(found, expected, strict=True):
            numpy.testing.assert_allclose(y, array, 1e-3, 1e-5, err_msg=case.name, strict=True)
        passed.append(graph.node[0].op_type)
    assert len(passed) > 600
    # Their cases take or give sequences. The next test has them.
    assert set(OPERATORS) - set(passed) <= {"SequenceAt", "SplitToSequence"}


def test_static_sizes_survive_arithmetic_on_shapes():
    model = parsed("""g (float[B, T, 6] x) => (float[B, T, 2, 3] y, float[B, T, 2] z)
        <int64[1] two = {2}, int64 one = {1}, int64 each = {2}> {
        front = Shape<end = 2>(x)
        width = Shape<start = -1>(x)
        half = Div(width, two)
        shape = Concat<axis = 0>(front, two, half)
        y = Reshape(x, shape)
        parts = SplitToSequence<axis = 2>(x, each)
        z = SequenceAt(parts, one)
    }""")
    function = lowered(model).run.get_concrete_function()
    assert [*map(list, function.output_shapes)] == [[None, None, 2, 3], [None, None, 2]]
    x = numpy.random.rand(3, 1, 6).astype("float32")
    numpy.testing.assert_equal([y.numpy() for y in function(x)], in_onnxruntime(model)(x))


def test_the_channels_stay_last_between_convolutions():
    model = parsed("""g (float[B, 1, H, W] x) => (float[B, 1, H, W] y)
        <float[1, 1, 1, 1] w = {2}, float[1, 1, 1] b = {-1}> {
        a = Conv(x, w)
        c = Add(a, b)
        d = Relu(c)
        e = MaxPool<kernel_shape = [1, 1]>(d)
        y = Conv(e, w)
    }""")
    operations = lowered(model).run.get_concrete_function().graph.get_operations()
    moves = [op for op in operations if op.type == "Transpose" and op.inputs[0].shape[0] is None]
    assert len(moves) == 2


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = Det(x)", "operator Det into.*'y' in the module 'encoder.0'"),
        ("y = Relu<leak = 1>(x)", "Relu with the attribute 'leak'"),
        ('y = Gelu<approximate = "cubic">(x)', "Gelu with approximate='cubic'.*'encoder.0'"),
        ("z, y = Dropout(x)", "Dropout with more than 1 of its outputs"),
        ("y = com.example.Relu(x)", "com.example.Relu"),
    ],
)
def test_what_cannot_be_lowered_is_refused_with_its_place(node, message):
    model = parsed(f"g (float[2, 2] x) => (float y) {{ {node} }}")
    scopes = "['', 'encoder', 'encoder.0', 'op']"
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    with pytest.raises(ShimError, match=message):
        lower(model, {})(tf.ones([2, 2]))


def test_another_opset_is_refused():
    with pytest.raises(ShimError, match="opset 11"):
        lower(parsed("g (float[2] x) => (float[2] y) { y = Softmax(x) }", 11), {})
