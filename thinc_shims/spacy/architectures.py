"""Architectures for spaCy's components, around a registered model."""

from typing import Any

from spacy.ml.models.textcat import build_reduce_text_classifier
from thinc.api import chain
from thinc.model import Model

from thinc_shims.layers.windows import with_windows

from .models import Wrapper


def TokenEncoder(
    model: Any,
    width: int,
    args: dict[str, Any] = {},  # noqa: B006  (the default is written into filled configs)
    dropout: float | None = None,
    max_length: int = 512,
    context: int = 32,
    *,
    group_by_length: bool = False,
    retain_graph: bool = False,
    strict: bool = True,
    mixed_precision: bool | str = False,
    grad_scaler: Any = None,
    jit_compile: bool = False,
    lr_scale: float | None = None,
    stop_gradient: bool = False,
    vmap: bool = True,
) -> Model:
    """Make the `encode` layer of `spacy.Tok2Vec.v2`, with `width` features for each token."""
    layer = Wrapper(
        model,
        args,
        nO=width,
        dropout=dropout,
        sequences=True,
        max_length=max_length,
        group_by_length=group_by_length,
        retain_graph=retain_graph,
        strict=strict,
        mixed_precision=mixed_precision,
        grad_scaler=grad_scaler,
        jit_compile=jit_compile,
        lr_scale=lr_scale,
        stop_gradient=stop_gradient,
        vmap=vmap,
    )
    return with_windows(layer, max_length, context, may_pool=False)


def TextClassifier(
    tok2vec: Model,
    model: Any,
    width: int,
    exclusive_classes: bool,
    args: dict[str, Any] = {},  # noqa: B006
    dropout: float | None = None,
    max_length: int = 512,
    context: int = 32,
    nO: int | None = None,
    *,
    group_by_length: bool = False,
    retain_graph: bool = False,
    strict: bool = True,
    mixed_precision: bool | str = False,
    grad_scaler: Any = None,
    jit_compile: bool = False,
    lr_scale: float | None = None,
    stop_gradient: bool = False,
    vmap: bool = True,
) -> Model:
    """Make a model for `textcat` and `textcat_multilabel` that classifies averaged features."""
    layer = Wrapper(
        model,
        args,
        nO=width,
        dropout=dropout,
        sequences=True,
        max_length=max_length,
        group_by_length=group_by_length,
        retain_graph=retain_graph,
        strict=strict,
        mixed_precision=mixed_precision,
        grad_scaler=grad_scaler,
        jit_compile=jit_compile,
        lr_scale=lr_scale,
        stop_gradient=stop_gradient,
        vmap=vmap,
    )
    features: Model = chain(tok2vec, with_windows(layer, max_length, context, may_pool=True))
    # The mean alone of spaCy's reductions takes an empty document.
    classifier = build_reduce_text_classifier(
        features,
        exclusive_classes,
        use_reduce_first=False,
        use_reduce_last=False,
        use_reduce_max=False,
        use_reduce_mean=True,
        nO=nO,
    )
    classifier.set_ref("tok2vec", tok2vec)
    return classifier
