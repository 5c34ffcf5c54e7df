"""`thinc-shims export`, from a saved pipeline to one that runs with no framework."""

import json
import re

import pytest
import spacy
import torch
from packaging.requirements import Requirement
from spacy.cli.package import get_meta
from spacy.language import Language
from thinc.api import Config, PyTorchWrapper, chain, with_array

from tests.manual import ROOT, run_code
from tests.reference import close, in_new_process
from tests.spacy import corpus
from tests.spacy.tiny_models import PEERS, import_peer
from thinc_shims import cli, wrap
from thinc_shims.serving import converting

from .pipelines import (
    STRIDED,
    TEXTS,
    curated,
    curated_listener,
    hugging_face,
    initialized,
    listener,
    pooling,
    recognizer,
    tagger,
)

RUNTIME = {"thinc-shims", "onnx", "onnxruntime"}

# Each framework fails to import, as if it weren't installed.
SERVER = """
    import concurrent.futures, json, sys
    for name in "torch tensorflow keras jax flax paddle transformers peft onnxscript".split():
        sys.modules[name] = None
    import spacy
    sys.path.append(sys.argv[3])
    nlp, texts = spacy.load(sys.argv[1]), json.loads(sys.argv[2])
    first = [doc.to_json() for doc in nlp.pipe(texts)]
    assert [doc.to_json() for doc in nlp.pipe(texts, n_process=2, batch_size=2)] == first
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert [doc.to_json() for doc in pool.map(nlp, texts * 3)] == first * 3
    print(json.dumps(first))
"""


def export(*arguments):
    return cli.main(["export", *map(str, arguments)])


def exported(nlp, folder, *options):
    nlp.to_disk(folder / "live")
    assert export(folder / "live", folder / "out", *options) == 0
    return folder / "out"


def annotations(nlp, texts=TEXTS):
    return [doc.to_json() for doc in nlp.pipe(texts)]


def served_annotations(path):
    output = in_new_process(SERVER, path, json.dumps(TEXTS), PEERS, env={"OMP_NUM_THREADS": "2"})
    return json.loads(output.splitlines()[-1])


def requirements(path):
    listed = get_meta(path, spacy.util.load_meta(path / "meta.json"))["requirements"]
    return {Requirement(text).name for text in listed}


def from_config(name, overrides):
    path = ROOT / "examples" / "spacy" / name
    config = Config().from_disk(path, interpolate=False, overrides=overrides)
    return spacy.util.load_model_from_config(config, auto_fill=True)


def test_our_transformer_with_lora_in_mixed_precision(bert, paths, tmp_path, capsys):
    model = {"name": bert, "width": 24, "lora_rank": 2, "mixed_precision": True, "window": 9}
    nlp = from_config("transformer.cfg", {f"components.tok2vec.model.{x}": model[x] for x in model})
    nlp.add_pipe("entity_ruler")
    initialized(nlp).get_pipe("entity_ruler").add_patterns([{"label": "X", "pattern": "Ada"}])
    for name, weight in nlp.get_pipe("tok2vec").model.layers[0].shims[0].module.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    nlp.meta["requirements"].append("tqdm>=4")
    out = exported(nlp, tmp_path, "--check", paths["paths.dev"])
    output = capsys.readouterr().out
    assert re.search(r"tag_acc( +[\d.]+){2}\n(?s:.*)Words a second.*\nMB on disk", output)
    live = spacy.load(tmp_path / "live", config={"components.tok2vec.model.mixed_precision": False})
    assert served_annotations(out) == annotations(live)
    close(spacy.load(out)(TEXTS[0]).tensor, live(TEXTS[0]).tensor)
    assert requirements(out) == RUNTIME | {"tokenizers", "tqdm"}
    assert b"lora" not in (out / "tok2vec" / "model").read_bytes()


