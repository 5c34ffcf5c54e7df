import io
import struct

import h5py
import numpy as np
import pytest

from tests.data import SHARED_DATA, needs_shared_data
from thinc_shims.errors import LoadError
from thinc_shims.storage import hdf5


def build(fill, **options):
    stream = io.BytesIO()
    with h5py.File(stream, "w", **options) as file:
        fill(file)
    return stream.getvalue()


def assert_refused(data, message):
    with pytest.raises(LoadError, match=message), hdf5.open_checked(data):
        pass


def like_keras(file):
    file.attrs["model_config"] = "{}" * 5000
    file.attrs["layer_names"] = ["dense", "dropout"]
    file.create_group("dropout")
    file["dense/kernel"] = np.ones((2, 3), "float32")
    file["scalar"] = 3
    file["empty"] = np.zeros((0, 3))
    file["null"] = h5py.Empty("float32")
    file["vocabulary"] = ["a", "", "word"]
    file["fixed"] = np.array([b"ab"])
    file["type"] = np.dtype("int8")


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"userblock_size": 512}], ids=str)
@pytest.mark.parametrize("convert", [bytes, io.BytesIO])
def test_what_keras_writes_is_accepted(convert, options):
    with hdf5.open_checked(convert(build(like_keras, **options))) as file:
        assert file["dense/kernel"][()].sum() == 6
        assert file["vocabulary"][2] == b"word"
        assert list(file.attrs["layer_names"]) == ["dense", "dropout"]


def test_listed_datasets_outlive_the_file():
    def fill(file):
        file["type"] = np.dtype("int8")
        file.create_dataset("w", data=[1, 2], dtype=file["type"])

    data = build(fill, userblock_size=512)
    offset, shape, datatype = hdf5.list_datasets(io.BytesIO(data), allow_text=False)["/w"]
    assert (data[offset : offset + 2], shape, datatype.dtype) == (b"\1\2", (2,), "int8")


@needs_shared_data
def test_real_keras_2_files_are_accepted():
    paths = sorted((SHARED_DATA / "keras2").glob("*.h*5"))
    assert paths
    for path in paths:
        with path.open("rb") as stream, hdf5.open_checked(stream) as file:
            assert "model_weights" in file


@pytest.mark.parametrize("how", ["external link", "another file", "virtual"])
def test_a_file_that_points_to_another_is_refused(tmp_path, how):
    other = str(tmp_path / "other.h5")
    with h5py.File(other, "w") as file:
        file["x"] = np.arange(4)
    with h5py.File(tmp_path / "model.h5", "w") as file:
        if how == "external link":
            file["layer/w"] = h5py.ExternalLink(other, "x")
        elif how == "another file":
            file.create_dataset("layer/w", (4,), "uint8", external=[(other, 0, 4)])
        else:
            layout = h5py.VirtualLayout((4,), "int64")
            layout[:] = h5py.VirtualSource(other, "x", (4,))
            file.create_group("layer").create_virtual_dataset("w", layout)
    assert_refused((tmp_path / "model.h5").read_bytes(), f"'/layer/w'.*{how}")


def many_links(file):
    file["w"] = np.ones(10_000)
    file.update({f"link{i}": file["w"] for i in range(3)})


@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (lambda f: f.update(w=h5py.SoftLink("/w")), "soft or external"),
        (lambda f: f.create_group("a").update(up=f["/"]), "cycle"),
        (lambda f: f.create_group("a/" * 100), "nested more than"),
        (lambda f: f.create_dataset("w", (10**12,), "f4"), "declares 4,000,000,000,000 bytes"),
        (lambda f: f.create_dataset("w", (), "f4"), "declares 4 bytes, but holds 0"),
        (lambda f: f.create_dataset("w", data=np.ones(9), compression="gzip"), "compressed"),
        (lambda f: f.create_dataset("w", (10**9,), "f4", chunks=(10,)), "chunked"),
        (lambda f: f.create_dataset("w", data=[f.ref], dtype=h5py.ref_dtype), "references"),
        (many_links, "the datasets declare"),
    ],
)
def test_an_unsafe_structure_is_refused(fill, message):
    assert_refused(build(fill), message)


def test_too_many_objects_are_refused(monkeypatch):
    monkeypatch.setattr(hdf5, "MAX_OBJECTS", 5)
    assert_refused(build(like_keras), "more than 5 objects")


def test_a_link_name_that_is_a_path_is_refused():
    data = build(lambda file: file.update({"link_x": 1}))
    assert_refused(data.replace(b"link_x", b"link/x"), "its name is a path")


def test_data_past_the_end_is_refused():
    data = build(lambda file: file.update(w=np.ones(100)))
    with h5py.File(io.BytesIO(data)) as file:
        place = struct.pack("<QQ", file["w"].id.get_offset(), 800)
    assert_refused(data.replace(place, struct.pack("<QQ", len(data) - 8, 800)), "end of|damaged")


def test_a_string_longer_than_the_file_is_refused():
    data = bytearray(build(like_keras))
    with h5py.File(io.BytesIO(data)) as file:
        struct.pack_into("<I", data, file["vocabulary"].id.get_offset(), 2**31)
    assert_refused(bytes(data), "'/vocabulary'.*declare")


def test_a_heap_that_would_hang_the_library_is_refused():
    data = bytearray(build(lambda file: file.attrs.update(name="dense")))
    data[data.index(b"GCOL") + 25] ^= 1
    assert_refused(bytes(data), "table of strings")


@pytest.mark.parametrize("length", [0, 8, 100, 3000, -1])
def test_a_cut_file_is_refused(length):
    assert_refused(build(like_keras)[:length], "not HDF5, or is damaged")
