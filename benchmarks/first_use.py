"""A whole process that imports, wraps a small torch model and takes one step."""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile

from .timing import interleaved, ratio

PROGRAM = """
import numpy, torch, thinc.api
from {} as wrap

model = wrap(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64)))
Y, backprop = model.begin_update(numpy.ones((32, 64), "float32"))
backprop(Y - 1)
model.finish_update(thinc.api.Adam())
"""


def run(wrapper: str, has_cache: bool = True) -> None:
    with tempfile.TemporaryDirectory() as empty:
        environment = {**os.environ, **({} if has_cache else {"NUMBA_CACHE_DIR": empty})}
        subprocess.run([sys.executable, "-c", PROGRAM.format(wrapper)], env=environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    ours = functools.partial(run, "thinc_shims import wrap")
    contenders = {
        "Thinc's wrapper": functools.partial(run, "thinc.api import PyTorchWrapper"),
        "with the kernel cached": ours,
        "with an empty cache": functools.partial(ours, has_cache=False),
    }
    times = interleaved(contenders, parser.parse_args().rounds, 1, settle=False)
    for name, taken in times.items():
        print(f"{name}: {statistics.median(taken):.1f} s, {ratio(times, name, next(iter(times)))}")


if __name__ == "__main__":
    main()
