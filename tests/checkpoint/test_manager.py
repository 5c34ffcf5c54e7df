"""Keeping, finding and writing checkpoints, also when the process or the disk fails."""

import atexit
import errno
import functools
import os
import threading

import numpy
import pytest

import thinc_shims as ts
from tests.checkpoint.runs import make, outcome, train
from tests.reference import in_new_process
from tests.storage.files import flipped
from thinc_shims.storage import container


def counting(folder, **options):
    return ts.CheckpointManager(ts.Checkpoint(step=0), folder, **options)


def save(manager, step, score=None):
    manager.checkpoint.step = step
    return manager.save(step, score=score)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("mode", "best"), [("max", 1), ("min", 2)])
def test_the_last_and_the_best_are_kept_also_by_a_later_manager(mode, best, background, tmp_path):
    folder, options = tmp_path / "a run [1]", {"keep": 2, "mode": mode, "background": background}
    with counting(folder, **options) as manager:
        assert manager.restore() is manager.latest is manager.best is None
        scores = [0.0, 1e20, -1e-7, 1e20, float("nan")]
        paths = [save(manager, step, score) for step, score in enumerate(scores)]
    (folder / "notes.h5").touch()
    later = counting(str(folder), **options)
    paths += [save(later, 5, numpy.float32(0.5)), save(later, 3)]  # The run went back.
    assert later.paths == [paths[best], *paths[-2:]]
    assert (later.best, later.latest) == (paths[best], paths[-1])
    assert len(os.listdir(folder)) == 4
    later.checkpoint.step = None
    assert later.restore().path == str(paths[-1]) and later.checkpoint.step == 3


def test_every_file_can_be_kept(tmp_path):
    manager = counting(tmp_path, keep=None)
    assert [manager.save() for _ in range(5)] == manager.paths


@pytest.mark.parametrize(
    "damage",
    [lambda x: x[:-1], lambda x: b"", lambda x: flipped(x, 8 * 600), lambda x: bytes(len(x))],
)
def test_a_damaged_file_is_named_and_the_one_before_is_offered(damage, tmp_path):
    manager = counting(tmp_path)
    good, *bad = [save(manager, step, score=step) for step in (1, 2, 3)]
    for path in bad:
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ts.LoadError, match=f"{bad[1].name}.*damaged.*{good.name}.*fallback=True"):
        manager.restore()
    assert manager.checkpoint.step == 3
    with pytest.warns(UserWarning, match="is damaged"):
        assert manager.restore(fallback=True).path == str(good)
    assert manager.checkpoint.step == 1
    new = save(manager, 2, score=0)
    assert sorted(tmp_path.iterdir()) == [good, new] and manager.best == good
    for path in (good, new):
        path.write_bytes(b"")
    with pytest.raises(ts.LoadError, match="no earlier one is intact"):
        manager.restore(fallback=True)


def test_a_file_that_does_not_fit_is_not_taken_for_a_damaged_one(tmp_path):
    manager = counting(tmp_path)
    manager.save()
    manager.checkpoint.more = 1
    manager.save()
    with pytest.raises(ts.LoadError, match="Only in the file: 'more'"):
        counting(tmp_path).restore(fallback=True)


def test_training_goes_on_while_the_state_of_before_is_written(tmp_path, monkeypatch):
    dump, may_write = container.dump, threading.Event()
    monkeypatch.setattr(container, "dump", lambda *args: may_write.wait(60) and dump(*args))
    run = train(make(["torch"]), 2)
    manager = ts.CheckpointManager(run, tmp_path, background=True)
    path = manager.save()
    expected = outcome(train(run, 2))
    assert not path.exists()
    may_write.set()
    manager.restore()
    assert outcome(train(run, 2)) == expected


@pytest.mark.parametrize("ask", ["wait", "save", "restore", "__exit__"])
def test_an_error_in_the_background_reaches_the_caller_once(ask, tmp_path, monkeypatch):
    manager = counting(tmp_path, background=True)
    monkeypatch.setattr(container, "dump", lambda *args: 1 / 0)
    manager.save()
    with pytest.raises(ZeroDivisionError):
        getattr(manager, ask)()
    assert manager.latest is None


