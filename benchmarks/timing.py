"""Timing contenders against each other on a machine whose speed drifts."""

import gc
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

Times = dict[str, list[float]]


def interleaved(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    calls: int,
    settle: bool = True,
    warm_up: bool = True,
) -> Times:
    """Seconds for a call of each contender, one median for each round.

    With `settle`, an untimed call first lets the threads of the last contender fall asleep.
    """
    times: Times = {name: [] for name in contenders}
    for number in range(-warm_up, rounds):
        for name, run in contenders.items():
            if settle:
                run()
            taken = []
            for _ in range(calls):
                start = time.perf_counter()
                run()
                taken.append(time.perf_counter() - start)
            if number >= 0:
                times[name].append(statistics.median(taken))
    return times


def milliseconds(times: Times, name: str) -> str:
    return f"{1000 * statistics.median(times[name]):.2f} ms"


def spread(times: Times, above: str, below: str) -> tuple[float, float, float]:
    """The ratio of the medians, between the quartiles of the ratios within rounds."""
    within = [a / b for a, b in zip(times[above], times[below], strict=True)]
    low, _, high = statistics.quantiles(within)
    return low, statistics.median(times[above]) / statistics.median(times[below]), high


def ratio(times: Times, above: str, below: str) -> str:
    low, middle, high = spread(times, above, below)
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def extra_memory(run: Callable[[], object]) -> int:
    """The rise in peak resident memory, in bytes, as Linux counts it."""

    def peak() -> int:
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = peak()
    run()
    return peak() - before
