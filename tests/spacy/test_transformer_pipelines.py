"""Pipelines on pretrained encoders, ours and spacy-transformers', through the commands."""

import json
import shutil
import signal

import numpy
import pytest
import spacy
from packaging.requirements import Requirement
from spacy.cli.debug_config import debug_config
from spacy.cli.evaluate import evaluate
from spacy.cli.init_config import fill_config
from spacy.cli.package import get_meta
from spacy.cli.train import train as spacy_train
from thinc.api import Adam, Config, fix_random_seed

import thinc_shims as ts
from tests.checkpoint.runs import left_out
from tests.manual import ROOT
from tests.ranks import launch
from tests.reference import close, in_new_process, same

from . import corpus
from .runs import pipelines, train
from .tiny_models import PEERS, WIDTH, import_peer, write_model

CONFIG = ROOT / "examples" / "spacy" / "transformer.cfg"
NEEDS = {"thinc-shims", "torch", "transformers", "tokenizers"}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_model("bert", tmp_path_factory.mktemp("bert"))


def short(paths, name, **model):
    model = {"name": str(name), "width": 24, "lr_scale": 0.5, **model}
    schedule = {"training.max_steps": 40, "training.eval_frequency": 20}
    schedule["components.parser.min_action_freq"] = 1
    return paths | schedule | {f"components.tok2vec.model.{key}": x for key, x in model.items()}


def flags(overrides):
    return [f"--{key}={value}" for key, value in overrides.items()]


def requirements(path):
    listed = get_meta(path, spacy.util.load_meta(path / "meta.json"))["requirements"]
    found = [Requirement(text) for text in listed]
    assert all(x.operator == ">=" for each in found for x in each.specifier)
    return {each.name for each in found}


@pytest.fixture(scope="module")
def trained(paths, bert, tmp_path_factory):
    """The example's pipeline, whose pretrained model is gone."""
    folder = tmp_path_factory.mktemp("trained")
    source = shutil.copytree(bert, folder / "source")
    spacy_train(CONFIG, folder, overrides=short(paths, source))
    shutil.rmtree(source)
    return folder / "model-last"


def test_the_example_learns_and_lists_what_it_needs(trained, paths, tmp_path):
    scores = evaluate(str(trained), paths["paths.dev"])
    assert scores["tag_acc"] > 0.95 and scores["dep_las"] > 0.9
    assert requirements(trained) == NEEDS
    fill_config(tmp_path / "full.cfg", CONFIG, silent=True)
    debug_config(tmp_path / "full.cfg", overrides=paths)


@pytest.mark.processes
def test_it_loads_offline_with_no_import_of_ours(trained, tmp_path):
    code = f"""
        import json, multiprocessing, sys, spacy
        nlp = spacy.load(sys.argv[1])
        docs = nlp.pipe({corpus.TEXTS}, n_process=2, batch_size=2)
        print(json.dumps([[[x.tag_, x.dep_] for x in doc] for doc in docs]))
    """
    output = in_new_process(code, trained, env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)})
    docs = spacy.load(trained).pipe(corpus.TEXTS)
    assert json.loads(output.splitlines()[-1]) == [[[x.tag_, x.dep_] for x in doc] for doc in docs]


def test_sourced_components_go_on_training_and_bring_their_requirements(trained, paths, tmp_path):
    config = Config().from_disk(CONFIG, interpolate=False)
    config["components"] = {name: {"source": str(trained)} for name in config["nlp"]["pipeline"]}
    config["components"]["parser"]["replace_listeners"] = ["model.tok2vec"]
    config["training"] |= {"frozen_components": ["parser"], "max_steps": 5}
    config.to_disk(tmp_path / "config.cfg", interpolate=False)
    spacy_train(tmp_path / "config.cfg", tmp_path, overrides=paths)
    old, new = (spacy.load(x) for x in (trained, tmp_path / "model-last"))
    assert not same(*(ts.parameters(nlp.get_pipe("tok2vec").model) for nlp in (old, new)))
    assert evaluate(str(new.path), paths["paths.dev"])["dep_las"] > 0.9
    assert requirements(new.path) == NEEDS


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "frozen_layers": 1}])
def test_the_example_resumes_exactly(paths, bert, tmp_path, options):
    overrides = short(paths, bert, **options) | {"training.max_steps": 8}
    config = Config().from_disk(CONFIG, interpolate=False)
    config["training"]["before_update"] = {"@callbacks": "tests.interrupt.v1"}
    config.to_disk(path := tmp_path / "config.cfg", interpolate=False)
    first, second = ([path, "-o", tmp_path / x, *flags(overrides), "--no-frozen"] for x in "ab")
    assert train(*first) == 0
    assert train(*second, signals={4: [signal.SIGTERM]}) == 143
    assert train(*second, "--resume") == 0
    assert pipelines(tmp_path / "a") == pipelines(tmp_path / "b")
    assert bool(left_out(max(tmp_path.glob("b/checkpoints/*.h5")))) == bool(options)
    assert requirements(tmp_path / "b/model-last") == NEEDS | ({"peft"} if options else set())


