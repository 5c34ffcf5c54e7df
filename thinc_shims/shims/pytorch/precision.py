"""Mixed precision: the passes run in 16 bits, and the weights stay in 32."""

import torch

from .autograd import OnTorch


class Autocasting(OnTorch):
    mixed_precision: bool | str = False

    def _autocast_dtype(self) -> torch.dtype | None:
        if isinstance(self.mixed_precision, str):
            return getattr(torch, self.mixed_precision)
        if not self.mixed_precision:
            return None
        # Thinc's choice on a GPU, which older cards need. Few CPUs are quick in float16.
        return torch.float16 if self.device.type == "cuda" else torch.bfloat16

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self._autocast_dtype(), bool(self.mixed_precision))

    def _scales_loss(self) -> bool:
        return self._autocast_dtype() is not torch.bfloat16
