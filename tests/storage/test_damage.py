import h5py
import numpy as np
import pytest

from tests.storage.files import edited, flipped, reseal, sample, with_manifest, with_manifest_value
from thinc_shims.errors import LoadError
from thinc_shims.storage import container
from thinc_shims.storage.legacy import read_legacy


def test_flips_and_cuts_are_refused_before_h5py_sees_them(tmp_path, monkeypatch):
    data, rng = sample(), np.random.default_rng(0)
    bits = [*range(48 * 8), *rng.choice(len(data) * 8, 1000, replace=False).tolist()]
    cuts = [0, 16, 47, 512, len(data) - 1, *rng.choice(len(data), 200, replace=False)]
    monkeypatch.setattr(h5py, "File", lambda *args: pytest.fail("h5py was given damaged data"))
    path = tmp_path / "damaged"
    for damaged in [*(flipped(data, bit) for bit in bits), *(data[:n] for n in cuts), data + b"\0"]:
        path.write_bytes(damaged)
        with pytest.raises(LoadError):
            container.loads(damaged, "shim")
        with pytest.raises(LoadError), container.load(path, "shim"):
            pass
        with pytest.raises(LoadError):
            read_legacy(damaged)


def test_a_newer_version_says_to_upgrade():
    with pytest.raises(LoadError, match=r"version 3.*--upgrade"):
        container.loads(reseal(sample(), version=3), "shim")


def test_the_wrong_kind_names_both():
    with pytest.raises(LoadError, match=r"'checkpoint'.*'shim'"):
        container.loads(sample(), "checkpoint")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["meta"], [], "lacks a valid"),
        (["aliases", "tied"], "gone", "no tensor"),
        (["aliases", "tied"], [], "no tensor"),
        (["tensors"], {"dense/kernel": {"dtype": "float32", "shape": [2, 3]}}, "not in the manif"),
        (["tensors", "more"], {"dtype": "int8", "shape": []}, "has no dataset"),
        (["tensors", "steps"], 3, "lacks a valid"),
        (["tensors", "steps", "dtype"], "object", "unsupported type"),
        (["tensors", "steps", "dtype"], "float64", "another type or shape"),
        (["tensors", "half", "dtype"], "float16", "another type or shape"),
        (["tensors", "steps", "shape"], [10**12], "another type or shape"),
        (["tensors", "mask", "shape"], [3.0], "impossible shape"),
        (["tensors", "mask", "shape"], [-1], "impossible shape"),
        (["tensors", "empty", "shape"], [0, 2**62, 2**62], "impossible shape"),
    ],
)
def test_a_false_manifest_is_refused(path, value, message):
    with pytest.raises(LoadError, match=message):
        container.loads(with_manifest_value(path, value), "shim")


@pytest.mark.parametrize("text", [b"{", b"[]", b"\xff", b"[" * 100_000, b"9" * 5000], ids=len)
def test_an_unreadable_manifest_is_refused(text):
    with pytest.raises(LoadError, match="manifest"):
        container.loads(with_manifest(text), "shim")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda file: file.pop("manifest"), "no /manifest"),
        (lambda file: file.update(link=h5py.SoftLink("/manifest")), "soft or external"),
        (lambda file: file.update(text="words"), "where numbers belong"),
        (lambda file: file.create_dataset("hole", (10**12,), "f4"), "declares"),
    ],
)
def test_a_right_checksum_does_not_skip_the_guard(edit, message):
    with pytest.raises(LoadError, match=message):
        container.loads(edited(edit), "shim")


def test_a_header_without_hdf5_is_refused():
    with pytest.raises(LoadError, match="not HDF5"):
        container.loads(reseal(bytes(2000)), "shim")
