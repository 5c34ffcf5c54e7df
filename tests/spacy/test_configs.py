"""The example configs, through spaCy's own commands."""

import inspect
import json
import os
import runpy
import sys
from importlib import metadata

import pytest
import spacy
import torch
from spacy.cli.evaluate import evaluate
from spacy.cli.package import get_meta
from spacy.cli.train import train
from spacy.tokens import DocBin
from thinc.api import SGD, Model

import thinc_shims as ts
from tests.manual import ROOT
from tests.reference import close, in_new_process, random, same

from .corpus import TEXTS

CONFIGS = ROOT / "examples" / "spacy"
NEEDS = {
    "tagger_torch": {"torch"},
    "tagger_keras": {"keras", "tensorflow"},
    "tagger_jax": {"jax", "flax"},
    "tagger_paddle": {"paddlepaddle"},
    "tagger_mixed": {"torch", "keras", "tensorflow"},
    "textcat": {"torch"},
}
SHORT = {"training.max_steps": 30, "training.eval_frequency": 30}


def run(name, output, overrides):
    train(CONFIGS / f"{name}.cfg", output, overrides=SHORT | overrides)
    return spacy.load(output / "model-last")


def annotations(nlp):
    return [[[x.tag_ for x in doc], doc.tensor.tolist(), doc.cats] for doc in nlp.pipe(TEXTS)]


@pytest.fixture(scope="module")
def trained(paths, tmp_path_factory):
    pretrained = {"transformer", "transformer_textcat"}  # These have their tests elsewhere.
    assert {path.stem for path in CONFIGS.glob("*.cfg")} == {*NEEDS, *pretrained}
    folder = tmp_path_factory.mktemp("trained")
    return {name: run(name, folder / name, paths) for name in NEEDS}


@pytest.mark.parametrize("name", NEEDS)
def test_a_config_learns_and_names_its_frameworks_for_spacy_package(trained, paths, name):
    path = trained[name].path
    scores = evaluate(str(path), paths["paths.dev"])
    assert scores["cats_macro_f" if name == "textcat" else "tag_acc"] > 0.9
    required = get_meta(path, spacy.util.load_meta(path / "meta.json"))["requirements"]
    assert {text.partition(">=")[0] for text in required} == {"thinc-shims", *NEEDS[name]}


@pytest.mark.parametrize(
    ("table", "name"),
    [("layers", "Wrapper"), ("architectures", "TokenEncoder"), ("architectures", "TextClassifier")],
)
def test_a_config_reaches_every_option(table, name):
    function = spacy.registry.get(table, f"thinc_shims.{name}.v1")
    options = {*inspect.signature(ts.wrap_sequences).parameters}
    options = options | {*inspect.signature(ts.wrap).parameters} if name == "Wrapper" else options
    assert options - {*inspect.signature(function).parameters} <= {"nI", "nO"}


@spacy.registry.layers("tests.linear.v1")
def linear():
    return torch.nn.Linear(4, 4)


@spacy.registry.misc("tests.double.v1")
def double():
    return lambda model, pair, is_train: (2 * pair[1].detach().numpy(), None)


def resolved(**block):
    block = {"@layers": "thinc_shims.Wrapper.v1", "model": {"@layers": "tests.linear.v1"}, **block}
    return spacy.registry.resolve({"layer": block})["layer"]


def test_a_nested_model_gets_the_options_of_its_config():
    X = random(3, 4)
    model = resolved(lr_scale=0.5, retain_graph=True, grad_scaler={"init_scale": 4.0})
    before, (Y, backprop) = ts.parameters(model), model.begin_update(X)
    backprop(Y), backprop(Y)
    model.finish_update(SGD(1.0, L2=0.0, grad_clip=0.0))
    close(ts.parameters(model)["bias"], before["bias"] - Y.sum(0))
    for other, factor in [
        ({"mixed_precision": True}, 1),
        ({"convert_outputs": {"@misc": "tests.double.v1"}}, 2),
    ]:
        found = resolved(**other).from_bytes(model.to_bytes()).predict(X)
        close(found, factor * model.predict(X), 0.1)
        assert (found != model.predict(X)).any()
    assert not resolved(sequences=True, stop_gradient=True).begin_update([X])[1]([X])[0].any()
    for wrong in ({"group_by_length": True}, {"args": {"a": 1}}, {"grad_scaler": {"a": 1}}):
        with pytest.raises(ts.ShimError, match=next(iter(wrong))):
            resolved(**wrong)


@spacy.registry.architectures("tests.slot.v1")
def slot():
    def init(model, X=None, Y=None):
        module = ts.registry.models.get("thinc_shims.TorchCNN.v1")(4)
        model.layers[0].from_bytes(ts.wrap(module).to_bytes())

    return Model("slot", lambda model, X, is_train: None, init=init, layers=[ts.wrap(None)])


def test_a_model_that_initialize_puts_into_a_slot_is_among_the_requirements():
    config = {
        "nlp": {
            "lang": "en",
            "pipeline": ["tok2vec"],
            "after_pipeline_creation": {"@callbacks": "thinc_shims.requirements.v1"},
        },
        "components": {
            "tok2vec": {"factory": "tok2vec", "model": {"@architectures": "tests.slot.v1"}}
        },
    }
    nlp = spacy.util.load_model_from_config(spacy.util.Config(config), auto_fill=True)
    nlp.initialize()
    assert nlp.meta["requirements"] == [
        f"thinc-shims>={ts.__version__}",
        f"torch>={torch.__version__.partition('+')[0]}",
    ]


