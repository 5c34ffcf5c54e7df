"""What the tests of hosts and their optimizers share. A run that never stopped is the reference."""

import numpy
import pytest
import torch
from thinc.api import Dropout, Linear, chain

import thinc_shims as ts

DATA = numpy.random.default_rng(0).normal(size=(40, 4)).astype("float32")


def guest(seed, inner=None):
    """Make a Thinc model with dropout, statistics, and native and wrapped weights."""
    ts.fix_random_seed(seed)
    if inner is None:
        nn = torch.nn
        inner = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))
    elif not isinstance(inner, torch.nn.Module) and callable(inner):
        inner = inner()
    return chain(Linear(4, 4), Dropout(0.2), ts.wrap(inner)).initialize(DATA[:8])


def batch():
    return DATA[numpy.random.permutation(len(DATA))[:8]]


def check_resumes(make, step, file, before=3, after=4):
    """`make(seed)` gives a Checkpoint, and `step(checkpoint)` trains it and returns its loss."""
    run = make(0)
    for _ in range(before):
        step(run)
    run.save(file)
    expected = [step(run) for _ in range(after)]
    assert numpy.isfinite(expected).all() and len(set(expected)) == after
    fresh = make(1)
    fresh.restore(file)
    fresh.save(again := file.with_name("again.h5"))  # It has taken no step yet.
    assert [step(fresh) for _ in range(after)] == expected
    run.restore(again)  # This one goes back.
    assert [step(run) for _ in range(after)] == expected


def check_refused(saved, other, message, file):
    saved.save(file)
    other.save(before := file.with_name("before.h5"))
    with pytest.raises(ts.LoadError, match=f"{message}.*Nothing was changed"):
        other.restore(file)
    other.save(after := file.with_name("after.h5"))
    assert before.read_bytes() == after.read_bytes()
