import contextlib
import errno
import io
import json
import os
import re
import shutil
import signal
import stat
from dataclasses import replace
from unittest import mock

import numpy
import pytest
import spacy
from spacy.cli.init_config import init_config
from spacy.cli.train import train as spacy_train
from spacy.language import Language
from spacy.tokens import DocBin
from thinc.api import Config

import thinc_shims as ts
from tests.checkpoint.runs import left_out
from tests.manual import ROOT
from tests.ranks import launch, run
from tests.reference import close
from thinc_shims import rng
from thinc_shims.spacy import batches, progress
from thinc_shims.spacy.output import Output

from .runs import CONFIG, pipelines, rows, train, write_corpus

pytestmark = pytest.mark.filterwarnings("error::UserWarning:thinc_shims")

STREAMED = ("--training.max_epochs", "-1")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("my data") / "tiny.spacy")


@pytest.fixture(scope="module")
def command(data):
    def arguments(output, *more):
        paths = ["--paths.train", data, f"--paths.dev={data}"]
        return [*map(str, [CONFIG, "-o", output, *paths, *more])]

    return arguments


def printed(function, *args, **kwargs):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return function(*args, **kwargs), output.getvalue()


@pytest.fixture(scope="module")
def whole(command, tmp_path_factory):
    """The folder and the table of a run that nothing interrupted."""
    folder = tmp_path_factory.mktemp("whole")
    code, output = printed(train, *command(folder))
    assert code == 0 and len(rows(output)) == 4
    return folder, rows(output)


