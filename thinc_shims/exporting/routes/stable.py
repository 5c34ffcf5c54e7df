"""Translations for operators that `torch.onnx` writes in a form which overflows."""

from typing import Any

import torch
from onnxscript import opset20 as op


def _log_sigmoid(x: Any) -> Any:
    return op.Neg(op.Softplus(op.Neg(x)))


def _log_add_exp(a: Any, b: Any) -> Any:
    larger = op.Max(a, b)
    total = op.Add(larger, op.Softplus(op.Neg(op.Abs(op.Sub(a, b)))))
    return op.Where(op.IsInf(larger), larger, total)


TRANSLATIONS = {
    torch.ops.aten.log_sigmoid.default: _log_sigmoid,
    torch.ops.aten.logaddexp.default: _log_add_exp,
}
