"""Tiny untrained pipelines on the encoders of spacy-transformers and spacy-curated-transformers."""

import json
from importlib import metadata

import numpy
import spacy
import torch

from tests.spacy import corpus
from tests.spacy.tiny_models import PEERS, TEXT, WIDTH, import_peer, tokenizer_of

# Long and empty ones, whitespace, accents, emoji, a special piece, and one token of many pieces.
TEXTS = [
    f"{TEXT} " * 6,
    "",
    " Ada  cannot\n\nlike naïve\tCAFÉ-tea 🙂 [SEP] </s> İ ",
    "Bo",
    f"Cy likes {'tea' * 30} too.",
    " ",
]
CURATED = "spacy-curated-transformers."
STRIDED = {"@span_getters": "spacy-transformers.strided_spans.v1", "window": 7, "stride": 4}
ENCODERS = {
    "ByteBpeEncoder": "Roberta",
    "BertWordpieceEncoder": "Bert",
    "WordpieceEncoder": "Albert",
    "CharEncoder": "Bert",
    "SentencepieceEncoder": "Bert",
    "XlmrSentencepieceEncoder": "Xlmr",
    "CamembertSentencepieceEncoder": "Camembert",
}


def pooling(name):
    return {"@layers": f"reduce_{name}.v1"}


def tagger(tok2vec):
    return {"model": {"@architectures": "spacy.Tagger.v2", "tok2vec": tok2vec}}


def recognizer(tok2vec):
    sizes = {"hidden_width": 8, "maxout_pieces": 2, "extra_state_tokens": False}
    model = {"@architectures": "spacy.TransitionBasedParser.v2", "state_type": "ner", **sizes}
    return {"model": {**model, "use_upper": False, "tok2vec": tok2vec}}


def initialized(nlp):
    """Give the heads random weights, with which they show any change in their inputs."""
    nlp.initialize(lambda: corpus.examples(nlp))
    random = numpy.random.default_rng(0)
    for node in (
        x for _, pipe in nlp.components if hasattr(pipe, "model") for x in pipe.model.walk()
    ):
        for name in filter(node.has_param, node.param_names):
            if not (value := node.get_param(name)).any():
                value += random.normal(size=value.shape)
    return nlp


def listener(how="mean"):
    return {"@architectures": "spacy-transformers.TransformerListener.v1", "pooling": pooling(how)}


def hugging_face(folder, spans=STRIDED, how="mean", **model):
    import_peer("spacy_transformers")
    nlp = spacy.blank("en")
    nlp.add_pipe("sentencizer")
    config = {"model": {"name": folder, "get_spans": spans, **model}}
    nlp.add_pipe("transformer", config=config)
    nlp.add_pipe("tagger", config=tagger(listener(how)))
    return nlp


def curated_listener(how="mean", is_weighted=False):
    block = {"width": WIDTH, "pooling": pooling(how)}
    if not is_weighted:
        return {"@architectures": f"{CURATED}LastTransformerLayerListener.v1", **block}
    weighting = {"@architectures": f"{CURATED}ScalarWeight.v1", "num_layers": 1}
    return {
        "@architectures": f"{CURATED}ScalarWeightingListener.v1",
        "weighting": weighting,
        **block,
    }


def import_curated():
    """Register what its entry points would, which spaCy can't see in the folder of the peers."""
    import_peer("spacy_curated_transformers")
    import_peer("spacy_curated_transformers.models")
    import_peer("spacy_curated_transformers.tokenization")
    (found,) = metadata.distributions(name="spacy-curated-transformers", path=[str(PEERS)])
    for entry in found.entry_points.select(group="spacy_architectures"):
        spacy.registry.architectures.register(entry.name, func=entry.load())
    for entry in found.entry_points.select(group="spacy_factories"):
        entry.load()


def curated(pieces="ByteBpeEncoder", window=12, stride=8, **options):
    import_curated()
    nlp = spacy.blank("en")
    spans = {"@architectures": f"{CURATED}WithStridedSpans.v1", "window": window, "stride": stride}
    model = {
        "@architectures": f"{CURATED}{ENCODERS[pieces]}Transformer.v1",
        "vocab_size": 1100,
        "hidden_width": WIDTH,
        "intermediate_width": 64,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "piece_encoder": {"@architectures": f"{CURATED}{pieces}.v1"},
        "with_spans": spans,
    }
    config = {"model": model, "all_layer_outputs": options.get("is_weighted", False)}
    layer = nlp.add_pipe("curated_transformer", "transformer", config=config).model
    _fill_pieces(layer.get_ref("piece_encoder"), pieces)
    head = nlp.add_pipe("tagger", config=tagger(curated_listener(**options))).model
    for shim in (shim for node in head.walk() for shim in node.shims):
        torch.nn.init.normal_(shim._model.layer_weights)
    return nlp


def _fill_pieces(layer, pieces):
    library, attrs = import_peer("curated_tokenizers"), (layer.layers or [layer])[0].attrs
    family = "roberta" if pieces == "ByteBpeEncoder" else "bert"
    model = json.loads(tokenizer_of(family).backend_tokenizer.to_str())["model"]
    if pieces == "ByteBpeEncoder":
        attrs["byte_bpe_processor"] = library.ByteBPEProcessor(model["vocab"], model["merges"])
    elif pieces == "CharEncoder":
        attrs["vocab"] = model["vocab"]
    elif "Wordpiece" in pieces:
        attrs["wordpiece_processor"] = library.WordPieceProcessor(list(model["vocab"]))
        attrs["lowercase"] = attrs["strip_accents"] = pieces.startswith("Bert")
    else:
        toy = PEERS / "spacy_curated_transformers/tests/tokenization/toy.model"
        attrs["sentencepiece_processor"] = library.SentencePieceProcessor.from_file(str(toy))
