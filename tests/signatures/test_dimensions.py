import numpy
import pytest
import torch
from thinc.api import (
    LSTM,
    Embed,
    NumpyOps,
    chain,
    list2ragged,
    reduce_mean,
    with_array,
    with_padded,
)
from thinc.types import Ragged
from torch import nn

from tests.signatures.helpers import floats, ids, shapes
from thinc_shims import ShimError, signature, wrap, wrap_sequences
from thinc_shims.signatures.nesting import unflatten
from thinc_shims.signatures.signature import flatten_outputs, resize_inputs

B, T = "batch", "sequence"


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def positioned(x):
    return x + torch.ones(8, 4)[: x.shape[1]]


def attention():
    return nn.MultiheadAttention(4, 2, batch_first=True)


CASES = {
    "all sizes equal": (lambda: nn.Linear(4, 4), [(4, 4, 4)], [(B, T, 4)], (B, T, 4)),
    "all sizes one": (lambda: nn.GRU(1, 2, batch_first=True), [(1, 1, 1)], [(B, T, 1)], (B, T, 2)),
    "time first": (lambda: nn.LSTM(4, 3), [(5, 2, 4)], [(T, B, 4)], (T, B, 3)),
    "time first, one item": (lambda: nn.LSTM(4, 3), [(5, 1, 4)], [(T, B, 4)], (T, B, 3)),
    "channels first": (lambda: nn.Conv1d(3, 2, 3), [(1, 3, 3)], [(B, 3, T)], (B, 2, "sequence-2")),
    "strided": (lambda: nn.Conv1d(3, 2, 1, 2), [(2, 3, 8)], [(B, 3, T)], (B, 2, "output_dim2")),
    "stride over the length": (
        lambda: nn.Conv1d(3, 2, 1, 32),
        [(2, 3, 8)],
        [(B, 3, T)],
        (B, 2, "output_dim2"),
    ),
    "image": (
        lambda: nn.Upsample(scale_factor=2),
        [(1, 3, 4, 4)],
        [(B, T, "sequence_1", "width")],
        (B, T, "2*sequence_1", "2*width"),
    ),
    "convolution": (
        lambda: nn.Conv2d(3, 2, 3, padding=1),
        [(1, 3, 4, 4)],
        [(B, 3, "height", "width")],
        (B, 2, "height", "width"),
    ),
    "pooling hides a small change": (
        lambda: nn.Sequential(nn.MaxPool1d(4), nn.Linear(2, 1)),
        [(2, 9)],
        [(B, 9)],
        (B, 1),
    ),
    "at the longest length": (lambda: Function(positioned), [(2, 8, 4)], [(B, T, 4)], (B, T, 4)),
    "one broadcasts": (lambda: Function(lambda x: x + torch.ones(2)), [(3, 2)], [(B, 2)], (B, 2)),
    "rows of steps": (
        lambda: nn.Sequential(nn.Linear(4, 2), nn.Flatten(0, 1)),
        [(2, 3, 4)],
        [(B, T, 4)],
        ("batch*sequence", 2),
    ),
    "a square bias": (
        lambda: Function(lambda x, bias: bias @ x @ torch.ones(3, 2)),
        [(3, 3, 3), (3, 3, 3)],
        [(B, T, 3), (B, "sequence_1", T)],
        (B, "sequence_1", 2),
    ),
    "cross attention": (
        attention,
        [(1, 1, 4)] * 3,
        [(B, T, 4), (B, "sequence_1", 4), (B, "sequence_1", 4)],
        (B, T, 4),
    ),
    "two towers": (
        lambda: Function(lambda x, y: x @ torch.ones(3, 3) @ y.T),
        [(2, 3), (2, 3)],
        [(B, 3), ("batch_1", 3)],
        (B, "batch_1"),
    ),
    "an ignored input": (
        lambda: Function(lambda x, _: x @ torch.ones(3, 3)),
        [(2, 3), (2,)],
        [(B, 3), (B,)],
        (B, 3),
    ),
    "a size that follows the values": (
        lambda: Function(lambda x: x[x @ torch.ones(3) > 0]),
        [(9, 3)],
        [(B, 3)],
        ("output_dim0", 3),
    ),
    "a fixed batch": (lambda: Function(lambda x: x.reshape(2, 3)), [(2, 3)], [(2, 3)], (2, 3)),
}


@pytest.mark.parametrize("case", CASES)
def test_dimensions_are_found(case):
    make, given, inputs, output = CASES[case]
    model = wrap(make())
    X = tuple(floats(*shape) for shape in given)
    found = signature(model, X)
    assert shapes(found.user_input_specs) == inputs
    assert found.user_output_specs[0].shape == output

    # The formulas hold at sizes that were never tried.
    sizes = {x.name: size for x, size in zip(found.dimensions, (13, 7, 11, 5), strict=False)}
    arrays = resize_inputs(found, found.flatten_inputs(X), sizes)
    Y = flatten_outputs(found, model.predict(unflatten(found.input_structure, arrays)))[0]
    for size, formula in zip(Y.shape, output, strict=True):
        assert "_dim" in str(formula) or eval(str(formula), dict(sizes)) == size


