"""A shim's `to_bytes` and `from_bytes` on 256 MB of weights, beside Thinc's torch shim."""

import functools
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import thinc.api
import torch

import thinc_shims

from .timing import interleaved, milliseconds, ratio

PAYLOAD = 16 * 2000 * 2000 * 4


def module() -> torch.nn.Module:
    return torch.nn.Sequential(*[torch.nn.Linear(2000, 2000, bias=False) for _ in range(16)])


def extra_memory(run: Callable[[], Any]) -> float:
    """The rise in peak resident memory, in payloads, as Linux counts it."""

    def peak() -> int:
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = peak()
    run()
    return (peak() - before) / PAYLOAD


def main() -> None:
    kinds = {"ours": thinc_shims.PyTorchShim, "Thinc": thinc.api.PyTorchShim}
    saving = {name: kind(module()).to_bytes for name, kind in kinds.items()}
    loading = {
        name: functools.partial(kind(module()).from_bytes, saving[name]())
        for name, kind in kinds.items()
    }
    for title, contenders in {"to_bytes": saving, "from_bytes": loading}.items():
        memory = {name: extra_memory(run) for name, run in contenders.items()}
        times = interleaved(contenders, rounds=7, calls=1)
        print(f"{title}: Thinc's over ours: {ratio(times, 'Thinc', 'ours')}")
        for name in contenders:
            print(f"  {name}: {milliseconds(times, name)}, {memory[name]:.2f} payloads extra")


if __name__ == "__main__":
    main()