def head(kind, tok2vec):
    if kind == "textcat":
        reductions = {f"use_reduce_{x}": x == "mean" for x in ("first", "last", "max", "mean")}
        own = {"@architectures": "spacy.TextCatReduce.v1", "exclusive_classes": True, **reductions}
        return {"model": {**own, "tok2vec": tok2vec}}
    default = spacy.blank("en").get_factory_meta(kind).default_config["model"]
    return {"model": {**default, "tok2vec": tok2vec}}


@pytest.mark.parametrize("is_inline", [False, True])
@pytest.mark.parametrize(
    ("kind", "score"),
    [
        ("tagger", "tag_acc"),
        ("parser", "dep_las"),
        ("ner", "ents_f"),
        ("textcat", "cats_macro_f"),
        ("spancat", "spans_sc_f"),
    ],
)
def test_each_component_learns_on_it(bert, kind, score, is_inline):
    fix_random_seed(0)
    nlp = spacy.blank("en")
    model = {"@architectures": "thinc_shims.Transformer.v1", "name": bert, "width": WIDTH}
    model["lr_scale"] = 0.5
    if not is_inline:
        nlp.add_pipe("tok2vec", config={"model": model})
        model = {"@architectures": "spacy.Tok2VecListener.v1", "width": WIDTH}
    options = {"min_action_freq": 1} if kind == "parser" else {}
    nlp.add_pipe(kind, config=head(kind, model) | options)
    examples = corpus.examples(nlp)
    for example in examples:
        example.reference.spans["sc"] = list(example.reference.ents)
    nlp.initialize(lambda: examples)
    encoder, adam = nlp.pipeline[0][1].model, Adam(0.01)
    before = ts.state_dict(encoder, "*word_embeddings*")
    for _ in range(30):
        nlp.update(examples, sgd=adam)
    assert not same(ts.state_dict(encoder, "*word_embeddings*"), before)
    assert nlp.evaluate(examples)[score] > 0.9
    assert [len(doc) for doc in nlp.pipe(["", " ", "Bo"])] == [0, 1, 1]


# spacy-transformers


def peer_config(name, paths):
    config = Config().from_disk(CONFIG, interpolate=False)
    config["nlp"]["pipeline"] = ["transformer", "tagger"]
    spans = {"@span_getters": "spacy-transformers.strided_spans.v1", "window": 8, "stride": 6}
    model = {"@architectures": "spacy-transformers.TransformerModel.v3", "name": name}
    tagger = config["components"]["tagger"]
    tagger["model"]["tok2vec"] = {
        "@architectures": "spacy-transformers.TransformerListener.v1",
        "pooling": {"@layers": "reduce_mean.v1"},
    }
    transformer = {"factory": "transformer", "model": {**model, "get_spans": spans}}
    config["components"] = {"transformer": transformer, "tagger": tagger}
    config["paths"] = {"train": paths["paths.train"], "dev": paths["paths.dev"]}
    config["training"] |= {"max_steps": 8, "eval_frequency": 4}
    config["training"]["before_update"] = {"@callbacks": "tests.interrupt.v1"}
    config["training"]["batcher"]["size"] = 30
    return config


def test_spacy_transformers_resumes_exactly(paths, bert, tmp_path):
    import_peer("spacy_transformers")
    peer_config(bert, paths).to_disk(tmp_path / "config.cfg", interpolate=False)
    first, second = ([tmp_path / "config.cfg", "-o", tmp_path / name] for name in "ab")
    assert train(*first) == 0
    assert train(*second, signals={3: [signal.SIGTERM]}) == 143
    assert train(*second, "--resume") == 0
    assert pipelines(tmp_path / "a") == pipelines(tmp_path / "b")


