"""Each way in which saved state gets from one wrapped model into another."""

import tempfile
from pathlib import Path

import pytest

import thinc_shims as ts
from thinc_shims.shims import loading
from thinc_shims.storage import container


def through_bytes(source, target):
    return target.from_bytes(source.to_bytes())


def through_dict(source, target):
    return target.from_dict(source.to_dict())


def through_file(source, target):
    with tempfile.TemporaryDirectory() as folder:
        source.shims[0].to_disk(Path(folder, "shim"))
        target.shims[0].from_disk(Path(folder, "shim"))
    return target


def through_checkpoint(source, target):
    restore({"model": source}, {"model": target})
    return target


def restore(saved, restored, **options):
    with tempfile.TemporaryDirectory() as folder:
        ts.Checkpoint(**saved).save(Path(folder, "checkpoint"))
        return ts.Checkpoint(**restored).restore(Path(folder, "checkpoint"), **options)


def load_arrays(model, arrays, strict=True):
    """Load plain arrays into a wrapped model, and return the paths that were skipped."""
    return loading.load_arrays(arrays, model.shims[0].weights, strict).skipped


def without_record(model, **changes):
    """Return a shim's bytes as they were before they held what the model's own code saves."""
    opened = container.loads(model.shims[0].to_bytes(), "shim")
    meta = {key: item for key, item in opened.meta.items() if key != "hooks"} | changes
    tensors = {name: opened.read(name) for name in opened.tensors}
    return container.dumps("shim", meta, tensors, dict(opened.aliases))


every_route = pytest.mark.parametrize(
    "route", [through_bytes, through_dict, through_file, through_checkpoint]
)
both_routes = pytest.mark.parametrize("route", [through_bytes, through_checkpoint])
