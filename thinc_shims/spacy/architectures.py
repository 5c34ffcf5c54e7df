"""Architectures for spaCy's components, around a registered model."""

from typing import Any

from spacy.ml.models.textcat import build_reduce_text_classifier
from thinc.api import chain
from thinc.model import Model

from thinc_shims.layers.sequences import wrap_sequences

from .models import make
from .windows import with_windows


def TokenEncoder(
    model: str,
    width: int,
    args: dict[str, Any] = {},  # noqa: B006  (the default is written into filled configs)
    dropout: float | None = None,
    max_length: int = 512,
    context: int = 32,
) -> Model:
    """Make the `encode` layer of `spacy.Tok2Vec.v2`, with `width` features for each token."""
    layer = wrap_sequences(make(model, args), nO=width, dropout=dropout, max_length=max_length)
    return with_windows(layer, max_length, context, may_pool=False)


def TextClassifier(
    tok2vec: Model,
    model: str,
    width: int,
    exclusive_classes: bool,
    args: dict[str, Any] = {},  # noqa: B006
    dropout: float | None = None,
    max_length: int = 512,
    context: int = 32,
    nO: int | None = None,
) -> Model:
    """Make a model for `textcat` and `textcat_multilabel` that classifies averaged features."""
    layer = wrap_sequences(make(model, args), nO=width, dropout=dropout, max_length=max_length)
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