@pytest.mark.processes
def test_a_new_process_loads_each_pipeline_with_no_import_of_ours(trained):
    code = f"""
        import json, sys, spacy
        spacy.blank("en").add_pipe("tagger")
        assert not {{"thinc_shims", "keras", "tensorflow", "jax", "paddle"}} & set(sys.modules)
        show = lambda doc: [[x.tag_ for x in doc], doc.tensor.tolist(), doc.cats]
        print(json.dumps([[*map(show, spacy.load(path).pipe({TEXTS}))] for path in sys.argv[1:]]))
    """
    output = in_new_process(code, *[nlp.path for nlp in trained.values()])
    assert json.loads(output.splitlines()[-1]) == [annotations(nlp) for nlp in trained.values()]


@pytest.mark.parametrize("name", ["tagger_torch", "tagger_keras", "tagger_jax", "tagger_paddle"])
def test_one_seed_gives_one_run(trained, paths, name, tmp_path):
    def weights(nlp):
        return ts.parameters(nlp.get_pipe("tok2vec").model)

    assert same(weights(run(name, tmp_path, paths)), weights(trained[name]))
    other = weights(run(name, tmp_path, paths | {"training.seed": 1, "training.max_steps": 1}))
    assert not same(other, weights(trained[name]))


@pytest.mark.parametrize("name", NEEDS)
def test_a_doc_is_annotated_alike_alone_in_a_batch_and_inside_a_very_long_doc(trained, name):
    nlp = trained[name]
    alone, long = nlp(TEXTS[0]), " ".join([TEXTS[0]] * 7000)
    first, empty, last = nlp.pipe([TEXTS[0], "", long])
    assert len(empty) == 0 and len(nlp("")) == 0
    close(list(first.cats.values()), list(alone.cats.values()))
    close(first.tensor, alone.tensor)
    if name != "textcat":
        # The text repeats, so away from its ends the vectors do, across every window's edge.
        close(last.tensor[9:-12], last.tensor[12:-9], 1e-3)


@pytest.mark.processes
def test_forked_workers_annotate_alike_or_say_to_use_spawn(trained):
    code = f"""
        import multiprocessing, sys, spacy
        for path in sys.argv[1:]:
            nlp = spacy.load(path)
            expected = [[x.tag_ for x in doc] for doc in nlp.pipe({TEXTS})]
            for method in ("fork", "spawn"):
                multiprocessing.set_start_method(method, force=True)
                try:
                    docs = list(nlp.pipe({TEXTS}, n_process=2, batch_size=2))
                except ValueError as error:
                    assert method == "fork" and "spawn" in str(error)
                    print("refused")
                    continue
                assert [[x.tag_ for x in doc] for doc in docs] == expected
                print(method)
                break
    """
    output = in_new_process(code, trained["tagger_torch"].path, trained["tagger_keras"].path)
    assert output.split() == ["fork", "refused", "spawn"]


ENCODE = "components.tok2vec.model.encode"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({f"{ENCODE}.model": "thinc_shims.TorchCNN.v2"}, r"thinc_shims\.TorchCNN\.v1.*--code"),
        ({f"{ENCODE}.args.width": 64}, "(?s)`args` must make it take the width"),
        ({f"{ENCODE}.width": 64}, "(?s)nO is 64.*width 96.*`width`"),
        ({f"{ENCODE}.args": {"width": 96, "layers": 2}}, "from its args.*'layers'"),
    ],
)
def test_a_mistake_in_a_config_stops_the_run_before_it_trains(paths, tmp_path, overrides, message):
    with pytest.raises(ts.ShimError, match=message):
        run("tagger_torch", tmp_path, paths | overrides)
    assert not (tmp_path / "model-last").exists()


def test_a_missing_framework_in_a_config_gives_the_install_command(paths, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    monkeypatch.delitem(sys.modules, "thinc_shims.spacy.encoders.paddle", raising=False)
    with pytest.raises(ts.MissingFrameworkError, match=r"thinc-shims\[paddle\]"):
        run("tagger_paddle", tmp_path, paths)


def test_every_entry_point_resolves():
    from transformers import BertConfig

    tiny = BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    arguments = {"thinc_shims.TransformerEncoder.v1": (tiny.to_json_string(), 4)}
    points = metadata.distribution("thinc-shims").entry_points
    assert len(points) >= 9
    for point in points:
        target = point.load()
        assert callable(target)
        if point.group == "thinc_shims_models":
            module = target(*arguments.get(point.name, (4,)))
            loaded = ts.wrap(None).from_bytes(ts.wrap(module).to_bytes())
            assert type(loaded.shims[0].module) is type(module)


def test_the_csv_converter_writes_a_textcat_corpus(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    (tmp_path / "rows.csv").write_text("text,category\ngood tea,yes\nbad,no\n")
    main = runpy.run_path(os.fspath(ROOT / "examples" / "csv_to_spacy.py"))["main"]
    main([str(tmp_path / "rows.csv"), str(tmp_path / "rows.spacy")])
    first, _ = DocBin().from_disk(tmp_path / "rows.spacy").get_docs(spacy.blank("en").vocab)
    assert (first.text, first.cats) == ("good tea", {"no": 0.0, "yes": 1.0})


@pytest.mark.processes
def test_a_seed_gives_the_same_weights_whether_or_not_flax_was_imported():
    code = """
        from thinc.api import fix_random_seed
        from thinc_shims import parameters
        from thinc_shims.spacy.models import Wrapper

        for _ in range(2):
            fix_random_seed(0)
            model = Wrapper("thinc_shims.JaxCNN.v1", {"width": 4, "depth": 1})
            print(sum(x.sum() for x in parameters(model).values()))
    """
    first, second = in_new_process(code).split()
    assert first == second
