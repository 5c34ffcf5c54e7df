"""Two ranks with one thread each against one, on a Transformer encoder."""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import numpy
import thinc.api
import torch
import torch.distributed as dist

import thinc_shims

from .timing import interleaved, milliseconds
from .workloads import WORKLOADS, Step, thinc_step
from .workloads import torch as torch_workloads

ENCODER = WORKLOADS["encoder"]
RANKS = 2


def encoder() -> thinc.api.Model:
    return thinc_shims.wrap(torch_workloads.model(ENCODER))


def stepper(model: thinc.api.Model) -> Step:
    X = numpy.random.default_rng(dist.get_rank()).normal(size=ENCODER.shape)
    return thinc_step(model, X.astype("float32"))


def measure(rank: int, store: str, rounds: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    model = encoder()
    step = stepper(model)
    contenders = {
        # The other rank sleeps in the barrier.
        "one rank": lambda: (rank == 0 and step(), dist.barrier()),
        "two that exchange nothing": lambda: (step(), dist.barrier()),
        "two ranks": stepper(thinc_shims.DataParallel(encoder())),
    }
    times = interleaved(contenders, rounds, calls=5)
    if rank == 0:
        size = sum(array.nbytes for array in thinc_shims.parameters(model).values())
        print(f"{size / 1e6:.1f} MB of gradients, a batch of {ENCODER.shape} on each rank")
        print(f"one rank: {milliseconds(times, 'one rank')} a step")
        for name in list(contenders)[1:]:
            gains = [RANKS * a / b for a, b in zip(times["one rank"], times[name], strict=True)]
            low, _, high = statistics.quantiles(gains)
            gain = RANKS * statistics.median(times["one rank"]) / statistics.median(times[name])
            print(
                f"{name}: {milliseconds(times, name)} a step, {gain:.2f} times the throughput "
                f"({low:.2f} to {high:.2f})"
            )
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    rounds = parser.parse_args().rounds
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (Path(folder, "store").as_uri(), rounds), RANKS)


if __name__ == "__main__":
    main()
