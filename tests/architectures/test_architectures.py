"""The table of docs/architectures.md."""

import pickle
import re
import warnings

import numpy
import pytest

import thinc_shims as ts
from tests.exporting.artifacts import arrays_in, load
from tests.manual import ROOT
from tests.reference import same
from thinc_shims import pytree

from . import LIBRARIES, floats, module_of

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/architectures.md").read_text("utf-8")
ROWS = [
    [cell.strip() for cell in line.split("|")[1:-1]]
    for line in PAGE.splitlines()
    if line.startswith(tuple(f"| {library} |" for library in LIBRARIES))
]
each_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: re.sub(r"\W+", "_", row[1]))


def make(row, seed):
    ts.fix_random_seed(seed)
    return module_of(row[0]).MODELS[row[1]]()


def assert_close(found, wanted, scale, row):
    tolerance = 0.05 if "bfloat16" in row[1] else 1e-3
    assert found.shape == wanted.shape
    assert abs(found - wanted).max() <= tolerance * scale


def step(model, X):
    """Backpropagate a fixed gradient of the first output."""
    Y, backprop = model.begin_update(X)
    first, *others = arrays_in(Y)
    dY = [floats(*first.shape), *[None] * len(others)]
    backprop(pytree.replace(Y, lambda leaf: isinstance(leaf, numpy.ndarray), dY))


def train(model, X, optimizer):
    step(model, X)
    model.finish_update(optimizer)
    return ts.parameters(model)


def test_the_table_lists_the_models_that_are_tested():
    assert len(ROWS) >= 40
    made = {name for library in LIBRARIES for name in module_of(library).MODELS}
    assert sorted(row[1] for row in ROWS) == sorted(made)
    assert all(bool(row[4]) == (row[2:4] != ["yes", "yes"]) for row in ROWS)


@each_row
def test_it_agrees_with_its_framework_and_trains_resumes_and_copies(row, tmp_path):
    module, X = make(row, 0)
    expected, gradients_of = module_of(row[0]).reference(module, X)
    model = ts.wrap(module)
    assert_close(arrays_in(model.predict(X))[0], expected, abs(expected).max(), row)

    wanted = gradients_of(floats(*expected.shape))
    step(model, X)
    found, scale = ts.gradients(model), max(abs(x).max() for x in wanted.values())
    assert scale > 0 and {path for path, x in found.items() if x.any()} <= wanted.keys()
    for path, gradient in wanted.items():
        assert_close(found[path], numpy.asarray(gradient), scale, row)

    before, optimizer = ts.parameters(model), ts.Adam(1e-2)
    model.finish_update(optimizer)
    after = ts.parameters(model)
    for path in before:
        if path not in wanted or abs(wanted[path]).max() > 1e-3 * scale:
            assert (after[path] != before[path]).any() == (path in wanted), path

    Y, data = arrays_in(model.predict(X))[0], model.to_bytes()
    ts.Checkpoint(model=model, optimizer=optimizer).save(tmp_path / "checkpoint")
    copies = [model.copy(), pickle.loads(pickle.dumps(model))]
    unbroken = train(model, X, optimizer)
    other = ts.wrap(make(row, 1)[0]).from_bytes(data)
    for each in (other, *copies):
        assert same(ts.parameters(each), after)
        numpy.testing.assert_allclose(arrays_in(each.predict(X))[0], Y, atol=1e-5 * abs(Y).max())

    train(other, X, optimizer := ts.Adam(1e-2))
    ts.Checkpoint(model=other, optimizer=optimizer).restore(tmp_path / "checkpoint")
    assert same(train(other, X, optimizer), unbroken)


@each_row
@pytest.mark.parametrize("format", ["onnx", "saved_model"])
def test_it_exports_as_the_table_says(row, format, tmp_path):
    module, X = make(row, 0)
    claim, path = row[2 if format == "onnx" else 3], tmp_path / format
    if claim == "no":
        quoted = re.findall(r"`(.+?)`", row[4])
        with pytest.raises(ts.ShimError, match="|".join(map(re.escape, quoted))):
            ts.export(module, path, X, format)
        assert quoted and not path.exists()
        return
    signature = None
    if claim == "fixed length":
        with pytest.raises(ts.ShimError, match="dims="):
            ts.export(module, path, X, format)
        free = ts.signature(module, X)
        inputs = zip(free.user_inputs, free.flatten_inputs(X), strict=True)
        signature = ts.signature(module, X, dims={k: ["batch", *x.shape[1:]] for k, x in inputs})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        signature = ts.export(module, path, X, format, signature=signature)
    is_fixed = any("only the example's height" in str(each.message) for each in caught)
    assert (claim == "one size") == is_fixed
    X = pytree.map_leaves(lambda array: numpy.concatenate([array[::-1], array[:1]]), X)
    expected, _ = module_of(row[0]).reference(module, X)
    inputs = dict(zip(signature.user_inputs, signature.flatten_inputs(X), strict=True))
    assert_close(load(path)(inputs)[signature.user_outputs[0]], expected, abs(expected).max(), row)
