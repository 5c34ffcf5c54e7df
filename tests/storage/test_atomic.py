"""Every writer keeps the old artifact, its permissions, and the files of other saves."""

import itertools
import os
import signal
import stat
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import thinc_shims as ts
from thinc_shims.exporting.atomic import write_file, writing_folder
from thinc_shims.storage import container
from thinc_shims.storage.io import atomic_folder, atomic_write

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs POSIX modes and forks")

WRITERS_SOURCE = ("storage/io", "storage/staging", "storage/permissions", "exporting/atomic")


def save_shim(path, number):
    shim = ts.wrap(torch.nn.Identity()).shims[0]
    shim.cfg["number"] = number
    shim.to_disk(path)


def save_folder(path, number):
    with writing_folder(path) as folder:
        (folder / "variables").mkdir()
        for name in ("saved_model.pb", "variables/data"):
            (folder / name).write_text(str(number))


WRITERS = {
    "shim": save_shim,
    "checkpoint": lambda path, number: ts.Checkpoint(number=number).save(path),
    "file": lambda path, number: write_file(path, b"%d" % number),
    "folder": save_folder,
}
writers = pytest.mark.parametrize("save", WRITERS.values(), ids=WRITERS)


@pytest.fixture(autouse=True)
def usual_umask_and_no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def contents(path):
    if path.is_dir():
        return {x.name: contents(x) for x in path.iterdir()}
    return path.read_bytes()


def killed(function, rename):
    """Call it in a process that dies just before its rename of that number."""
    if not (pid := os.fork()):
        count = itertools.count(1)
        sys.addaudithook(lambda x, _: x == "os.rename" and next(count) == rename and os._exit(9))
        try:
            function()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 9


@writers
@pytest.mark.parametrize("wanted", [0o700, 0o750, 0o777])
def test_a_save_keeps_the_mode_and_nothing_beside_it_is_more_open(
    save, wanted, tmp_path, monkeypatch
):
    save(path := tmp_path / "saved", 1)
    path.chmod(wanted)
    modes = []
    monkeypatch.setattr(os, "fsync", lambda _: modes.extend(map(mode, tmp_path.iterdir())))
    save(path, 2)
    assert mode(path) == wanted and modes and not any(each & ~wanted for each in modes)
    assert os.listdir(tmp_path) == ["saved"]


def test_the_files_inside_a_folder_keep_theirs(tmp_path):
    save_folder(path := tmp_path / "saved", 1)
    assert (mode(path), mode(path / "saved_model.pb")) == (0o755, 0o644)
    wanted = {"saved_model.pb": 0o640, "variables/data": 0o400, "variables": 0o500}
    for name, each in wanted.items():
        (path / name).chmod(each)
    save_folder(path, 2)
    assert {name: mode(path / name) for name in wanted} == wanted
    with atomic_folder(path) as folder:
        (folder / "added").touch()
    assert mode(path / "added") == 0o640 and os.listdir(tmp_path) == ["saved"]


@writers
def test_a_save_keeps_the_owner_the_group_and_the_access_list(save, tmp_path):
    save(path := tmp_path / "saved", 1)
    entries = [(1, 7, -1), (2, 4, 123), (4, 0, -1), (16, 4, -1), (32, 0, -1)]  # Only 123 may read.
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
    try:
        os.chown(path, 12, 34)
        os.setxattr(path, "system.posix_acl_access", acl)
    except (OSError, AttributeError):
        pytest.skip("it needs root, and a file system with access lists")
    save(path, 2)
    assert (path.stat().st_uid, path.stat().st_gid) == (12, 34)
    assert os.getxattr(path, "system.posix_acl_access") == acl


def test_a_managers_next_file_is_as_private_as_its_last_and_clears_a_killed_one(tmp_path):
    manager = ts.CheckpointManager(ts.Checkpoint(step=1), tmp_path, keep=1)
    manager.save().chmod(0o600)
    killed(lambda: manager.save(7), 1)
    path = manager.save(8)
    assert mode(path) == 0o600 and list(tmp_path.iterdir()) == [path]


@writers
def test_a_save_clears_what_killed_ones_left(save, tmp_path):
    save(path := tmp_path / ("[a]*" + "é" * 100), 1)
    old = contents(path)
    for _ in range(2):
        killed(lambda: save(path, 2), 1)
    assert len(os.listdir(tmp_path)) == 3 and contents(path) == old
    save(path, 2)
    assert list(tmp_path.iterdir()) == [path] and contents(path) != old


def test_a_folder_that_a_kill_left_between_two_renames_is_put_back(tmp_path):
    path, similar = (tmp_path / ("x" * 40 + end) for end in "ab")
    save_folder(path, 1)
    old = contents(path)
    killed(lambda: save_folder(path, 2), 2)
    assert not path.exists()
    save_folder(similar, 3)
    with pytest.raises(ZeroDivisionError), atomic_folder(path):
        _ = 1 / 0
    assert contents(path) == old and sorted(tmp_path.iterdir()) == [path, similar]


def test_the_leftovers_of_an_earlier_release_go_once_the_new_one_is_there(tmp_path):
    (tmp_path / f".file.{'0' * 16}.thinc-shims.tmp").touch()
    (left := tmp_path / f".folder.{'0' * 16}.thinc-shims.tmp").mkdir()
    write_file(tmp_path / "file", b"")
    with atomic_folder(tmp_path / "folder"):
        assert left.exists()
    assert sorted(os.listdir(tmp_path)) == ["file", "folder"]


def test_a_save_that_is_still_running_is_left_alone(tmp_path):
    file, path = tmp_path / "file", tmp_path / "folder"
    with atomic_write(file) as stream, atomic_folder(path) as folder:
        stream.write(b"slow")
        (folder / "slow").touch()
        killed(lambda: write_file(file, b"other"), 1)
        killed(lambda: save_folder(path, 1), 1)
        write_file(file, b"other")
        save_folder(path, 1)
    assert contents(tmp_path) == {"file": b"slow", "folder": {"slow": b""}}


@pytest.mark.parametrize("name", ["file", "folder"])
def test_threads_may_save_to_one_path(name, tmp_path):
    def save(number):
        if name == "file":
            return write_file(tmp_path / name, b"%d" % number)
        with atomic_folder(tmp_path / name) as folder:
            (folder / "number").write_text(str(number))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(save, range(200)))
    assert os.listdir(tmp_path) == [name]


def interrupted(function, line):
    """Send Ctrl-C at that line of the writers, and tell whether they ran so many."""
    count = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.removesuffix(".py").endswith(WRITERS_SOURCE):
            return None
        if event == "line" and next(count) == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    assert next(count) <= line
    return False


@pytest.mark.parametrize(
    "name", ["container", "file", pytest.param("folder", marks=pytest.mark.slow)]
)
def test_ctrl_c_at_any_line_leaves_the_old_or_the_new_and_nothing_else(name, tmp_path):
    save = WRITERS.get(name, lambda path, number: container.dump(path, "shim", {"n": number}, {}))
    path, handler = tmp_path / "saved", signal.getsignal(signal.SIGINT)
    whole = [save(path, number) or contents(tmp_path) for number in (1, 2)]
    for line in itertools.count():
        save(path, 1)
        if not interrupted(lambda: save(path, 2), line):
            break
        assert contents(tmp_path) in whole and signal.getsignal(signal.SIGINT) is handler
    assert line > 30


def test_a_folder_is_replaced_behind_its_link(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    with atomic_folder(tmp_path / "link") as folder:
        (folder / "new").touch()
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real" / "new").exists()
