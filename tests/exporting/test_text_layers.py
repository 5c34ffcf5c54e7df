import numpy
import pytest
import torch
from thinc import api as T

from tests.reference import random
from thinc_shims import wrap, wrap_sequences
from thinc_shims.layers.windows import with_windows

from .artifacts import FORMATS, UNSEEN, assert_exports


def hashes(rows, _steps=None):
    return numpy.random.default_rng(rows).integers(2**64, size=(rows, 2), dtype="uint64")


def floats(rows, _steps=None):
    return random(rows, 4, seed=rows)


def items(make):
    return lambda rows, steps: [make(max(steps - 2 * row, 1)) for row in range(rows)]


def convolutions():
    return T.clone(T.residual(T.chain(T.expand_window(1), T.Maxout(4, 12, normalize=True))), 2)


def pooled(*layers):
    return T.chain(T.list2ragged(), *layers)


LAYERS = {
    "HashEmbed": (lambda: T.HashEmbed(4, 1009, column=1, seed=7), hashes),
    "expand_window": (lambda: T.chain(T.expand_window(2), T.Swish(3), T.HardTanh(3)), floats),
    "spaCy's tok2vec": (
        lambda: T.chain(
            T.with_array(T.concatenate(*(T.HashEmbed(2, 50, column=i) for i in (0, 1)))),
            T.with_array(convolutions(), pad=2),
        ),
        items(hashes),
    ),
    "items that touch": (lambda: T.with_array2d(convolutions()), items(floats)),
    "a Ragged has no pad": (
        lambda: T.with_ragged(T.with_array(convolutions(), pad=2)),
        items(floats),
    ),
    "Ragged windows": (lambda: pooled(T.expand_window(1), T.reduce_last()), items(floats)),
    "attention": (
        lambda: pooled(
            T.ParametricAttention(4),
            T.ParametricAttention_v2(key_transform=T.Gelu(4, 4), nO=4),
            T.concatenate(T.reduce_sum(), T.reduce_first()),
            T.Logistic(),
        ),
        items(floats),
    ),
    "list2array": (
        lambda: T.chain(
            T.with_list(T.with_cpu(T.noop(), T.NumpyOps())),
            T.list2array(),
            T.resizable(T.Linear(3), None),
        ),
        items(floats),
    ),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", LAYERS)
def test_it_exports(name, format, tmp_path):
    make, inputs = LAYERS[name]
    assert_exports(make().initialize(inputs(2, 3)), inputs, tmp_path, format)


class Centred(torch.nn.Module):
    """Each output depends on the whole window."""

    def __init__(self, pools):
        super().__init__()
        self.pools = pools

    def forward(self, X, mask):
        total = (X * mask[:, :, None]).sum(1)
        return total if self.pools else X - total[:, None]


@pytest.mark.parametrize("pools, format", [(0, "onnx"), (1, "onnx"), (0, "saved_model")])
def test_long_items_are_read_in_the_live_layers_windows(pools, format, tmp_path):
    model = with_windows(wrap_sequences(Centred(pools), nO=4), 100, 7, may_pool=True)
    shapes = [*UNSEEN, (3, 101), (4, 189), (2, 400)]
    assert_exports(model, items(floats), tmp_path, format, shapes)


@torch.jit.script
def doubled(X):
    return 2 * X


class WithScript(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, X):
        return doubled(self.inner(X)) * (1.0 - (X > 0).int())


@pytest.mark.parametrize("prepare", [torch.jit.script, lambda x: x], ids=["module", "function"])
def test_torchscript_inside_a_module_exports(prepare, tmp_path):
    assert_exports(wrap(WithScript(prepare(torch.nn.Linear(4, 4)))), floats, tmp_path, "onnx")
