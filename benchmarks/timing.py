"""Timing contenders against each other on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping

Times = dict[str, list[float]]


def interleaved(contenders: Mapping[str, Callable[[], object]], rounds: int, calls: int) -> Times:
    """Seconds for a call of each contender, one median for each round."""
    times: Times = {name: [] for name in contenders}
    for number in range(-1, rounds):  # The first round warms up.
        for name, run in contenders.items():
            run()  # Lets the threads of the last contender fall asleep.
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


def ratio(times: Times, above: str, below: str) -> str:
    """The ratio of the medians, and the quartiles of the ratios within rounds."""
    within = [a / b for a, b in zip(times[above], times[below], strict=True)]
    low, _, high = statistics.quantiles(within)
    middle = statistics.median(times[above]) / statistics.median(times[below])
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"