def test_the_tutorial_from_its_config_to_its_code(bert, paths, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = {"name": bert, "width": 24, "lr_scale": 0.3}
    overrides = {f"components.textcat.model.tok2vec.{key}": x for key, x in model.items()}
    overrides |= paths | {"training.max_steps": 60, "training.eval_frequency": 60}
    config = ROOT / "examples" / "spacy" / "transformer_textcat.cfg"
    flags = [f"--{key}={x}" for key, x in overrides.items()]
    assert cli.main(["train", str(config), "-o", "out", *flags]) == 0
    assert export("out/model-last", "served", "--int8") == 0
    assert "It no longer lists torch, transformers." in capsys.readouterr().out
    nlp = run_code("docs/tutorial.md").nlp
    assert nlp("Ada likes tea").cats["likes"] > 0.9 and nlp("Bo hates rain").cats["hates"] > 0.9


@pytest.mark.parametrize(
    "name",
    [
        "tagger_mixed.cfg",
        "textcat.cfg",
        *(pytest.param(f"tagger_{x}.cfg", marks=pytest.mark.slow) for x in ("jax", "paddle")),
    ],
)
def test_our_other_encoders(name, tmp_path):
    nlp = initialized(from_config(name, {}))
    served, texts = spacy.load(out := exported(nlp, tmp_path)), [*TEXTS, "Ada likes tea. " * 200]
    for ours, live in zip(served.pipe(texts), nlp.pipe(texts), strict=True):
        assert ours.cats == pytest.approx(live.cats, abs=1e-4)
        close(ours.tensor, live.tensor)
    assert requirements(out) == RUNTIME


def test_spacy_transformers(bert, tmp_path, capsys):
    nlp = hugging_face(bert)
    nlp.add_pipe("ner", config=recognizer(listener()))
    nlp.add_pipe("senter", config=tagger(listener("sum")))
    initialized(nlp).disable_pipe("senter")
    out = exported(nlp, tmp_path)
    output = capsys.readouterr().out
    assert "doesn't set Doc._.trf_data" in output and "senter: it has a copy" in output
    assert served_annotations(out) == annotations(nlp)
    assert requirements(out) == RUNTIME | {"tokenizers"}
    served = spacy.load(out)
    assert (served.pipe_names, served.disabled) == (nlp.pipe_names, ["senter"])
    docs = [each.get_pipe("senter").model.predict([each(TEXTS[0])]) for each in (served, nlp)]
    close(*(each[0] for each in docs))


def test_inline_encoders_and_one_that_would_overwrite_a_tensor(bert, tmp_path):
    nlp = hugging_face(bert)
    nlp.add_pipe("tok2vec", first=True)
    nlp.add_pipe(
        "ner", config=recognizer({"@architectures": "spacy.Tok2VecListener.v1", "width": 96})
    )
    inline = {"@architectures": "spacy-transformers.Tok2VecTransformer.v3", "name": bert}
    inline |= {"get_spans": STRIDED, "pooling": pooling("mean"), "tokenizer_config": {}}
    nlp.add_pipe("senter", config=tagger(inline))
    served = spacy.load(exported(initialized(nlp), tmp_path))
    assert "transformer" not in served.component_names
    assert annotations(served) == annotations(nlp)


def test_spacy_curated_transformers_in_float32_and_then_int8(tmp_path, capsys):
    nlp = curated()
    nlp.add_pipe("ner", config=recognizer(curated_listener()))
    initialized(nlp).meta["requirements"] = ["spacy-curated-transformers>=0.2.2,<1.0.0"]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(PEERS)
        nlp.to_disk(tmp_path / "live")
        (tmp_path / "live" / "LICENSE").write_text("MIT")
        out = tmp_path / "out"
        assert export(tmp_path / "live", out) == 0
    assert served_annotations(out) == annotations(nlp)
    assert requirements(out) == RUNTIME | {"curated-tokenizers"} and (out / "LICENSE").is_file()
    expected = spacy.load(out)(TEXTS[0]).tensor
    assert export(out, tmp_path / "int8", "--int8") == 0
    assert re.search(r"transformer: .* MB in int8.* error .* \d\.\d\d%", capsys.readouterr().out)
    assert 0 < abs(spacy.load(tmp_path / "int8")(TEXTS[0]).tensor - expected).max() < 0.2


CODE = """
import thinc_shims, torch

@thinc_shims.register("tests.Served.v1")
class Served(torch.nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
"""


@pytest.mark.processes
def test_code_is_needed_to_export_and_not_to_serve_and_an_export_is_replaced(tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    spacy.util.import_file("code", tmp_path / "code.py")
    encode = "components.tok2vec.model.encode"
    overrides = {f"{encode}.model": "tests.Served.v1", f"{encode}.args": {"width": 96}}
    initialized(nlp := from_config("tagger_torch.cfg", overrides)).to_disk(tmp_path / "live")
    code = """
        import sys, thinc_shims.cli as cli
        assert cli.main(["export", *sys.argv[1:3]]) == 1
        for _ in range(2):
            assert cli.main(["export", *sys.argv[1:]]) == 0
    """
    in_new_process(code, tmp_path / "live", tmp_path / "out", "--code", tmp_path / "code.py")
    assert served_annotations(tmp_path / "out") == annotations(nlp)


@spacy.registry.architectures("tests.InCode.v1")
def in_code(is_ours: bool):
    embed = spacy.registry.architectures.get("spacy.MultiHashEmbed.v2")(4, ["ORTH"], [9], False)
    layer = (wrap if is_ours else PyTorchWrapper)(torch.nn.Linear(4, 4))
    return chain(embed, with_array(layer))


@Language.component("reads_trf_data")
def reads_trf_data(doc):
    assert doc._.trf_data is not None
    return doc


def with_tagger(tok2vec):
    (nlp := spacy.blank("en")).add_pipe("tagger", config=tagger(tok2vec))
    return nlp


def with_own_spans(bert):
    import_peer("spacy_transformers")
    spacy.registry.span_getters.register("tests.all.v1", func=lambda: lambda x: [[y[:]] for y in x])
    return hugging_face(bert, {"@span_getters": "tests.all.v1"})


def with_reader(bert):
    (nlp := hugging_face(bert)).add_pipe("reads_trf_data")
    return nlp


REFUSED = {
    "'tagger'.*makes the layer 'pytorch' in code": lambda _: with_tagger(
        {"@architectures": "tests.InCode.v1", "is_ours": False}
    ),
    "'tagger'.*makes the layer .* in code": lambda _: with_tagger(
        {"@architectures": "tests.InCode.v1", "is_ours": True}
    ),
    "no framework's model": lambda _: spacy.blank("en"),
    "'transformer'.*get_spans is code of your own": with_own_spans,
    "'reads_trf_data'.*no Doc._.trf_data": with_reader,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_part_that_cannot_be_exported_is_named_and_nothing_is_written(
    message, bert, tmp_path, capsys
):
    initialized(REFUSED[message](bert)).to_disk(tmp_path / "live")
    assert export(tmp_path / "live", tmp_path / "new" / "out") == 1
    assert re.search(message, capsys.readouterr().err)
    assert [path.name for path in tmp_path.iterdir()] == ["live"]


def test_an_export_that_departs_from_the_live_encoder_is_refused(
    bert, tmp_path, capsys, monkeypatch
):
    initialized(hugging_face(bert, how="sum")).to_disk(tmp_path / "live")
    monkeypatch.setitem(converting.foreign._POOLINGS, "thinc.layers.reduce_sum.forward", "mean")
    assert export(tmp_path / "live", tmp_path / "out") == 1
    assert "off the live model" in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("nowhere out", "no pipeline's folder"),
        ("run out", "such as 'run/model-best'"),
        ("run/model-best run", "holds 'model-best'"),
        ("run/model-best run/model-best", "holds 'config.cfg'"),
        ("run/model-best run/model-best/out", "own folder"),
        ("run/model-best notes.txt", "it is a file"),
        ("run/model-best out --check notes.txt", "spacy convert"),
        ("run/model-best out --check cut.spacy", "damaged"),
        ("run/model-best out --check run", "holds no document"),
        ("run/model-best out --check none.spacy", "no file or folder"),
        ("run/model-best out --code none.py", "takes a .py file"),
    ],
)
def test_bad_arguments_are_named_before_any_work(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    spacy.blank("en").to_disk("run/model-best")
    (tmp_path / "notes.txt").write_text("mine")
    corpus.write(cut := tmp_path / "cut.spacy", spacy.blank("en").vocab)
    cut.write_bytes(cut.read_bytes()[:50])
    before = sorted(tmp_path.rglob("*"))
    assert export(*arguments.split()) == 1
    assert message in capsys.readouterr().err and sorted(tmp_path.rglob("*")) == before