@pytest.fixture(scope="module")
def stopped_once(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    code, output = printed(train, *command(folder), signals={7: [signal.SIGTERM]})
    assert code == 143 and "--resume" in output
    first, last = (progress.Progress.read(x) for x in sorted(folder.glob("checkpoints/*.h5")))
    assert (first.step, last.step, last.added_labels) == (5, 7, [["ner", "RARE"]])
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return shutil.copytree(stopped_once, tmp_path / "out")


def everything(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_shows_and_writes_what_spacy_train_does(whole, data, tmp_path):
    overrides = {"paths.train": data, "paths.dev": data}
    _, output = printed(spacy_train, CONFIG, tmp_path, overrides=overrides)
    assert rows(output) == whole[1]
    assert pipelines(tmp_path) == pipelines(whole[0])
    assert b"RARE" in pipelines(tmp_path)["model-last/ner/moves"]
    assert len(list(whole[0].glob("checkpoints/*.h5"))) == 2


def test_sigterm_and_ctrl_c_save_the_step_and_the_run_ends_as_if_whole(whole, stopped, command):
    handler = signal.getsignal(signal.SIGINT)
    code, first = printed(train, *command(stopped, "--resume"), signals={10: [signal.SIGINT]})
    assert code == 130 and "after step 7" in first
    code, second = printed(train, *command(stopped, "--resume"))
    assert code == 0 and "after step 10" in second and signal.getsignal(signal.SIGINT) is handler
    assert rows(first + second) == whole[1][2:]
    assert pipelines(stopped) == pipelines(whole[0])


def test_no_frozen_leaves_out_a_sourced_component_and_a_sparse_table_resumes(whole, data, tmp_path):
    config = Config().from_disk(CONFIG, interpolate=False)
    source = shutil.copytree(whole[0] / "model-last", tmp_path / "source")
    config["nlp"]["pipeline"] = ["tok2vec", "tagger"]
    tagger = config["components"]["tagger"]
    tagger["model"]["tok2vec"] = {"@architectures": "tests.sparse_table.v1"}
    config["components"] = {"tok2vec": {"source": str(source)}, "tagger": tagger}
    config["training"] |= {"frozen_components": ["tok2vec"], "max_steps": 6}
    config["paths"], config["initialize"] = {"train": data, "dev": data}, {}
    config.to_disk(tmp_path / "config.cfg", interpolate=False)
    first, second = ([tmp_path / "config.cfg", "-o", tmp_path / name] for name in "ab")
    assert train(*first) == 0
    assert train(*second, "--no-frozen", signals={3: [signal.SIGTERM]}) == 143
    assert train(*second, "--no-frozen", "--resume") == 0
    assert pipelines(tmp_path / "a") == pipelines(tmp_path / "b")
    for file in tmp_path.glob("b/checkpoints/*.h5"):
        names = [path.split("/")[2] for path in left_out(file)]
        assert names.count("tagger") == 2 and names.count("tok2vec") > 2
    # The score was taken with the averages, so it holds only if they are what was saved.
    nlp = spacy.load(tmp_path / "b/model-best")
    scores = nlp.evaluate(list(spacy.training.Corpus(data)(nlp)))
    assert scores["tag_acc"] == pytest.approx(nlp.meta["performance"]["tag_acc"])
    with source.joinpath("tok2vec/model").open("wb") as file:
        model = nlp.get_pipe("tok2vec").model
        next(x for x in model.walk() if "E" in x.param_names).get_param("E")[0] += 1
        file.write(model.to_bytes())
    assert train(*second, "--no-frozen", "--resume", "--training.max_steps", 8) == 1


def test_a_killed_process_resumes_in_another_with_the_same_result(whole, command, tmp_path):
    arguments = command(tmp_path, "--resume", "--checkpoint-every", 4)
    runs = json.dumps([[arguments, [[0, 11, signal.SIGKILL]]]])
    assert run([{}], "tests.spacy.runs", runs)[0][0] == -signal.SIGKILL
    code, output = printed(train, *arguments)
    assert code == 0 and "after step 8" in output and rows(output) == whole[1][2:]
    assert pipelines(tmp_path) == pipelines(whole[0])


@pytest.mark.parametrize("limit", [3, pytest.param(500, marks=pytest.mark.slow)])
def test_a_streamed_and_augmented_corpus_resumes(command, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(batches, "MAX_MARKS", limit)
    assert train(*command(tmp_path / "whole", *STREAMED)) == 0
    assert train(*command(tmp_path / "parts", *STREAMED, "--training.max_steps", 8)) == 0
    assert train(*command(tmp_path / "parts", *STREAMED, "--resume")) == 0
    first, second = (pipelines(tmp_path / name) for name in ("whole", "parts"))
    # Where the best model is from the shorter run, so is its max_steps.
    assert all(first[name] == second[name] for name in first if name != "model-best/config.cfg")
    marks = progress.Progress.read(max(tmp_path.glob("parts/checkpoints/*.h5"))).marks
    assert 3 <= len(marks["python"]) <= limit


def test_a_damaged_checkpoint_gives_way_to_the_one_before(whole, stopped, command):
    latest = max(stopped.glob("checkpoints/*.h5"))
    latest.write_bytes(latest.read_bytes()[:-100])
    with pytest.warns(UserWarning, match="damaged"):
        code, output = printed(train, *command(stopped, "--resume"))
    assert code == 0 and "after step 5" in output and pipelines(stopped) == pipelines(whole[0])


def test_a_finished_run_resumes_to_nothing_and_may_be_replaced(whole, command, tmp_path):
    folder = shutil.copytree(whole[0], tmp_path / "out")
    code, output = printed(train, *command(folder, "--resume"))
    assert code == 0 and not rows(output) and pipelines(folder) == pipelines(whole[0])
    assert train(*command(folder, "--training.max_steps", 1, "--keep-checkpoints", 5)) == 0
    assert sorted(x.stem[-5:] for x in folder.glob("checkpoints/*.h5")) == ["step0", "step1"]


@pytest.mark.parametrize("step", ["pipeline", "checkpoint"])
def test_a_full_disk_leaves_a_finished_run_whole(whole, command, tmp_path, monkeypatch, step):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder = shutil.copytree(whole[0], tmp_path / "out")
    before = everything(folder)
    monkeypatch.setattr(*((Language, "to_disk") if step == "pipeline" else (os, "fsync")), no_space)
    assert train(*command(folder, "--keep-checkpoints", 1)) == 1
    assert everything(folder) == before


def test_a_run_over_another_keeps_its_permissions_and_resumes_if_cut_short(
    whole, command, tmp_path, monkeypatch
):
    folder = shutil.copytree(whole[0], tmp_path / "out")
    for path in folder.rglob("*"):
        path.chmod(0o700)
    with monkeypatch.context() as patch:  # It ends after its first checkpoint, before any rename.
        patch.setattr("thinc_shims.storage.io._swap", mock.Mock(side_effect=KeyboardInterrupt))
        assert train(*command(folder)) == 130
    assert pipelines(folder) == pipelines(whole[0])
    assert train(*command(folder, "--resume", "--training.max_steps", 1)) == 0
    assert sorted(x.stem[-5:] for x in folder.glob("checkpoints/*.h5")) == ["step0", "step1"]
    weights = [pipelines(x)["model-best/tagger/model"] for x in (folder, whole[0])]
    assert weights[0] != weights[1]
    kept = [*folder.glob("model-*"), *folder.glob("model-*/**/*"), *folder.glob("*/*.h5")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in kept} == {0o700}


def test_a_folder_in_use_is_refused_and_no_lock_is_left(stopped, command, capsys):
    before = everything(stopped)
    with Output(stopped).opened(True, mock.Mock()):
        assert train(*command(stopped, "--resume")) == 1
    assert "in use by another" in capsys.readouterr().err and everything(stopped) == before


def test_a_step_that_no_run_reached_is_refused(stopped, command, capsys, monkeypatch):
    read = progress.Progress.read
    monkeypatch.setattr(progress.Progress, "read", lambda x: replace(read(x), step=10**12))
    assert train(*command(stopped, "--resume", "--training.max_steps", 0)) == 1
    assert "claims step 1000000000000" in capsys.readouterr().err


def test_a_second_ctrl_c_stops_at_once(stopped, command):
    assert train(*command(stopped, "--resume"), signals={9: [signal.SIGINT] * 2}) == 130
    assert max(stopped.glob("checkpoints/*.h5")).stem.endswith("step7")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], "hasn't finished. Pass --resume"),
        (["--resume", "--training.dropout", "0.5"], "training.dropout was 0.2"),
        (["--resume", "--training.max_steps", "3"], "now ends before step 7"),
        (["--resume", "--paths.train", "other.spacy"], "training data, or its order, has changed"),
        (["--resum"], "There is no option --resum"),
    ],
)
def test_a_mistake_is_named_and_loses_nothing(stopped, command, more, message, capsys, monkeypatch):
    monkeypatch.chdir(stopped.parent)
    write_corpus("other.spacy", reverse=True)
    before = everything(stopped)
    assert train(*command(stopped, *more)) == 1
    assert message in capsys.readouterr().err and everything(stopped) == before


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--paths.dev", "absent.spacy"], "corpora.dev is to be read from 'absent.spacy'"),
        (["--paths.dev", "null"], "corpora.dev has no path"),
        (["--paths.train", "words.conllu"], "spacy convert"),
        (["--paths.dev", "empty.spacy"], "corpora.dev has no examples"),
        (["--paths.dev", "cut"], "E1014"),
        (["--training.max_step", "3"], "Did you mean max_steps"),
        (["--training.eval_frequency", "0"], "eval_frequency must be 1 or more"),
        (["--training.optimizer", '{"@optimizers": "Adamm.v1"}'], "Adamm.v1"),
        (["--gpu-id", "99"], "Can't set the run up"),
        (["--code", "words.conllu"], "takes a .py file"),
    ],
)
def test_a_mistake_leaves_a_finished_run_alone(
    whole, command, more, message, capsys, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "words.conllu").write_text("1\tword")
    DocBin().to_disk("empty.spacy")
    (tmp_path / "cut").mkdir()
    write_corpus("cut/a.spacy")
    (tmp_path / "cut" / "b.spacy").touch()
    folder = shutil.copytree(whole[0], tmp_path / "out")
    before = everything(folder)
    assert train(*command(folder, *more)) == 1
    assert message in capsys.readouterr().err and everything(folder) == before


