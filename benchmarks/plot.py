"""Draw the ratios that `benchmarks.training --json` wrote, with their targets."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

NAMES = {"torch": "torch", "keras": "Keras", "xla": "Keras, XLA", "jax": "JAX", "paddle": "Paddle"}
TARGETS = {
    "small": (0.85, 1.3, 1.4, 1.5, 1.0),
    "wide": (0.9, 1.0, 1.25, 1.1, 0.9),
    "encoder": (1.02, 1.0, 1.25, 1.15, 1.0),
    "lstm": (1.02, 1.3, None, 1.15, 1.05),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    panels = figure.subplots(1, len(TARGETS), sharex=True, sharey=True)
    for axes, (workload, targets) in zip(panels, TARGETS.items(), strict=True):
        for row, (framework, target) in enumerate(zip(NAMES, targets, strict=True)):
            if found := results.get(framework, {}).get(workload):
                low, middle, high = found
                axes.barh(row, middle, color="#4c78a8" if middle <= target else "#e45756")
                axes.plot([low, high], [row, row], color="black", linewidth=1)
                axes.plot(target, row, "k|", markersize=16)
        axes.axvline(1, color="grey", linestyle=":")
        axes.set(title=workload, yticks=range(len(NAMES)), yticklabels=NAMES.values())
    panels[0].invert_yaxis()
    figure.supxlabel("Our step over the native step. Ticks are targets; red misses one.", size=10)
    figure.savefig(args.picture, dpi=100)


if __name__ == "__main__":
    main()
