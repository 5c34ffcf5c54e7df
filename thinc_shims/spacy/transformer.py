"""A pretrained transformer as a model from documents to a vector for each token."""

import itertools
import numbers
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from thinc.model import Model
from thinc.types import Unserializable

from thinc_shims.arrays import Array
from thinc_shims.errors import ShimError
from thinc_shims.framework import get_framework
from thinc_shims.layers.padding import split_rows
from thinc_shims.layers.sequences import wrap_sequences
from thinc_shims.layers.windows import Window, cut_windows, kept_rows
from thinc_shims.layers.wrapper import shim_of
from thinc_shims.shims.shim import fill, is_filled, settings_of

from .pooling import POOLINGS, Pooling
from .requirements import PACKAGES, list_in_calling_pipeline
from .word_pieces import PieceEncoder, Pieces, piece_encoder

WINDOW = 128

# Inference holds the vectors of about this many pieces at once, besides its outputs.
_PIECES_AT_ONCE = 8192

_TOKENIZER = "tokenizer.json"
_TOKENIZER_FILES = (_TOKENIZER, "tokenizer_config.json", "special_tokens_map.json")


class Settings(NamedTuple):
    name: str
    revision: str | None
    window: int | None
    stride: int | None
    pooling: str
    frozen_layers: int
    lora: dict[str, Any] | None


def Transformer(
    name: str,
    width: int,
    lr_scale: float = 0.05,
    *,
    window: int | None = None,
    stride: int | None = None,
    pooling: str = "mean",
    mixed_precision: bool | str = False,
    dropout: float | None = None,
    frozen_layers: int = 0,
    lora_rank: int = 0,
    lora_alpha: float | None = None,
    revision: str | None = None,
) -> Model:
    """Make a model for spaCy's `tok2vec` component, around a Hugging Face encoder.

    name: A name on the hub, or a folder. Only `initialize` reads it, at `revision`.
    width: The width of the output. If the encoder has another, a projection follows it.
    lr_scale: The factor on the optimizer's learning rate for the encoder.
    window, stride: How many word pieces the encoder reads at once, and how far it then moves on.
    pooling: Whether a token gets the "mean", the "first" or the "max" of its pieces' vectors.
    frozen_layers: How many of the lowest layers, with the embeddings, stay as they are.
    lora_rank, lora_alpha: With a rank above 0, only LoRA adapters are trained in the encoder.
    """
    _check_counts(1, width=width, window=window, stride=stride)
    _check_counts(0, frozen_layers=frozen_layers, lora_rank=lora_rank)
    if pooling not in POOLINGS:
        raise ShimError(f"pooling must be one of {POOLINGS}, not {pooling!r}.")
    if lora_alpha is not None and not (lora_rank and lora_alpha > 0):
        raise ShimError(f"lora_alpha is {lora_alpha!r}. It must be above 0, and needs a lora_rank.")
    alpha = 2 * lora_rank if lora_alpha is None else lora_alpha
    lora = {"rank": lora_rank, "alpha": alpha, "frozen_layers": frozen_layers} if alpha else None
    encoder = wrap_sequences(
        None,
        nO=width,
        dropout=dropout,
        mixed_precision=mixed_precision,
        lr_scale=lr_scale,
        group_by_length=True,
    )
    encoder.name = "encoder"
    # The projection is new, and learns at the rate of the layers above it.
    settings_of(shim_of(encoder)).set_group(
        ["projection.weight", "projection.bias"], {"lr_scale": 1.0}
    )
    settings = Settings(str(name), revision, window, stride, pooling, frozen_layers, lora)
    attrs = {
        # The config decides these, also when a saved pipeline is loaded with overrides.
        "settings": Unserializable(settings),
        PACKAGES: Unserializable(["tokenizers"]),
        "tokenizer": {},
        "max_pieces": None,
        "save_pretrained": save_pretrained,
    }
    model: Model = Model(
        "transformer", forward, init=init, layers=[encoder], dims={"nO": width}, attrs=attrs
    )
    list_in_calling_pipeline(model)
    return model


def _check_counts(least: int, **counts: Any) -> None:
    for name, count in counts.items():
        is_integer = isinstance(count, numbers.Integral) and not isinstance(count, bool)
        if not (is_integer and count >= least) and (count is not None or name == "width"):
            raise ShimError(f"{name} must be an integer from {least} up, not {count!r}.")