def test_a_config_as_editors_save_it_and_a_dropout_of_zero(command, tmp_path, capsys):
    config, (_, *rest) = tmp_path / "config.cfg", command(tmp_path / "out")
    rest += ["--training.max_steps", 1, "--training.dropout", 0]
    config.write_text(CONFIG.read_text(), "utf-8-sig", newline="\r\n")
    assert train(config, *rest) == 0
    config.write_text(CONFIG.read_text(), "utf-16")
    assert train(config, *rest) == 1 and "not UTF-8" in capsys.readouterr().err


def test_one_reader_may_make_all_the_corpora(data, tmp_path):
    corpus = spacy.training.Corpus(data)
    spacy.registry.readers("tests.both.v1", func=lambda: {"train": corpus, "dev": corpus})
    config = spacy.util.load_config(CONFIG)
    config["corpora"] = {"@readers": "tests.both.v1"}
    config.to_disk(tmp_path / "config.cfg", interpolate=False)
    assert train(tmp_path / "config.cfg", "--training.max_steps", 1) == 0


def test_there_must_be_something_to_resume(stopped, command, capsys):
    shutil.rmtree(stopped / "checkpoints")
    (stopped / "checkpoints").mkdir()
    assert train(*command(stopped, "--resume")) == 1
    (stopped / "checkpoints").rmdir()
    assert train(*command(stopped, "--resume")) == train(CONFIG, "--resume") == 1
    assert train("absent.cfg") == 1
    errors = capsys.readouterr().err
    assert all(x in errors for x in ("no checkpoints to resume", "--output", "no config file"))


