import copy
import runpy

import numpy
import pytest
import torch
import transformers
from thinc.api import Adam

import thinc_shims as ts
from tests.manual import ROOT
from tests.reference import close, random

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "very"]


@pytest.fixture
def tokenizer():
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})


def bert(kind=transformers.BertModel, layers=1):
    sizes = {"hidden_size": 8, "num_hidden_layers": layers, "num_attention_heads": 2}
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return kind(transformers.BertConfig(vocab_size=8, intermediate_size=8, **sizes, **rates)).eval()


def test_a_tokenizers_arrays_go_in_and_a_model_output_comes_out(tokenizer):
    module, X = bert(), tokenizer(["very good", "bad"], padding=True, return_tensors="np")
    reference, model = copy.deepcopy(module), ts.wrap(module)
    expected = reference(**{key: torch.tensor(value) for key, value in X.items()})
    Y, backprop = model.begin_update(X)
    assert type(Y) is type(expected)
    close(Y.last_hidden_state, expected.last_hidden_state.detach().numpy())
    dY = random(*Y[0].shape)
    dX = backprop(type(Y)(last_hidden_state=dY))
    assert list(dX) == list(X) and not dX["input_ids"].any()
    expected.last_hidden_state.backward(torch.tensor(dY))
    gradients = ts.gradients(model)
    for name, weight in reference.named_parameters():
        close(
            gradients[name], (weight * 0 if weight.grad is None else weight.grad).detach().numpy()
        )
    model.finish_update(Adam(0.1, L2=0.1))
    assert torch.equal(module.pooler.dense.weight, reference.pooler.dense.weight)


def test_a_models_own_loss_trains_its_tied_weights():
    module, ids = bert(transformers.BertForMaskedLM), numpy.array([[2, 5, 6, 3]])
    model, optimizer, losses = ts.wrap(module), Adam(0.05), []
    for _ in range(20):
        Y, backprop = model.begin_update({"input_ids": ids, "labels": ids})
        backprop({"loss": 1.0})
        model.finish_update(optimizer)
        losses.append(Y.loss)
    assert losses[-1] < losses[0] / 2
    loaded = ts.wrap(bert(transformers.BertForMaskedLM)).from_bytes(model.to_bytes())
    close(loaded.predict(ids).logits, model.predict(ids).logits)


def test_sequences_of_ids_get_an_attention_mask():
    module, ids = bert(), numpy.array([[2], [5], [6], [3]])
    short, _ = ts.wrap_sequences(module).predict([ids[:2], ids])
    close(short, module(torch.tensor(ids[:2].T))[0][0].detach().numpy())


@pytest.fixture
def finetune(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return runpy.run_path(str(ROOT / "examples" / "finetune.py"))["main"]


def test_the_example_learns_from_a_csv_as_a_spreadsheet_saves_it(
    finetune, tokenizer, tmp_path, capsys
):
    bert().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    rows = "\ufeffText, Category\r\ngood,yes\r\n\r\n"
    rows += '"very, good",yes \r\nbad,no\r\nvery bad,no\r\n,\r\n'
    (path := tmp_path / "rows.csv").write_bytes(rows.encode())
    options = ["--model", tmp_path, "--epochs", 40, "--learn-rate", 0.02, "--output", tmp_path]
    finetune([str(each) for each in (path, path, *options)])
    assert "4 texts in 2 classes: 100.0%" in capsys.readouterr().out
    assert (tmp_path / "labels.txt").read_text() == "no\nyes\n"


@pytest.mark.parametrize(
    ("recipe", "unchanged"),
    [("full", []), ("half", ["embeddings.word", "layer.0."]), ("lora", ["embeddings.word"])],
)
def test_each_recipe_learns_and_its_encoder_loads_back(
    recipe, unchanged, tokenizer, tmp_path, monkeypatch, capsys
):
    monkeypatch.syspath_prepend(ROOT / "examples")
    main = runpy.run_path(str(ROOT / "examples" / "finetune_recipes.py"))["main"]
    (base := bert(layers=2)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (path := tmp_path / "rows.csv").write_text("text,category\ngood,yes\nbad,no\nvery bad,no\n")
    options = ["--model", tmp_path, "--recipe", recipe, "--output", tmp_path / "out"]
    model = main([str(each) for each in (path, path, "--epochs", 200, *options)])
    assert "3 texts in 2 classes: 100.0%" in capsys.readouterr().out

    tuned = transformers.AutoModel.from_pretrained(tmp_path / "out" / "encoder")
    X = tokenizer(["very good", "bad"], padding=True, return_tensors="pt")
    arrays = {name: tensor.numpy() for name, tensor in X.items()}
    live = model.layers[0].layers[0].predict(arrays).last_hidden_state
    close(tuned(**X).last_hidden_state.detach(), live)
    for name in ("embeddings.word", "layer.0.", "layer.1."):
        pairs = zip(base.named_parameters(), tuned.parameters(), strict=True)
        assert all(a.equal(b) for (path, a), b in pairs if name in path) == (name in unchanged)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text;category\ngood;yes\n", "--delimiter"),
        (b"text,category\ngood,very,yes\n", "line 2"),
        (b"text,category\ncaf\xe9,yes\n", "--encoding"),
        (b"text,category\n", "no rows"),
    ],
)
def test_the_example_names_what_is_wrong_with_a_csv(finetune, tmp_path, content, message):
    (path := tmp_path / "rows.csv").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        finetune([str(path), str(path)])
