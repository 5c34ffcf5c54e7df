import json
import os
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.storage.files import ALIASES, META, TENSORS, sample
from thinc_shims.errors import LoadError, ShimError
from thinc_shims.storage import container, manifest
from thinc_shims.storage.manifest import DTYPES

GOLDEN = Path(__file__).with_name("version1.h5")


@pytest.fixture(params=["bytes", "file"])
def round_trip(request, tmp_path):
    def through_bytes(tensors):
        saved = container.loads(container.dumps("shim", {}, tensors), "shim")
        return {name: saved.read(name) for name in saved.tensors}

    def through_file(tensors):
        container.dump(tmp_path / "saved", "shim", {}, tensors)
        with container.load(tmp_path / "saved", "shim") as saved:
            return {name: saved.read(name) for name in saved.tensors}

    return through_bytes if request.param == "bytes" else through_file


def assert_identical(found, expected):
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name
        assert found[name].flags.aligned, name


def peak_memory(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_every_type_comes_back_bit_for_bit(round_trip):
    rng = np.random.default_rng(0)
    tensors = {}
    for name, dtype in DTYPES.items():
        raw = rng.integers(2 if name == "bool" else 256, size=35 * dtype.itemsize, dtype="uint8")
        array = raw.view(dtype).reshape(5, 7)
        tensors |= {name: array, f"{name}.T": array.T, f"{name}.0d": array[0, 0, ...]}
        tensors[f"{name}.empty"] = array[:0]
    assert_identical(round_trip(tensors), tensors)


def test_any_memory_layout_comes_back(round_trip):
    big = np.random.default_rng(0).random((500, 301), "float32")
    tensors = {
        "big": big,
        "transposed": big.T,
        "reversed": big[::-1, ::-2],
        "broadcast": np.broadcast_to(np.int16(3), (400, 400)),
        "unaligned": np.frombuffer(bytes(range(17)), "float32", offset=1),
    }
    assert_identical(round_trip(tensors), tensors)


def test_big_endian_arrays_keep_their_values(round_trip):
    assert round_trip({"x": np.array([1, 2, 300], ">i4")})["x"].tolist() == [1, 2, 300]


def test_any_string_is_a_name(round_trip):
    names = ["", ".", "..", "/", "a/b", "a", "a%2Fb", "%", "%2E", "\0", "é☃", "\ud800", "#" * 70000]
    tensors = {name: np.array([i]) for i, name in enumerate(names)}
    assert_identical(round_trip(tensors), tensors)


@pytest.mark.parametrize("count", [0, 2000])
def test_few_or_many_tensors_come_back(round_trip, count):
    tensors = {f"layers.{i}": np.full(i % 7, i, ["u2", "f8", "f4"][i % 3]) for i in range(count)}
    assert_identical(round_trip(tensors), tensors)


def test_version_1_loads_and_is_written_again_identically(tmp_path):
    with container.load(GOLDEN, "shim") as saved:
        tensors = {name: saved.read(name) for name in saved.tensors}
        assert saved.read("tied").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert_identical(tensors, TENSORS)
    assert (saved.version, saved.aliases) == (1, ALIASES)
    assert list(saved.meta.items()) == list(META.items())
    container.dump(tmp_path / "again", "shim", saved.meta, tensors, saved.aliases)
    assert (tmp_path / "again").read_bytes() == sample() == GOLDEN.read_bytes()


def test_plain_h5py_reads_values_and_manifest():
    with h5py.File(GOLDEN) as file:
        assert json.loads(file["manifest"][()].tobytes())["meta"] == META
        assert len(file["tensors"]) == len(TENSORS)
        assert file["tensors/half"][()].tolist() == [1.5, -3]
        paths = {"dense/kernel": "dense%2Fkernel", "steps": "steps", "mask": "mask"}
        found = {name: file["tensors"][path][...] for name, path in paths.items()}
    assert_identical(found, {name: TENSORS[name] for name in paths})


@pytest.mark.parametrize("convert", [bytes, bytearray, memoryview])
def test_tensors_are_read_only_views_of_the_bytes(convert):
    data = convert(sample())
    assert container.is_container(data)
    array = container.loads(data, "shim").read("dense/kernel")
    assert np.shares_memory(array, np.frombuffer(data, "uint8"))
    assert not array.flags.writeable


def test_only_dumps_copies_the_data_and_only_once(tmp_path):
    weight = np.ones((2048, 2048), "float32")
    tensors, slack = {"plain": weight, "transposed": weight.T}, 2 << 20
    data = container.dumps("shim", {}, tensors)

    def verify_file():
        with container.load(tmp_path / "saved", "shim"):
            pass

    assert peak_memory(lambda: container.dumps("shim", {}, tensors)) < len(data) + slack
    assert peak_memory(lambda: container.loads(data, "shim").read("plain")) < slack
    assert peak_memory(lambda: container.dump(tmp_path / "saved", "shim", {}, tensors)) < slack
    assert peak_memory(verify_file) < slack


def test_bytes_too_long_for_thinc_are_refused_before_allocating():
    def save():
        with pytest.raises(ShimError, match=r"shim\.to_disk\(path\)"):
            container.dumps("shim", {}, {"huge": np.broadcast_to(np.uint8(0), 2**32 - 100)})

    assert peak_memory(save) < 2 << 20


def circular():
    meta = {}
    meta["self"] = meta
    return meta


@pytest.mark.parametrize(
    ("meta", "tensors", "aliases", "message"),
    [
        ({}, {"w": np.array([None])}, {}, "'w' has the unsupported type 'object'"),
        ({}, {"w": np.array(["text"])}, {}, "'w' has the unsupported type"),
        ({}, {"w": np.zeros((1,) * 33)}, {}, "33 axes"),
        ({}, {3: np.zeros(1)}, {}, "key 3 is not a string"),
        ({"a": {1: 2}}, {}, {}, "key 1 is not a string"),
        ({"a": {1, 2}}, {}, {}, "not plain JSON"),
        (circular(), {}, {}, "nested more than"),
        ({}, {}, {"a": "b"}, "'a' points to 'b'"),
        ({}, {"a": np.zeros(1)}, {"a": "a"}, "both a tensor and an alias"),
    ],
)
def test_what_would_not_come_back_is_refused(meta, tensors, aliases, message):
    with pytest.raises(ShimError, match=message):
        container.dumps("shim", meta, tensors, aliases)


@pytest.mark.parametrize("limit", ["MAX_TENSORS", "MAX_BYTES", "MAX_DEPTH"])
def test_limits_hold_in_both_directions(monkeypatch, limit):
    data = sample()
    monkeypatch.setattr(manifest, limit, 2)
    with pytest.raises(ShimError, match=r"Can't save.* 2\b"):
        sample()
    with pytest.raises(LoadError, match=r" 2\b"):
        container.loads(data, "shim")


def test_a_failed_save_leaves_the_old_file_alone(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("disk full")

    path = tmp_path / "saved"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        container.dump(path, "shim", META, TENSORS)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_a_bad_target_is_named_and_left_alone(tmp_path):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for name in ["folder", "pipe", "missing/saved"]:
        with pytest.raises(OSError, match=name):
            container.dump(tmp_path / name, "shim", META, TENSORS)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder", "pipe"]


def test_saving_follows_links_and_the_umask(tmp_path):
    (tmp_path / "plain").touch()
    (tmp_path / "link").symlink_to("saved")
    container.dump(str(tmp_path / "link"), "shim", META, TENSORS)
    assert (tmp_path / "saved").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_file_cut_after_opening_is_an_error(tmp_path):
    container.dump(tmp_path / "saved", "shim", {}, {"w": np.ones(100_000)})
    with container.load(tmp_path / "saved", "shim") as saved:
        os.truncate(tmp_path / "saved", 100_000)
        with pytest.raises(LoadError, match="cut short"):
            saved.read("w")
