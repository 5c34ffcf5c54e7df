"""Finding the encoders of spacy-transformers and spacy-curated-transformers in a live pipeline.

Neither package is imported. Their layers are known by the functions that they run.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import srsly
from thinc.model import Model

from thinc_shims import _thinc
from thinc_shims.errors import ShimError
from thinc_shims.framework import get_framework

HUGGING_FACE, CURATED = "spacy_transformers", "spacy_curated_transformers"

_POOLINGS = {f"thinc.layers.reduce_{x}.forward": x for x in ("mean", "max", "sum", "first", "last")}

# fairseq numbers the pieces of these models otherwise: the first ids, and the shift of the rest.
_FAIRSEQ = {"xlmr_adapter": ([3, 0, 2], 1), "camembert_adapter": ([3], 4)}


class View(NamedTuple):
    """The token vectors that a component takes of an encoder."""

    pooling: str = "mean"
    mix: tuple[float, ...] | None = None
    """The weight of the embeddings and of each layer, where not only the last one counts."""


class Use(NamedTuple):
    """A layer that gives token vectors from an encoder, which is its own or another component's."""

    node: Model
    view: View
    encoder: Model | None
    upstream: str = ""


class Encoder(NamedTuple):
    module: Any
    """A torch module from `(ids, mask)` to a vector for each piece."""

    width: int
    settings: dict[str, Any]
    tokenizer: bytes
    package: str | None
    """The tokenizer's package."""


def _function(node: Model) -> str:
    forward = _thinc.forward_of(node)
    return f"{getattr(forward, '__module__', '')}.{getattr(forward, '__name__', '')}"


def is_encoder(node: Any) -> bool:
    return isinstance(node, Model) and _function(node) in (
        f"{HUGGING_FACE}.layers.transformer_model.forward",
        f"{CURATED}.models.architectures.transformer_model_forward",
    )


def is_foreign(node: Model) -> bool:
    return _function(node).partition(".")[0] in (HUGGING_FACE, CURATED)


def uses_in(node: Model) -> Iterator[Use]:
    """Yield the listeners and the inline encoders of a component's model."""
    last = _function(node.layers[-1]) if node.layers else ""
    if last == f"{HUGGING_FACE}.layers.trfs2arrays.forward":
        encoder, view = next(filter(is_encoder, node.walk()), None), _view(node.layers[-1])
        yield Use(node, view, encoder)
    elif _function(node).endswith("wrapped_transformer_and_listener_forward"):
        yield Use(node, _curated_view(node.layers[1]), node.layers[0])
    elif _function(node).startswith(f"{CURATED}.models.listeners."):
        yield Use(node, _curated_view(node), None)
    else:
        for layer in node.layers:
            yield from uses_in(layer)


def _view(pooler: Model) -> View:
    if (pooling := _POOLINGS.get(_function(pooler.layers[0]))) is None:
        raise ShimError(
            f"it pools word pieces with {pooler.layers[0].name!r}. An export has reduce_mean, "
            "reduce_max, reduce_sum, reduce_first and reduce_last."
        )
    return View(pooling)


def _curated_view(listener: Model) -> View:
    view = _view(listener.layers[-1])
    if _function(listener).endswith("scalar_weighting_listener_forward"):
        weighting = _thinc.model_in(listener.layers[0].shims[0])
        weights = weighting.layer_weights.softmax(0) * weighting.scale
        return view._replace(mix=tuple(weights.tolist()))
    if not _function(listener).endswith("last_transformer_layer_listener_forward"):
        raise ShimError("it listens to all of the encoder's layers, and an export gives one.")
    return view