def init(model: Model, X: Any = None, Y: Any = None) -> None:
    """Fetch the pretrained model, unless the layer has one already."""
    shim, settings = shim_of(model.layers[0]), model.attrs["settings"].obj
    if is_filled(shim):
        return
    folder = Path(settings.name).expanduser()
    name = str(folder) if folder.is_dir() else settings.name
    fetch = get_framework("torch").module("transformer").fetch
    module, files = fetch(name, settings.revision, model.get_dim("nO"), settings.lora)
    if settings.frozen_layers:
        module.freeze_lower_layers(settings.frozen_layers)
    _window_sizes(settings, piece_encoder(files[_TOKENIZER]), module.max_pieces())
    fill(shim, module)
    model.attrs.update(tokenizer=files, max_pieces=module.max_pieces())


def _window_sizes(settings: Settings, encode: PieceEncoder, limit: int | None) -> tuple[int, int]:
    """Return the window and the stride."""
    most = None if limit is None else limit - len(encode.before) - len(encode.after)
    window = settings.window or min(max(WINDOW, settings.stride or 0), most or WINDOW)
    stride = settings.stride or window - window // 4
    if most is not None and window > most:
        raise ShimError(
            f"window is {window}, but {settings.name!r} reads at most {most} word pieces besides "
            "its special ones."
        )
    if stride > window:
        raise ShimError(f"stride is {stride}, which would skip pieces after a window of {window}.")
    return window, stride


def _check_ready(model: Model) -> None:
    if not model.attrs["tokenizer"]:
        raise ShimError("The transformer hasn't been fetched yet. Call nlp.initialize() first.")


def forward(model: Model, docs: Any, is_train: bool) -> tuple[list[Array], Callable]:
    _check_ready(model)
    ops, settings, width = model.ops, model.attrs["settings"].obj, model.get_dim("nO")
    encode = piece_encoder(model.attrs["tokenizer"][_TOKENIZER])
    window, stride = _window_sizes(settings, encode, model.attrs["max_pieces"])
    pieces, sizes = encode(docs), [len(doc) for doc in docs]
    pooling = Pooling(ops, settings.pooling, pieces.tokens, (sum(sizes), width))
    windows, backprop_to_pieces = _windows(pieces, window, window - stride), None
    for part in filter(None, [windows] if is_train else _parts(windows)):
        framed = [encode.framed(pieces.ids[w.start : w.stop]) for w in part]
        lengths = list(map(len, framed))
        inputs = split_rows(ops.xp.asarray(numpy.concatenate(framed)), lengths)
        outputs, backprop_encoder = model.layers[0](inputs, is_train)
        kept = ops.xp.asarray(kept_rows(part, (len(encode.before), len(encode.after))))
        rows = ops.xp.concatenate(outputs)[kept]
        positions = numpy.concatenate([numpy.arange(w.first, w.last) for w in part])
        pooling.add(positions, rows)
        if is_train:
            backprop_to_pieces = pooling.backprop_to(positions, rows)

    def backprop(dYs: list[Array]) -> list[Any]:
        if [dY.shape for dY in dYs] != [(size, width) for size in sizes]:
            raise ShimError(f"The gradient must have one row of {width} for each token.")
        if backprop_to_pieces is not None:
            d_outputs = ops.alloc2f(sum(lengths), width)
            d_outputs[kept] = backprop_to_pieces(ops.xp.concatenate(dYs))
            backprop_encoder(split_rows(d_outputs, lengths))
        return []

    return split_rows(pooling.vectors, sizes), backprop


def _windows(pieces: Pieces, size: int, overlap: int) -> list[Window]:
    """List the documents' windows, by their places among all pieces of the batch."""
    starts = [0, *itertools.accumulate(pieces.lengths)]
    windows = cut_windows(pieces.lengths, size, overlap)
    return [Window(doc, *(starts[doc] + each for each in places)) for doc, *places in windows]


def _parts(windows: list[Window]) -> Iterator[list[Window]]:
    """Yield windows of like length, so many at a time that memory is bounded."""
    windows, start = sorted(windows, key=lambda w: w.start - w.stop), 0
    while start < len(windows):
        count = max(_PIECES_AT_ONCE // (windows[start].stop - windows[start].start), 1)
        yield windows[start : start + count]
        start += count


def save_pretrained(model: Model, folder: str | Path) -> None:
    """Write the encoder and its tokenizer as a folder that transformers loads."""
    _check_ready(model)
    folder, files = Path(folder).expanduser(), model.attrs["tokenizer"]
    if not hasattr(module := shim_of(model.layers[0]).module, "save_pretrained"):
        raise ShimError("This encoder is an ONNX graph. Use the pipeline that was exported.")
    folder.mkdir(parents=True, exist_ok=True)
    module.save_pretrained(folder)
    for name in files.keys() & _TOKENIZER_FILES:
        (folder / name).write_bytes(files[name])
