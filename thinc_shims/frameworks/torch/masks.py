"""Handing the mask of a padded batch to a torch module in the form that it expects."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from thinc.types import ArgsKwargs
from torch import nn
from torch.nn.utils import rnn

from thinc_shims.backend.masks import (
    DeclaredInput,
    cannot_pass_mask,
    fitted_rank,
    mask_position,
    masked_inputs,
)
from thinc_shims.errors import ShimError

from . import _compat

_ATTENDING = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_MIXING = (nn.RNNBase, *_ATTENDING)
# TorchScript keeps only the name of a module's class.
_SCRIPTED_RNNS = ("RNN", "LSTM", "GRU")
_SCRIPTED_ATTENDING = tuple(each.__name__ for each in _ATTENDING)

# These are True at the padding.
_INVERTED = ("src_key_padding_mask", "key_padding_mask")


def call(module: nn.Module, padded: torch.Tensor, mask: torch.Tensor) -> Any:
    """Call a module on a padded batch, whose mask is True for the real steps."""
    if isinstance(module, torch.jit.ScriptModule):
        return _call_script(module, padded, mask)
    plain = _compat.uncompiled(module)
    if isinstance(plain, _MIXING) and not _takes_own_mask(plain):
        if not isinstance(plain, nn.RNNBase):
            attention = next(x for x in plain.modules() if isinstance(x, nn.MultiheadAttention))
            return _attend(module, attention, plain is attention, padded, mask)
        lengths = mask.sum(1).cpu()
        packed = rnn.pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)
        steps = padded.shape[1]
        return rnn.pad_packed_sequence(module(packed)[0], batch_first=True, total_length=steps)[0]
    if type(plain).forward is nn.Sequential.forward:
        for layer in plain.modules():
            if isinstance(layer, _MIXING):
                raise cannot_pass_mask(plain, layer)
    return _call_own(module, inspect.signature(plain.forward).parameters, padded, mask)


def _takes_own_mask(layer: nn.Module) -> bool:
    """Tell whether a subclass of a stock layer has a `forward` that asks for our mask."""
    if type(layer).forward.__module__.startswith("torch."):
        return False
    names = inspect.signature(layer.forward).parameters
    return "mask" in names and not any(name in names for name in _INVERTED)


def _call_own(
    module: Any, parameters: Mapping[str, Any], padded: torch.Tensor, mask: torch.Tensor
) -> Any:
    # Hugging Face's models have these two.
    if "attention_mask" in parameters and "inputs_embeds" in parameters:
        if padded.is_floating_point():
            return module(inputs_embeds=padded, attention_mask=mask.long())
        return module(padded.reshape(mask.shape), attention_mask=mask.long())
    for name in _INVERTED:
        if name in parameters:
            return module(padded, **{name: ~mask})
    inputs = masked_inputs(parameters.values(), padded, mask)
    return module(*inputs.args, **inputs.kwargs)


def _call_script(module: Any, padded: torch.Tensor, mask: torch.Tensor) -> Any:
    name = module.original_name
    if name in _SCRIPTED_RNNS:
        raise ShimError(
            f"A scripted {name} can't be given a packed sequence. Wrap the module itself, or "
            "script a model that takes (padded, mask)."
        )
    if name in _SCRIPTED_ATTENDING and not isinstance(module, torch.jit.TopLevelTracedModule):
        inner = (x for x in module.modules() if x.original_name == "MultiheadAttention")
        if hasattr(attention := next(inner, None), "batch_first"):
            return _attend(module, attention, module is attention, padded, mask)
    if name == "Sequential":
        for layer in module.modules():
            if layer.original_name in (*_SCRIPTED_RNNS, *_SCRIPTED_ATTENDING):
                raise cannot_pass_mask(name, layer.original_name)
    parameters = {
        each.name: inspect.Parameter(
            each.name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=each.default_value if each.has_default_value() else inspect.Parameter.empty,
        )
        for each in module.forward.schema.arguments[1:]
        if each.name.isidentifier()
    }
    if len(parameters) < len(module.forward.schema.arguments) - 1:  # A trace has numbered them.
        return module(padded, mask) if len(module.forward.schema.arguments) > 2 else module(padded)
    return _call_own(module, parameters, padded, mask)


def _attend(
    module: Any, attention: Any, is_bare: bool, padded: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    X = padded if attention.batch_first else padded.transpose(0, 1)
    if is_bare:
        Y, _ = module(X, X, X, key_padding_mask=~mask, need_weights=False)
    else:
        Y = module(X, src_key_padding_mask=~mask)
    return Y if attention.batch_first else Y.transpose(0, 1)


def for_program(module: Any, declared: Sequence[DeclaredInput], inputs: ArgsKwargs) -> ArgsKwargs:
    """Arrange `(padded, mask)` as the module of a `torch.export` program was exported for."""
    padded, mask = inputs.args
    if len(declared) > 2:
        return inputs  # The check of the inputs names what it takes.
    given = [padded]
    if len(declared) == 2:
        slot = declared[position := mask_position(declared)]
        dtype = slot.dtype or mask.dtype
        if slot.name not in _INVERTED:
            mask = mask.to(dtype)
        elif dtype.is_floating_point:  # torch adds such a mask to the scores.
            mask = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -torch.inf)
        else:
            mask = (~mask).to(dtype)
        given.insert(position, fitted_rank(mask, slot))
    return ArgsKwargs(*_compat.program_arguments(module, given))
