"""A training step of a BERT-base-sized encoder on a GPU, beside torch's own and Thinc's wrapper.

The weights are random, so it needs no network.
"""

import argparse
import contextlib
from typing import Any

import numpy
import thinc.api
import torch
from torch import nn

import thinc_shims

from .timing import interleaved, milliseconds, ratio
from .workloads import Step, thinc_step
from .workloads.torch import native_step

VOCABULARY, POSITIONS, WIDTH, HEADS, DEPTH = 30_522, 512, 768, 12, 12


class Encoder(nn.Module):
    """BERT's sizes. It autocasts itself, so that every contender runs the very same passes."""

    def __init__(self, dtype: torch.dtype, depth: int) -> None:
        super().__init__()
        self.dtype = dtype
        self.words, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        sizes = (WIDTH, HEADS, 4 * WIDTH, 0.1, "gelu")
        layers = [nn.TransformerEncoderLayer(*sizes, batch_first=True) for _ in range(depth)]
        self.layers = nn.Sequential(nn.LayerNorm(WIDTH), *layers)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        with contextlib.ExitStack() as stack:
            if self.dtype is not torch.float32:
                stack.enter_context(torch.autocast(ids.device.type, self.dtype))
            positions = self.positions.weight[: ids.shape[1]]
            return self.layers(self.words(ids) + positions).float()


def convert_ids(_model: Any, ids: Any, _is_train: bool) -> tuple[Any, Any]:
    """Stand in for Thinc's default converter, which asks for a gradient of integers, and fails."""
    return thinc.api.ArgsKwargs((thinc.api.xp2torch(ids),), {}), lambda _: None


def contenders(dtype: torch.dtype, depth: int, shape: tuple[int, int]) -> dict[str, Step]:
    ops = thinc.api.get_current_ops()
    ids = ops.asarray(numpy.random.randint(VOCABULARY, size=shape))
    steps = {
        "ours": thinc_step(thinc_shims.wrap(Encoder(dtype, depth)), ids),
        "torch": native_step(Encoder(dtype, depth), ids),
        "Thinc": thinc_step(thinc.api.PyTorchWrapper(Encoder(dtype, depth), convert_ids), ids),
    }
    wait = ops.xp.cuda.Device().synchronize if ops.name == "cupy" else lambda: None
    return {name: lambda step=step: (step(), wait()) for name, step in steps.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="gpu")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--depth", type=int, default=DEPTH)
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    if args.device == "gpu":
        thinc.api.require_gpu()
        print(torch.cuda.get_device_name())
    thinc_shims.fix_random_seed(0)
    for dtype in (torch.float32, torch.bfloat16):
        steps = contenders(dtype, args.depth, (args.batch, args.length))
        times = interleaved(steps, args.rounds, 5 if args.device == "gpu" else 1)
        print(f"{dtype}: our step takes {milliseconds(times, 'ours')}")
        print(f"  over torch's with fused AdamW (at most 1.0): {ratio(times, 'ours', 'torch')}")
        print(f"  Thinc's wrapper over ours (at least 1.3): {ratio(times, 'Thinc', 'ours')}")


if __name__ == "__main__":
    main()
