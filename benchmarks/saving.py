"""A shim's `to_bytes` and `from_bytes` on 256 MB of weights, beside Thinc's torch shim."""

import functools

import thinc.api
import torch

import thinc_shims

from .timing import extra_memory, interleaved, milliseconds, ratio

PAYLOAD = 16 * 2000 * 2000 * 4


def module() -> torch.nn.Module:
    return torch.nn.Sequential(*[torch.nn.Linear(2000, 2000, bias=False) for _ in range(16)])


def main() -> None:
    kinds = {"ours": thinc_shims.PyTorchShim, "Thinc": thinc.api.PyTorchShim}
    saving = {name: kind(module()).to_bytes for name, kind in kinds.items()}
    loading = {
        name: functools.partial(kind(module()).from_bytes, saving[name]())
        for name, kind in kinds.items()
    }
    for title, contenders in {"to_bytes": saving, "from_bytes": loading}.items():
        memory = {name: extra_memory(run) / PAYLOAD for name, run in contenders.items()}
        times = interleaved(contenders, rounds=7, calls=1)
        print(f"{title}: Thinc's over ours: {ratio(times, 'Thinc', 'ours')}")
        for name in contenders:
            print(f"  {name}: {milliseconds(times, name)}, {memory[name]:.2f} payloads extra")


if __name__ == "__main__":
    main()
