"""Draw the ratios that `benchmarks.training --json` wrote."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from .workloads import WORKLOADS

NAMES = {"torch": "torch", "keras": "Keras", "xla": "Keras, XLA", "jax": "JAX", "paddle": "Paddle"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    panels = figure.subplots(1, len(WORKLOADS), sharex=True, sharey=True)
    for axes, workload in zip(panels, WORKLOADS, strict=True):
        for row, framework in enumerate(NAMES):
            if found := results.get(framework, {}).get(workload):
                low, middle, high = found
                axes.barh(row, middle, color="#4c78a8" if middle <= 1 else "#e45756")
                axes.plot([low, high], [row, row], color="black", linewidth=1)
        axes.axvline(1, color="grey", linestyle=":")
        axes.set(title=workload, yticks=range(len(NAMES)), yticklabels=NAMES.values())
    panels[0].invert_yaxis()
    figure.supxlabel("The time of our step over the framework's own. Red is slower.", size=10)
    figure.savefig(args.picture, dpi=100)


if __name__ == "__main__":
    main()