def test_a_golden_run_of_version_1_resumes(whole, command, tmp_path):
    """The file is the last checkpoint of `stopped_once`. Never write it again."""
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(CONFIG.with_name("run1.h5"), tmp_path / "checkpoints" / "checkpoint-000001.h5")
    code, output = printed(train, *command(tmp_path, "--resume"))
    assert code == 0 and "after step 7" in output
    found, expected = ([row.split() for row in x] for x in (rows(output), whole[1][2:]))
    numpy.testing.assert_allclose(numpy.float64(found), numpy.float64(expected), 0.01, 0.02)


def test_a_run_of_a_newer_version_is_refused(stopped, command, capsys, monkeypatch):
    monkeypatch.setattr(progress, "VERSION", 0)
    assert train(*command(stopped, "--resume")) == 1
    assert "Upgrade" in capsys.readouterr().err


def test_no_output_folder_and_code_from_a_file(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "code.py").write_text("print('my code ran')")
    paths = ["--paths.train", data, "--paths.dev", data, "--training.max_steps", 1]
    code, output = printed(train, CONFIG, *paths, "-c", "code.py")
    assert code == 0 and "my code ran" in output and len(rows(output)) == 1
    assert not list(tmp_path.glob("model-*"))


@pytest.mark.slow
@pytest.mark.parametrize(("encoders", "size"), [("Keras Jax", 2), ("Paddle Torch", 2), ("", 1)])
def test_other_frameworks_and_a_stock_config_resume_in_new_processes(
    data, tmp_path, encoders, size
):
    config = tmp_path / "config.cfg"
    if encoders:
        names = iter(encoders.split())
        text = (ROOT / "examples" / "spacy" / "tagger_mixed.cfg").read_text()
        config.write_text(re.sub(r"\w+(?=CNN\.v1)", lambda _: next(names), text))
    else:
        init_config(pipeline=["tagger", "parser", "ner", "textcat"]).to_disk(config)
    common = [str(config), "--paths.train", data, "--paths.dev", data, "--resume"]
    common += ["--training.max_steps", "6", "--training.eval_frequency", "3"]
    common += ["--training.before_update", '{"@callbacks": "tests.interrupt.v1"}']
    whole, parts = ([*common, "-o", str(tmp_path / x)] for x in ("whole", "parts"))
    for runs in ([(parts, [[0, 2, signal.SIGTERM]]), (whole, [])], [(parts, [])]):
        results = launch(size, "tests.spacy.runs", json.dumps(runs), fresh=True)
        assert all(code == 0 and "exit code 0" in output for code, output in results), results
    assert "after step 2" in results[0][1]
    assert pipelines(tmp_path / "parts") == pipelines(tmp_path / "whole")


