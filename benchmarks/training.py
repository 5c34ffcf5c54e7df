"""A training step and a prediction beside the framework's own, and beside Thinc's torch wrapper."""

import argparse
import functools
import gc
import importlib
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

import numpy
import psutil
import thinc.api

import thinc_shims

from . import floors
from .timing import interleaved, milliseconds, ratio, spread
from .workloads import WORKLOADS, Step, thinc_step

# With the package that each needs. Paddle is last, because its import sets OMP_NUM_THREADS=1.
FRAMEWORKS = {
    "torch": "torch",
    "keras": "tensorflow",
    "xla": "tensorflow",
    "jax": "flax",
    "paddle": "paddle",
}


def contenders(framework: str, name: str, ops: thinc.api.Ops) -> dict[str, Step]:
    kit, workload = importlib.import_module(f".workloads.{framework}", __package__), WORKLOADS[name]
    X = ops.asarray(numpy.random.normal(size=workload.shape).astype("float32"))
    steps = {
        "step": thinc_step(kit.wrapped(kit.model(workload)), X),
        "native step": kit.native_step(kit.model(workload), X),
    }
    if framework == "torch":
        steps["Thinc's step"] = thinc_step(thinc.api.PyTorchWrapper(kit.model(workload)), X)
    if name == "small" and ops.name != "cupy":
        steps["floor"] = getattr(floors, framework)(kit.model(workload), X)
    if name != "lstm":
        X = X[:1] if name == "small" else X
        steps["predict"] = functools.partial(kit.wrapped(kit.model(workload)).predict, X)
        steps["native predict"] = kit.native_predict(kit.model(workload), X)
    if ops.name != "cupy":
        return steps
    wait = ops.xp.cuda.Device().synchronize
    return {key: lambda run=run: (run(), wait()) for key, run in steps.items()}


def count_calls(step: Step) -> int:
    """Count the calls of the package's own Python functions, comprehensions included."""
    home, calls = str(Path(thinc_shims.__file__).parent), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        step()
    finally:
        sys.setprofile(None)
    return sum(code.co_filename.startswith(home) for code in calls)


def memory_growth(step: Step, steps: int = 2000) -> float:
    """Megabytes by which the process grows over `steps`, after a warm-up."""
    sizes = []
    for count in (100, steps):
        for _ in range(count):
            step()
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    return (sizes[1] - sizes[0]) / 1e6


def main() -> None:
    installed = [name for name, needs in FRAMEWORKS.items() if importlib.util.find_spec(needs)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=installed)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--memory", choices=WORKLOADS, help="also run 2,000 steps of this one")
    parser.add_argument("--json", type=Path, help="write the steps' ratios here, for the plot")
    args = parser.parse_args()
    if args.device == "gpu":
        thinc.api.require_gpu()
    thinc_shims.fix_random_seed(0)
    results: dict[str, Any] = {}
    for framework in sorted(args.frameworks, key=list(FRAMEWORKS).index):
        for name in args.workloads:
            if (framework, name) == ("xla", "lstm"):
                continue
            steps = contenders(framework, name, thinc.api.get_current_ops())
            calls = WORKLOADS[name].calls if args.device == "cpu" else 30
            times = interleaved(steps, args.rounds, calls)
            results.setdefault(framework, {})[name] = spread(times, "step", "native step")
            pairs = [
                ("step", "native step"),
                ("floor", "native step"),
                ("predict", "native predict"),
                ("Thinc's step", "step"),
            ]
            for above, below in (pair for pair in pairs if pair[0] in times):
                taken = f"{milliseconds(times, above)} / {milliseconds(times, below)}"
                title = f"{framework} {name}: {above} over {below}"
                print(f"{title}: {ratio(times, above, below)}, {taken}")
            if name == "small":
                counts = [count_calls(steps[each]) for each in ("step", "predict")]
                print(f"{framework} {name}: our calls in a step and in predict: {counts}")
            if name == args.memory:
                print(f"{framework} {name}: 2,000 steps add {memory_growth(steps['step']):+.1f} MB")
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