def peer_pipeline(name, paths, is_initialized=True):
    import_peer("spacy_transformers")
    nlp = spacy.util.load_model_from_config(peer_config(name, paths), auto_fill=True)
    if is_initialized:
        nlp.initialize(lambda: corpus.examples(nlp))
    return nlp


def hidden_states(nlp):
    return nlp(corpus.TEXTS[0])._.trf_data.tensors[0]


def test_spacy_transformers_counts_in_parameters_groups_and_checkpoints(paths, bert, tmp_path):
    nlp = peer_pipeline(bert, paths)
    model = ts.freeze(nlp.get_pipe("transformer").model, "*embeddings.*")
    ts.param_group(model, "*.layer.0.*", lr_scale=0.0)
    before, adam = {path: x.copy() for path, x in ts.parameters(model).items()}, Adam(0.01)
    for _ in range(3):  # The tagger starts with zeros, and a listener's gradient comes a step late.
        nlp.update(corpus.examples(nlp), sgd=adam)
    changed = [path for path, x in ts.parameters(model).items() if (x != before[path]).any()]
    assert changed == [path for path in before if ".layer.1." in path] != []
    ts.Checkpoint(nlp=nlp, optimizer=adam).save(tmp_path / "all.h5")
    ts.Checkpoint(nlp=nlp, optimizer=adam).save(tmp_path / "part.h5", frozen=False)
    assert len(left_out(tmp_path / "part.h5")) == 5
    other = write_model("roberta", tmp_path / "other")
    for name, is_initialized, file in [(bert, 1, "part"), (bert, 0, "all"), (other, 1, "all")]:
        fresh = peer_pipeline(name, paths, is_initialized)
        with pytest.warns(UserWarning, match="To go on as before"):
            ts.Checkpoint(nlp=fresh, optimizer=Adam()).restore(tmp_path / f"{file}.h5")
        close(hidden_states(fresh), hidden_states(nlp))
    with pytest.raises(ts.LoadError, match="Initialize it from the same pretrained model"):
        fresh = peer_pipeline(other, paths)
        ts.Checkpoint(nlp=fresh, optimizer=Adam()).restore(tmp_path / "part.h5")


@pytest.mark.parametrize("is_ours", [False, True])
@pytest.mark.processes
def test_two_ranks_learn_what_one_does(paths, tmp_path, is_ours):
    import_peer("spacy_transformers")
    name = write_model("bert", tmp_path / "bert", **NO_DROPOUT)
    config = peer_config(name, paths)
    if is_ours:
        own = {"@architectures": "thinc_shims.Transformer.v1", "name": name, "width": 8}
        config["components"]["transformer"] = {"factory": "tok2vec", "model": own}
        listener = {"@architectures": "spacy.Tok2VecListener.v1", "width": 8}
        config["components"]["tagger"]["model"]["tok2vec"] = listener
    config["training"]["optimizer"] = {"@optimizers": "SGD.v1", "learn_rate": 0.02}
    # spacy-transformers draws from the stream that shuffles, which one rank alone shares with it.
    config["training"]["max_epochs"] = 1
    config.to_disk(tmp_path / "config.cfg", interpolate=False)
    code = tmp_path / "peer.py"
    code.write_text(f"import sys\nsys.path.append({str(PEERS)!r})\nimport spacy_transformers\n")
    command = [str(tmp_path / "config.cfg"), "--code", str(code), "-o"]
    assert train(*command, tmp_path / "one") == 0
    runs = json.dumps([[[*command, str(tmp_path / "two")], []]])
    for status, output in launch(2, "tests.spacy.runs", runs):
        assert status == 0 and "exit code 0" in output, output
    one, two = (
        ts.parameters(spacy.load(tmp_path / x / "model-last").get_pipe("transformer").model)
        for x in ("one", "two")
    )
    start = ts.parameters(peer_pipeline(name, paths).get_pipe("transformer").model)
    table = [next(x for path, x in each.items() if "word_emb" in path) for each in (start, one)]
    assert numpy.abs(table[0] - table[1]).max() > 1e-4
    for path in one:
        close(two[path], one[path], 1e-5)
