import copy
import pickle

import onnx
import pytest
from thinc.api import Adam, Linear, chain

import thinc_shims as ts
from tests.manual import ROOT
from tests.reference import close, random
from thinc_shims import LoadError, ShimError, wrap
from thinc_shims.frameworks.onnx import files

from .graphs import dense, parsed, saved

X = random(3, 4)
Y = X @ random(4, 300)

ROUTES = {
    "empty slot": lambda layer: wrap(None).from_bytes(layer.to_bytes()),
    "another graph": lambda layer: wrap(dense(seed=1)).from_bytes(layer.to_bytes()),
    "copy": lambda layer: layer.copy(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
}


def with_data(folder):
    return saved(dense(), folder / "a.onnx", save_as_external_data=True, location="a.data")


@pytest.mark.parametrize("route", ROUTES)
def test_it_travels_whole_with_its_external_data(tmp_path, route):
    layer = wrap(with_data(tmp_path))
    (tmp_path / "a.data").unlink()
    other = ROUTES[route](layer)
    close(other.predict(X), Y)
    other.from_bytes(wrap(dense(seed=2)).to_bytes())
    close(other.predict(X), X @ random(4, 300, seed=2))
    close(layer.predict(X), Y)


def test_a_checkpoint_holds_the_graph(tmp_path):
    def make(graph):
        return chain(wrap(graph, stop_gradient=True), Linear(2, 300)).initialize()

    ts.Checkpoint(model=(model := make(dense())), optimizer=Adam()).save(tmp_path / "a.h5")
    for other in (make(dense(seed=1)), make(None)):
        ts.Checkpoint(model=other, optimizer=Adam()).restore(tmp_path / "a.h5")
        close(other.predict(X), model.predict(X))


def test_the_golden_bytes_fill_a_slot():
    close(wrap(None).from_bytes((ROOT / "tests/golden/onnx.bin").read_bytes()).predict(X), Y)


def test_external_data_is_found_in_a_cache_of_links(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    with_data(blobs)
    for name, blob in [("a.onnx", "1f"), ("a.data", "2e")]:
        (tmp_path / name).symlink_to((blobs / name).rename(blobs / blob))
    close(wrap(tmp_path / "a.onnx").predict(X), Y)


@pytest.mark.parametrize("place", ["../a.data", "absolute", "missing.data", "link.data"])
def test_external_data_must_lie_beside_the_model(tmp_path, place):
    model = onnx.load(with_data(tmp_path), load_external_data=False)
    (folder := tmp_path / "inner").mkdir()
    (folder / "link.data").symlink_to(tmp_path / "a.data")
    location = str(tmp_path / "a.data") if place == "absolute" else place
    model.graph.initializer[0].external_data[0].value = location
    (folder / "b.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(LoadError, match="external data"):
        wrap(folder / "b.onnx")


@pytest.mark.parametrize("where", ["initializer", "constant", "sparse"])
def test_bytes_never_lead_to_another_file(tmp_path, monkeypatch, where):
    monkeypatch.chdir(tmp_path)
    model = onnx.load(with_data(tmp_path), load_external_data=False)
    if where == "constant":
        node = onnx.helper.make_node("Constant", [], ["W"], value=model.graph.initializer.pop())
        model.graph.node.insert(0, node)
    elif where == "sparse":
        model.graph.sparse_initializer.add().values.CopyFrom(model.graph.initializer.pop())
    forged, layer = wrap(dense()), wrap(dense())
    forged.shims[0].module.graph = model.SerializeToString()
    for target in (layer, wrap(None)):
        with pytest.raises(LoadError, match="keeps 'W' in another file"):
            target.from_bytes(forged.to_bytes())
    close(layer.predict(X), Y)


@pytest.mark.parametrize(
    "data, message",
    [
        (b"", "no graph"),
        (b"<html>Not found</html>", "no ONNX model"),
        (dense().SerializeToString()[:-900], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (parsed("g (float X) => (float Y) { Y = Wobble(X) }").SerializeToString(), "Wobble"),
    ],
    ids=["empty", "html", "cut", "pointer", "operator"],
)
def test_a_file_that_is_no_model_is_named(tmp_path, data, message):
    (tmp_path / "a.onnx").write_bytes(data)
    with pytest.raises(LoadError, match=message):
        wrap(tmp_path / "a.onnx")


def test_other_paths_and_sizes_past_the_limit_are_refused(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"none\.onnx"):
        wrap(tmp_path / "none.onnx")
    with pytest.raises(ShimError, match=r"must end in \.onnx.*load_keras"):
        wrap("model.h5")
    monkeypatch.setattr(files, "MAX_ONNX_BYTES", 1000)
    with pytest.raises(LoadError, match="the limit is 1,000"):
        wrap(with_data(tmp_path))
