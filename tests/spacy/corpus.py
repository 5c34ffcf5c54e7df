"""A tiny corpus made from templates, with tags, a parse, entities and classes."""

import itertools

from spacy.tokens import Doc, DocBin
from spacy.training import Example

NAMES, VERBS, NOUNS = ["Ada", "Bo", "Cy"], ["likes", "hates"], ["tea", "rain", "maps"]
TEXTS = ["Ada likes tea", "", "Bo hates old maps"]


def docs(vocab):
    for name, verb, noun, old in itertools.product(NAMES, VERBS, NOUNS, (0, 1)):
        doc = Doc(
            vocab,
            words=[name, verb, *["old"] * old, noun],
            tags=["NNP", "VBZ", *["JJ"] * old, "NN"],
            heads=[1, 1, *[3] * old, 1],
            deps=["nsubj", "ROOT", *["amod"] * old, "obj"],
            ents=["B-PERSON", *["O"] * (2 + old)],
        )
        doc.cats = {each: float(each == verb) for each in VERBS}
        yield doc


def examples(nlp):
    return [Example(nlp.make_doc(doc.text), doc) for doc in docs(nlp.vocab)]


def write(path, vocab):
    DocBin(docs=docs(vocab)).to_disk(path)
    return str(path)
