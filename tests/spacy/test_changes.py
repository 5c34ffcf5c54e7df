"""Resuming with a log, and under a changed config."""

import json
import shutil
import signal

import pytest
import spacy
import srsly
from spacy.cli.train import train as spacy_train
from thinc.api import Config

import thinc_shims as ts
from tests.reference import same
from thinc_shims.spacy.progress import Progress

from .runs import CONFIG, pipelines, train, write_corpus

STOP = {7: [signal.SIGTERM]}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    data = write_corpus(tmp_path_factory.mktemp("data") / "tiny.spacy")
    return {"paths.train": data, "paths.dev": data}


@pytest.fixture(scope="module")
def run(paths):
    def run(output, *more, config=CONFIG, signals=None):
        flags = [f"--{key}={value}" for key, value in paths.items()]
        return train(config, "-o", output, *flags, *more, signals=signals)

    return run


@pytest.fixture(scope="module")
def stopped_once(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    assert run(folder, signals=STOP) == 143
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return shutil.copytree(stopped_once, tmp_path / "out")


@pytest.fixture
def logging(tmp_path):
    """A config whose logger writes to the file that `paths.log` names."""
    config = Config().from_disk(CONFIG, interpolate=False)
    config["paths"]["log"] = None
    logger = {"@loggers": "spacy.ConsoleLogger.v3", "output_file": "${paths.log}"}
    config["training"]["logger"] = logger
    config.to_disk(tmp_path / "logging.cfg", interpolate=False)
    return tmp_path / "logging.cfg"


def test_the_log_of_a_resumed_run_is_that_of_spacy_train(run, paths, logging, tmp_path):
    spacy_train(logging, overrides=paths | {"paths.log": str(whole := tmp_path / "whole.jsonl")})
    log = tmp_path / "logs" / "log.jsonl"
    assert (
        run(tmp_path / "out", f"--paths.log={log}", "--resume", config=logging, signals=STOP) == 143
    )
    assert [row["step"] for row in srsly.read_jsonl(log)] == [0, 5]
    # A run that is killed leaves lines after its checkpoint, and perhaps half of one.
    log.write_text(whole.read_text()[:-9])
    assert run(tmp_path / "out", f"--paths.log={log}", "--resume", config=logging) == 0
    assert log.read_text() == whole.read_text()


@pytest.mark.parametrize("text", ["notes\n", json.dumps({"step": 50, "score": 0.5}) + "\n"])
def test_a_file_that_is_not_this_runs_log_is_left_alone(
    run, stopped, logging, tmp_path, text, capsys
):
    (log := tmp_path / "log.jsonl").write_text(text)
    assert (
        run(stopped, f"--paths.log={log}", "--resume", "--training.max_steps=10", config=logging)
        == 0
    )
    assert log.read_text() == text and "another run's log" in capsys.readouterr().out


def test_a_change_that_leaves_training_alone_is_named_and_resumes_exactly(run, stopped, capsys):
    exact = shutil.copytree(stopped, stopped.with_name("exact"))
    assert run(exact, "--resume") == 0
    assert run(stopped, "--resume", "--nlp.batch_size=3") == 1
    assert "--allow-changes" in capsys.readouterr().err
    assert run(stopped, "--resume", "--allow-changes", "--nlp.batch_size=3") == 0
    assert "nlp.batch_size was 1000, and now is 3" in capsys.readouterr().out
    found, expected = pipelines(stopped), pipelines(exact)
    assert {x.partition("/")[2] for x in found if found[x] != expected[x]} == {"config.cfg"}
    assert run(stopped, "--resume", "--nlp.batch_size=3", "--training.max_steps=16") == 0


def test_changed_settings_of_the_optimizer_and_of_components_take_effect(run, stopped, tmp_path):
    config = Config().from_disk(CONFIG, interpolate=False)
    config["training"]["optimizer"] |= {"learn_rate": 0.0, "L2": 0.0}
    config["components"]["tagger"]["label_smoothing"] = 0.2
    config.to_disk(changed := tmp_path / "changed.cfg", interpolate=False)
    other = shutil.copytree(stopped, tmp_path / "other")
    for folder, steps in ((stopped, 9), (other, 12)):
        flags = ["--resume", "--allow-changes", f"--training.max_steps={steps}"]
        assert run(folder, *flags, config=changed) == 0
    raw = []
    for folder in (stopped, other):
        nlp = spacy.load(folder / "model-last")
        assert nlp.get_pipe("tagger").cfg["label_smoothing"] == 0.2
        ts.Checkpoint(nlp=nlp).restore(max(folder.glob("checkpoints/*.h5")), strict=False)
        raw.append(ts.parameters(nlp.get_pipe("tok2vec").model))
    assert same(*raw)


@pytest.mark.parametrize(("frequency", "count"), [(2, 9), (10, 2)])
def test_the_best_score_outlasts_a_new_eval_frequency(run, stopped, frequency, count):
    before = Progress.read(max(stopped.glob("checkpoints/*.h5")))
    flags = ["--resume", f"--training.eval_frequency={frequency}"]
    assert run(stopped, *flags, "--allow-changes") == 0
    after = Progress.read(max(stopped.glob("checkpoints/*.h5")))
    assert len(after.scores) == count and max(before.scores) in after.scores
    assert run(stopped, *flags, "--training.max_steps=17") == 0


def test_other_data_is_allowed_and_another_model_is_not(run, stopped, tmp_path, capsys):
    before = pipelines(stopped)
    deeper = "--components.parser.model.hidden_width=6"
    assert run(stopped, "--resume", "--allow-changes", deeper) == 1
    assert "Can't restore" in capsys.readouterr().err and pipelines(stopped) == before
    data = write_corpus(tmp_path / "other.spacy", reverse=True)
    assert run(stopped, "--resume", "--allow-changes", f"--paths.train={data}") == 0
    assert "training data, or its order, has changed" in capsys.readouterr().out
    assert run(stopped, "--allow-changes") == 1
