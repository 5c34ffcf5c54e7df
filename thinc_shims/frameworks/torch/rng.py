"""PyTorch's global random state, as plain data."""

from typing import Any

import numpy
import torch

from thinc_shims.backend.runtime import GlobalRng


class GeneratorSaver:
    """The way to put a `torch.Generator` in a checkpoint."""

    @staticmethod
    def accepts(obj: Any) -> bool:
        return isinstance(obj, torch.Generator)

    @staticmethod
    def get_state(obj: torch.Generator) -> bytes:
        return _bytes(obj.get_state())

    @staticmethod
    def set_state(obj: torch.Generator, state: bytes) -> None:
        obj.set_state(_tensor(state))


def _bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


class TorchRng(GlobalRng):
    """torch's global RNGs. There is no `seed` here, because Thinc seeds torch."""

    saver = GeneratorSaver

    def get_state(self) -> dict[str, Any]:
        # Asking for the GPUs' states would start CUDA in a process that has done without it.
        gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return {"cpu": _bytes(torch.get_rng_state()), "gpus": [_bytes(state) for state in gpus]}

    def set_state(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(_tensor(state["cpu"]))
        for device, each in enumerate(state["gpus"][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(_tensor(each), device)

    def arrays(self) -> dict[str, numpy.ndarray]:
        state = self.get_state()
        found = {"torch": state["cpu"]} | {
            f"torch.cuda.{i}": x for i, x in enumerate(state["gpus"])
        }
        return {name: numpy.frombuffer(data, "uint8") for name, data in found.items()}


RNG = TorchRng()
