"""Small ONNX models, written without any exporter."""

import onnx
from onnx import numpy_helper

from tests.reference import random


def parsed(text, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def dense(seed=0):
    text = "dense (float[N, 4] X) => (float[N, 300] Y) { Y = MatMul(X, W) }"
    return parsed(text, W=random(4, 300, seed=seed))


def encoder():
    """The inputs of a Hugging Face export, and two outputs."""
    text = """
        encoder (int64[N, T] input_ids, int64[N, T] attention_mask, int64[N, T] token_type_ids)
        => (float[N, T, 3] hidden, int64[N, T] seen) {
            seen = Add(input_ids, token_type_ids)
            kept = Mul(seen, attention_mask)
            hidden = Gather(E, kept)
        }
    """
    return parsed(text, E=random(9, 3))


def saved(model, path, **options):
    onnx.save(model, path, **options)
    return path
