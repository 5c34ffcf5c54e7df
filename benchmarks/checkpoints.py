"""Saving and restoring 1 GB of weights and Adam state, beside `torch.save` and a plain write."""

import argparse
import functools
import gc
import os
import tempfile
import time
from pathlib import Path

import numpy
import thinc.api
import torch

import thinc_shims

from . import saving
from .timing import Times, extra_memory, milliseconds

# The weights, two moments and the averages.
PAYLOAD = 4 * saving.PAYLOAD


def main(rounds: int) -> None:
    module, optimizer = saving.module(), thinc.api.Adam(1e-4)
    model = thinc_shims.wrap(module)
    Y, backprop = model.begin_update(numpy.ones((2, 2000), "float32"))
    backprop(Y - 1)
    model.finish_update(optimizer)
    tables = (optimizer.mom1, optimizer.mom2, optimizer.averages)
    tensors = [
        *module.state_dict().values(),
        *(torch.from_numpy(x) for t in tables for x in t.values()),
    ]
    assert sum(tensor.nbytes for tensor in tensors) == PAYLOAD
    gc.freeze()  # Or the collection before each measurement would take longer than it.

    with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be memory.
        checkpoint = thinc_shims.Checkpoint(model=model, optimizer=optimizer)
        manager = thinc_shims.CheckpointManager(checkpoint, folder, keep=1, background=True)
        ours, other = Path(folder, "ours"), Path(folder, "other")

        def synced(write) -> None:
            with other.open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())

        def in_background() -> None:
            start = time.perf_counter()
            manager.save()
            pauses.append(time.perf_counter() - start)
            manager.wait()

        pauses: list[float] = []
        contenders = {
            "plain write": lambda: synced(lambda file: file.writelines(x.numpy() for x in tensors)),
            "torch.save": lambda: synced(lambda file: torch.save(tensors, file)),
            "save": lambda: checkpoint.save(ours),
            "save in the background": in_background,
            "restore": lambda: checkpoint.restore(ours),
        }
        times: Times = {name: [] for name in contenders}
        memory = dict.fromkeys(contenders, 0.0)

        def timed(name: str) -> None:
            start = time.perf_counter()
            contenders[name]()
            times[name].append(time.perf_counter() - start)

        for name in [*contenders] * rounds:
            extra = extra_memory(functools.partial(timed, name)) / PAYLOAD
            memory[name] = max(memory[name], extra)
    print(f"Payload: {PAYLOAD / 1e9:.2f} GB")
    for name in contenders:
        print(f"{name}: {milliseconds(times, name)}, {memory[name]:.3f} payloads extra")
    print(f"A save in the background pauses training for {1000 * numpy.median(pauses):.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    main(parser.parse_args().rounds)
