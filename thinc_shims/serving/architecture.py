"""The encoder of spacy-transformers or spacy-curated-transformers, as an export runs it."""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy
from thinc.model import Model

from thinc_shims.arrays import Array
from thinc_shims.errors import ShimError, check_version
from thinc_shims.layers.padding import split_rows
from thinc_shims.layers.sequences import wrap_sequences
from thinc_shims.spacy.pooling import Pooling

from .reading import Reader
from .span_reader import SpanReader
from .strided_reader import StridedReader

VERSION = 1

_READERS: dict[str, Any] = {"spans": SpanReader, "strided": StridedReader}


def OnnxTransformer(width: int) -> Model:
    """Make a model from documents to token vectors, which `thinc-shims export` fills.

    Its saved bytes hold the graph, the tokenizer, and how documents are cut and pieces pooled.
    """
    encoder = wrap_sequences(None, nO=width, group_by_length=True)
    encoder.name = "encoder"
    attrs = {"settings": "", "tokenizer": b""}
    return Model("onnx_transformer", forward, layers=[encoder], dims={"nO": width}, attrs=attrs)


def configure(model: Model, settings: dict[str, Any], tokenizer: bytes) -> None:
    model.attrs.update(settings=json.dumps({"version": VERSION, **settings}), tokenizer=tokenizer)


@functools.lru_cache(maxsize=4)
def _reader(text: str, tokenizer: bytes) -> tuple[Reader, str]:
    """Return the reader, and the name of the pooling."""
    if not text:
        raise ShimError(
            "OnnxTransformer holds no model. Source it from what thinc-shims export wrote."
        )
    settings = json.loads(text)
    check_version("The exported encoder", settings["version"], VERSION)
    return _READERS[settings["reader"]](settings, tokenizer), settings["pooling"]


def forward(model: Model, docs: Any, is_train: bool) -> tuple[list[Array], Callable]:
    read, how = _reader(model.attrs["settings"], model.attrs["tokenizer"])
    ops, sizes = model.ops, [len(doc) for doc in docs]
    shape = sum(sizes), model.get_dim("nO")
    if not any(sizes):
        return split_rows(ops.alloc2f(*shape), sizes), lambda _dYs: []
    reading = read(docs)
    outputs = model.layers[0].predict([ops.xp.asarray(ids) for ids in reading.windows])
    pooling = Pooling(ops, how, reading.tokens, shape)
    pooling.add(numpy.arange(len(reading.tokens)), reading.rows(outputs))
    return split_rows(pooling.vectors, sizes), lambda _dYs: []