def describe(model: Model, view: View) -> Encoder:
    """Collect all that an export needs of an encoder."""
    adapters = get_framework("torch").module("foreign_encoders")
    if _function(model).startswith(CURATED):
        layer = model.get_ref("transformer")
        module = adapters.CuratedEncoder(
            _thinc.model_in(layer.shims[0]),
            layer.attrs["convert_inputs"].keywords["padding_idx"],
            view.mix,
        )
        settings, tokenizer = _curated_pieces(model.get_ref("piece_encoder"))
        spans = next(node.attrs for node in model.walk() if node.name == "with_strided_spans")
        settings |= {"reader": "strided", "window": spans["window"], "stride": spans["stride"]}
        package = None if settings["pieces"] == "characters" else "curated_tokenizers"
    else:
        live: Any = model
        module, package = adapters.HuggingFaceEncoder(live.transformer), "tokenizers"
        settings, tokenizer = _hugging_face_pieces(live.tokenizer)
        settings |= {"reader": "spans", **_spans(model.attrs["get_spans"])}
    settings["pooling"] = view.pooling
    return Encoder(module, model.get_dim("nO"), settings, tokenizer, package)


def _hugging_face_pieces(tokenizer: Any) -> tuple[dict[str, Any], bytes]:
    if not tokenizer.is_fast or tokenizer.padding_side != "right":
        raise ShimError("its tokenizer must be a fast one, which pads on the right.")
    settings = {
        "max_pieces": int(min(tokenizer.model_max_length, 2**31)),
        "split_special_tokens": tokenizer.split_special_tokens,
    }
    return settings, tokenizer.backend_tokenizer.to_str().encode()


def _spans(getter: Any) -> dict[str, Any]:
    function = getter.func if isinstance(getter, functools.partial) else getter
    is_stock = getattr(function, "__module__", "") == f"{HUGGING_FACE}.span_getters"
    if not is_stock:
        raise ShimError(
            "its get_spans is code of your own. An export has strided_spans, sent_spans and "
            "doc_spans."
        )
    spans = "sentences" if function.__name__ == "get_sent_spans" else "tokens"
    return {"spans": spans, **getattr(getter, "keywords", {})}


def _curated_pieces(layer: Model) -> tuple[dict[str, Any], bytes]:
    first, *others = layer.layers or [layer]
    attrs, kind = first.attrs, _function(first).removeprefix(f"{CURATED}.tokenization.")
    marks = [attrs.get(f"{name}_piece") for name in ("bos", "eos", "unk")]
    if kind.startswith("sentencepiece_encoder.") and all(x.name in _FAIRSEQ for x in others):
        processor = attrs["sentencepiece_processor"]
        special, offset = _FAIRSEQ[others[0].name] if others else ([], 0)
        ids = processor.bos_id(), processor.eos_id()
        ends = [special[x] if 0 <= x < len(special) else x + offset for x in ids]
        own = {"pieces": "sentencepiece", "ends": ends, "special_ids": special, "offset": offset}
        return own, processor.to_protobuf()
    if kind.startswith("bbpe_encoder.") and not others:
        processor = attrs["byte_bpe_processor"]
        own = {"pieces": "byte_bpe", "ends": list(map(processor.piece_id, marks[:2]))}
        return own, srsly.msgpack_dumps([processor.vocab, processor.merges])
    if kind.startswith("wordpiece_encoder.") and not others:
        processor = attrs["wordpiece_processor"]
        *ends, unknown = map(processor.get_initial, marks)
        own = {"pieces": "wordpiece", "ends": ends, "unknown": unknown}
        own |= {key: attrs[key] for key in ("lowercase", "strip_accents")}
        own["split_punctuation"] = len(attrs["preprocess"]("a-b")) > 1
        return own, srsly.msgpack_dumps(processor.to_list())
    if kind.startswith("char_encoder.") and not others:
        *ends, unknown = (attrs["vocab"][mark] for mark in marks)
        own = {"pieces": "characters", "ends": ends, "unknown": unknown}
        return own | {"normalize": attrs["normalize"]}, srsly.msgpack_dumps(dict(attrs["vocab"]))
    raise ShimError(f"its piece encoder, {layer.name!r}, is none of spacy-curated-transformers'.")
