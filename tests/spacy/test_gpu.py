"""spaCy pipelines on CuPy arrays. Collected with `--device gpu` only."""

import numpy
import pytest
import spacy
from thinc.api import Adam, use_ops

import thinc_shims as ts
from tests.reference import close

from .corpus import TEXTS, examples
from .test_pipelines import pipeline, update

pytestmark = pytest.mark.gpu

ENCODERS = {"Torch": "torch", "Jax": "flax"}


@pytest.fixture(params=ENCODERS)
def around(request):
    pytest.importorskip(ENCODERS[request.param])
    name = f"thinc_shims.{request.param}CNN.v1"
    return {"model": name, "width": 16, "args": {"width": 16, "depth": 1}, "dropout": 0.0}


def tensors(nlp):
    ops = nlp.get_pipe("tok2vec").model.ops
    return numpy.concatenate([ops.to_numpy(doc.tensor) for doc in nlp.pipe(TEXTS)])


def assert_loads_on_the_cpu(nlp, folder):
    nlp.to_disk(folder)
    with use_ops("numpy"):
        loaded = spacy.load(folder)
        loaded.get_pipe("tok2vec").model.to_cpu()  # JAX makes new arrays on a GPU if it has one.
        found = tensors(loaded)
    close(found, tensors(nlp), 1e-3)


def test_a_pipeline_learns_and_loads_on_the_cpu(around, tmp_path):
    with use_ops("cupy"):
        nlp = update(pipeline(around, "tagger", "textcat"), 25)
        assert nlp.evaluate(examples(nlp))["tag_acc"] > 0.9
        assert_loads_on_the_cpu(nlp, tmp_path)


def test_a_pipeline_resumes(around, tmp_path):
    with use_ops("cupy"):
        runs = [ts.Checkpoint(nlp=pipeline(around, "tagger"), sgd=ts.Adam(0.02)) for _ in range(2)]
        first, second = runs
        first.nlp.update(examples(first.nlp), sgd=first.sgd)
        first.save(tmp_path / "run.h5")
        second.restore(tmp_path / "run.h5")
        for run in runs:
            run.nlp.update(examples(run.nlp), sgd=run.sgd)
        # A GPU sums the gradients of an embedding in any order.
        close(tensors(second.nlp), tensors(first.nlp), 1e-3)


@pytest.mark.parametrize("mixed_precision", [False, "bfloat16", "float16"])
def test_a_transformer_learns(mixed_precision, tmp_path):
    pytest.importorskip("transformers")
    from .tiny_models import write_model

    model = {"@architectures": "thinc_shims.Transformer.v1", "width": 16, "lr_scale": 0.5}
    model |= {"name": write_model("bert", tmp_path / "bert"), "mixed_precision": mixed_precision}
    listener = {"@architectures": "spacy.Tok2VecListener.v1", "width": 16}
    with use_ops("cupy"):
        nlp = spacy.blank("en")
        nlp.add_pipe("tok2vec", config={"model": model})
        tagger = {"@architectures": "spacy.Tagger.v2", "tok2vec": listener}
        nlp.add_pipe("tagger", config={"model": tagger})
        nlp.initialize(lambda: examples(nlp))
        optimizer = Adam(0.02)
        for _ in range(40):
            nlp.update(examples(nlp), sgd=optimizer)
        assert nlp.evaluate(examples(nlp))["tag_acc"] > 0.9
        if not mixed_precision:
            assert_loads_on_the_cpu(nlp, tmp_path / "pipeline")