def test_an_error_that_nobody_waited_for_is_raised_at_exit(tmp_path, monkeypatch):
    at_exit = []
    monkeypatch.setattr(atexit, "register", lambda *call: at_exit.append(call))
    monkeypatch.setattr(container, "dump", lambda *args: 1 / 0)
    counting(tmp_path, background=True).save()
    with pytest.raises(ZeroDivisionError):
        functools.partial(*at_exit[-1])()


def test_a_file_and_its_name_are_on_the_disk_before_an_older_one_goes(tmp_path, monkeypatch):
    manager = counting(tmp_path, keep=1)
    old, synced = manager.save(), []

    def fsync(descriptor):
        is_folder = os.path.samestat(os.fstat(descriptor), tmp_path.stat())
        synced.append((is_folder, len(list(tmp_path.glob("*.h5")))))

    monkeypatch.setattr(os, "fsync", fsync)
    manager.save()
    assert synced == [(False, 1), (True, 2)] and not old.exists()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("when", ["write", "sync"])
def test_a_full_disk_keeps_the_last_good_file(when, background, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    state = numpy.ones(500_000)
    checkpoint = ts.Checkpoint(state=state)
    manager = ts.CheckpointManager(checkpoint, tmp_path, keep=1, background=background)
    good = manager.save()
    manager.wait()
    state += 1

    def no_space(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if when == "write":  # The kernel itself refuses the write, halfway through.
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    else:
        monkeypatch.setattr(os, "fsync", no_space)
    try:
        with pytest.raises(OSError, match=r"File too large|No space"), manager:
            manager.save()
        with pytest.raises(OSError, match=good.name):
            checkpoint.save(good)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [good]
    manager.restore()
    assert (state == 1).all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="each victim is forked, to start it quickly")
@pytest.mark.processes
def test_fifty_kills_at_random_moments_never_lose_the_last_good_file(tmp_path):
    code = """
        import os, random, signal, sys, time
        sys.modules["torch"] = sys.modules["tensorflow"] = None  # Thinc would import them.
        import numpy, thinc_shims as ts

        def manager(**options):
            checkpoint = ts.Checkpoint(step=0, weights=numpy.zeros(300_000))
            return ts.CheckpointManager(checkpoint, sys.argv[1], keep=1, **options)

        def victim(pipe, background):
            saving = manager(background=background)
            saving.restore()
            while True:
                saving.checkpoint.step += 1
                saving.checkpoint.weights += 1
                saving.save()
                saving.wait()
                os.write(pipe, b"%d " % saving.checkpoint.step)

        moments, cut_short = random.Random(0), 0
        for kill in range(50):
            read, write = os.pipe()
            if not (pid := os.fork()):
                try:
                    victim(write, kill % 2)
                finally:
                    os._exit(1)
            os.close(write)
            with open(read, "rb") as pipe:
                pipe.peek(1)
                time.sleep(moments.uniform(0, 0.04))
                os.kill(pid, signal.SIGKILL)
                assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
                last = int(pipe.read().split()[-1])
            cut_short += any(name.endswith(".tmp") for name in os.listdir(sys.argv[1]))
            after = manager()
            after.restore()
            assert after.checkpoint.step in (last, last + 1)
            assert (after.checkpoint.weights == after.checkpoint.step).all()
        after.save()
        print(cut_short, len(os.listdir(sys.argv[1])))
    """
    cut_short, files = map(int, in_new_process(code, tmp_path).split())
    assert cut_short > 0 and files == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda folder: ts.CheckpointManager(folder, folder),
        lambda folder: counting(folder, keep=0),
        lambda folder: counting(folder, mode="lowest"),
        lambda folder: counting(folder).save(-1),
        lambda folder: counting(folder).save(1.5),
        lambda folder: counting(folder).save(score="0.9"),
        lambda folder: counting(folder).save(score=numpy.ones(2)),
    ],
)
def test_bad_arguments_are_refused(call, tmp_path):
    with pytest.raises(ts.ShimError, match="must be"):
        call(tmp_path)
    assert not os.listdir(tmp_path)
