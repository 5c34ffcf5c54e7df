"""Handing the mask of a padded batch to a torch module in the form that it expects."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.utils import rnn

from thinc_shims.backend.masks import call_masked, cannot_pass_mask

from ._compat import uncompiled

_ATTENDING = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


def call(module: nn.Module, padded: torch.Tensor, mask: torch.Tensor) -> Any:
    """Call a module on a padded batch, whose mask is True for the real steps."""
    if isinstance(module, torch.jit.ScriptModule):
        return module(padded, mask) if len(module.forward.schema.arguments) > 2 else module(padded)
    plain = uncompiled(module)
    if isinstance(plain, nn.RNNBase):
        lengths = mask.sum(1).cpu()
        packed = rnn.pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)
        steps = padded.shape[1]
        return rnn.pad_packed_sequence(module(packed)[0], batch_first=True, total_length=steps)[0]
    if isinstance(plain, _ATTENDING):
        return _attend(module, padded, mask)
    if type(plain) is nn.Sequential:
        for layer in plain.modules():
            if isinstance(layer, (nn.RNNBase, *_ATTENDING)):
                raise cannot_pass_mask(plain, layer)
    parameters = inspect.signature(plain.forward).parameters
    # Hugging Face's models have these two.
    if "attention_mask" in parameters and "inputs_embeds" in parameters:
        if padded.is_floating_point():
            return module(inputs_embeds=padded, attention_mask=mask.long())
        return module(padded.reshape(mask.shape), attention_mask=mask.long())
    for name in ("src_key_padding_mask", "key_padding_mask"):
        if name in parameters:
            return module(padded, **{name: ~mask})
    return call_masked(module, plain.forward, padded, mask)


def _attend(module: Any, padded: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    attention = next(each for each in module.modules() if isinstance(each, nn.MultiheadAttention))
    X = padded if attention.batch_first else padded.transpose(0, 1)
    if uncompiled(module) is attention:
        Y, _ = module(X, X, X, key_padding_mask=~mask, need_weights=False)
    else:
        Y = module(X, src_key_padding_mask=~mask)
    return Y if attention.batch_first else Y.transpose(0, 1)