def test_a_mask_goes_with_its_ids_even_if_the_model_would_take_another_length():
    module = Function(lambda ids, mask: ids.float() * mask.sum(1, keepdim=True))
    found = signature(module, (ids(1, 5), numpy.ones((1, 5), "int64")))
    assert shapes(found.user_input_specs) == [(B, T)] * 2


def test_the_columns_of_thincs_embeddings_are_no_sequence():
    model = Embed(3, 5, column=1).initialize()
    assert shapes(signature(model, ids(2, 3)).user_input_specs) == [(B, 3)]


def test_thincs_lstm_has_a_fixed_width_though_it_does_not_check_it():
    X = [floats(3, 4), floats(2, 4)]
    found = signature(with_padded(LSTM(3, 4)).initialize(X=X), X)
    assert shapes(found.user_input_specs) == [(B, T, 4), (B, T)]


def test_the_sizes_that_ran_are_recorded():
    batch, length = signature(nn.Conv1d(3, 2, 3), floats(2, 3, 4)).dimensions
    assert (batch.example, length.example) == (2, 4)
    assert batch.sizes[0] == 1 and length.sizes[0] >= 3 and length.sizes[-1] >= 8


@pytest.mark.parametrize(
    ("dims", "shape"),
    [
        (False, (2, 3, 4)),
        ({1: "words"}, (B, "words", 4)),
        ({"input": {0: 2, -2: None}}, (2, T, 4)),
        (["rows", 3, 4], ("rows", 3, 4)),
        ({1: "batch"}, ("batch_1", B, 4)),
    ],
)
def test_the_user_names_and_fixes_dimensions(dims, shape):
    found = signature(nn.Linear(4, 4), floats(2, 3, 4), dims=dims)
    assert shapes(found.user_input_specs + found.user_output_specs) == [shape] * 2


def test_one_name_ties_axes():
    dims = {name: {1: "steps"} for name in ("query", "key", "value")}
    found = signature(attention(), (floats(2, 3, 4),) * 3, dims=dims)
    assert shapes(found.user_output_specs) == [(B, "steps", 4), (B, "steps", "steps")]


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({2: "width"}, "'width' can't vary"),
        ({"x": {}}, r"named \['input'\]"),
        ({3: "more"}, "the axis 3"),
        ({0: 7}, "its size in X, 2"),
        ({0: True}, "Give a name"),
        (("batch",), "an item for each axis"),
        ({0: "n", 1: "n"}, r"sizes \[2, 3\]"),
        ({0: "two words"}, "can't be a name"),
    ],
)
def test_dims_that_do_not_hold_are_refused(dims, message):
    with pytest.raises(ShimError, match=message):
        signature(nn.Linear(4, 4), floats(2, 3, 4), dims=dims)


@pytest.mark.parametrize("form", ["list", "ragged", "padded"])
def test_sequences_go_to_a_padded_array_and_back(form):
    items = [floats(2, 4), floats(0, 4), floats(3, 4)]
    X = {
        "list": items,
        "ragged": Ragged(numpy.concatenate(items), numpy.array([2, 0, 3], "int32")),
        "padded": NumpyOps().list2padded(items),
    }[form]
    model = chain(wrap_sequences(nn.GRU(4, 3)), with_array(wrap(nn.Linear(3, 2))))
    found = signature(model, X, dims={1: "words"}, training=True)
    assert shapes(found.user_input_specs) == [(B, "words", 4), (B, "words")]
    assert shapes(found.user_output_specs) == [(B, "words", 2)]
    assert list(found.backward_signature.gradients_to_user_inputs.values()) == ["input"]
    padded, mask = inputs = found.flatten_inputs(X)
    assert mask.tolist() == [[True, True, False], [False] * 3, [True] * 3]
    numpy.testing.assert_array_equal(padded[mask], numpy.concatenate(items))
    outputs = flatten_outputs(
        found, model.predict(unflatten(found.input_structure, inputs)), inputs
    )
    assert type(found.unflatten_outputs(outputs, inputs)) is type(X)
    assert outputs[0].shape == (3, 3, 2)
    with pytest.raises(ShimError, match="flat inputs too"):
        found.unflatten_outputs(outputs)


def test_native_layers_pool_a_list_of_sequences():
    model = chain(list2ragged(), with_array(Embed(3, 5, column=0)), reduce_mean())
    X = [ids(2, 1), ids(3, 1)]
    found = signature(model.initialize(X=X), X)
    assert shapes(found.user_input_specs + found.user_output_specs) == [(B, T, 1), (B, T), (B, 3)]


def test_a_list_is_the_arguments_of_a_plain_wrapper():
    found = signature(wrap(nn.Bilinear(3, 3, 2)), [floats(2, 3), floats(2, 3)])
    assert (found.user_inputs, shapes(found.user_input_specs)) == (
        ("input1", "input2"),
        [(B, 3), (B, 3)],
    )