# Parsers have dropout of their own, and Adam makes whole steps of rounding errors near zero.
PLAIN = (
    *("--nlp.pipeline", '["tok2vec", "tagger"]'),
    *("--training.dropout", "0.0", "--training.max_steps", "5", "--training.optimizer"),
    '{"@optimizers": "SGD.v1", "learn_rate": 0.05}',
)


@pytest.fixture(scope="module")
def job(command, tmp_path_factory):
    """The folder of some runs on two ranks, and for each run the output of both ranks."""
    folder = tmp_path_factory.mktemp("ranks")
    write_corpus(folder / "0.spacy")
    write_corpus(folder / "1.spacy", reverse=True)
    runs = {
        "whole": (command(folder / "whole{rank}"), []),
        "stopped": (command(folder / "parts{rank}"), [[1, 7, signal.SIGTERM]]),
        "resumed": (command(folder / "parts{rank}", "--resume"), []),
        "plain": (command(folder / "plain", *PLAIN), []),
        "config": (command(folder / "no", "--training.seed", "{rank}"), []),
        "data": (command(folder / "no", "--paths.train", folder / "{rank}.spacy"), []),
    }
    results = launch(2, "tests.spacy.runs", json.dumps(list(runs.values())))
    assert all(code == 0 for code, _ in results), results
    outputs = zip(*(output.split("<end>") for _, output in results), strict=True)
    return folder, dict(zip(runs, outputs, strict=False))


@pytest.mark.processes
def test_two_ranks_stop_together_and_resume_exactly_from_the_files_of_the_first(job):
    folder, outputs = job
    assert all("exit code 143" in output for output in outputs["stopped"])
    assert pipelines(folder / "parts0") == pipelines(folder / "whole0")
    assert rows(outputs["stopped"][0] + outputs["resumed"][0]) == rows(outputs["whole"][0]) != []
    assert outputs["whole"][1].split() == ["exit", "code", "0"] and not list(folder.glob("*1/"))


def test_each_rank_has_its_own_dropout(job):
    latest = max(job[0].glob("whole0/checkpoints/*.h5"))
    (second,) = progress.Progress.read(latest).streams
    first = rng.get_process_state()  # Reading has restored that of rank 0.
    assert (first["numpy"]["state"]["key"] != second["process"]["numpy"]["state"]["key"]).any()


def test_two_ranks_match_one_process(job, command, tmp_path):
    _, output = printed(train, *command(tmp_path, *PLAIN))
    found, expected = (spacy.load(x / "model-last") for x in (job[0] / "plain", tmp_path))
    for name, component in expected.pipeline:
        weights = ts.parameters(found.get_pipe(name).model)
        for path, array in ts.parameters(component.model).items():
            close(weights[path], array, 1e-5)
    assert rows(job[1]["plain"][0]) == rows(output)


def test_ranks_with_other_settings_or_data_are_refused(job):
    assert all("training.seed is 0 on rank 0, but 1 on rank 1" in x for x in job[1]["config"])
    assert all("Rank 1 has read another batch" in x for x in job[1]["data"])


def test_a_run_of_two_ranks_goes_on_in_one_process(job, command, tmp_path):
    folder = shutil.copytree(job[0] / "whole0", tmp_path / "out")
    code, output = printed(train, *command(folder, "--resume", "--training.max_steps", 20))
    assert code == 0 and "had 2 ranks" in output and len(rows(output)) == 1
