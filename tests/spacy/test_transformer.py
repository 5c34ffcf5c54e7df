"""`thinc_shims.Transformer.v1` as a layer, beside transformers' own outputs and gradients."""

import itertools
import json
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy
import pytest
import spacy
import torch
from safetensors.numpy import load_file, save_file
from spacy.tokens import Doc
from thinc.api import SGD, Adam, NumpyOps, fix_random_seed
from transformers import AutoModel, AutoTokenizer

import thinc_shims as ts
from tests.reference import close, random, same
from thinc_shims.frameworks.torch.transformer import TransformerEncoder
from thinc_shims.spacy.pooling import Pooling
from thinc_shims.spacy.transformer import Transformer

from .tiny_models import FAMILIES, WIDTH, write_model

NLP = spacy.blank("en")
PLAIN = ["Ada likes tea, too.", "Bo", "Cy hates old maps"]
ODD = [
    "",
    " ",
    "\n\n",
    "Ada  likes\ttea \n",
    "😀 tea👩‍👩‍👧 \u200b \x00 naïve nai\u0308ve ﬁne …",
    "Bo cannot [SEP] <pad> </s> [PAD]",
    "tea " * 300,
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: write_model(family, tmp_path_factory.mktemp(family)) for family in FAMILIES}


@pytest.fixture(params=FAMILIES)
def folder(request, folders):
    return folders[request.param]


@pytest.fixture
def bert(folders):
    return folders["bert"]


def made(folder, width=WIDTH, **options):
    return Transformer(folder, width, **options).initialize()


def docs(texts):
    return [NLP.make_doc(text) for text in texts]


def update(model, optimizer, texts=PLAIN):
    Ys, backprop = model.begin_update(docs(texts))
    backprop([random(*Y.shape) for Y in Ys])
    model.finish_update(optimizer)


def at_home(folder, encoder, doc, pool=torch.mean):
    """Pool the pieces that lie in each token, from one pass of transformers over the text."""
    batch = AutoTokenizer.from_pretrained(folder)(doc.text, return_offsets_mapping=True)
    states = encoder(torch.tensor([batch["input_ids"]])).last_hidden_state[0]
    ends = torch.tensor([end for _, end in batch["offset_mapping"]])
    # A piece that is only the space before a token belongs to that token.
    starts = [0, *(token.idx + len(token) for token in doc)]
    inside = [(ends > start) & (ends <= end) for start, end in itertools.pairwise(starts)]
    return torch.stack([pool(states[chosen], 0) for chosen in inside])


POOLS = {"mean": torch.mean, "first": lambda rows, _: rows[0], "max": torch.amax}


@pytest.mark.parametrize("pooling", POOLS)
def test_outputs_and_gradients_are_those_of_transformers(folder, pooling):
    model = made(folder, pooling=pooling, dropout=0.0)
    encoder = AutoModel.from_pretrained(folder)
    Ys, backprop = model.begin_update(docs(PLAIN))
    dYs = [random(*Y.shape, seed=len(Y)) for Y in Ys]
    backprop(dYs)
    for doc, Y, dY, predicted in zip(docs(PLAIN), Ys, dYs, model.predict(docs(PLAIN)), strict=True):
        expected = at_home(folder, encoder, doc, POOLS[pooling])
        close(Y, expected.detach().numpy())
        close(predicted, Y)
        expected.backward(torch.tensor(dY))
    found = ts.gradients(model)
    for path, weight in encoder.named_parameters():
        expected = numpy.zeros(weight.shape) if weight.grad is None else weight.grad.numpy()
        close(found[f"0/transformer.{path}"], expected, 1e-3)


def test_odd_text_gives_finite_vectors_that_do_not_depend_on_the_batch(folder):
    model, batch = made(folder, 8), docs(ODD + PLAIN)
    Ys = model.predict(batch)
    for doc, Y in zip(batch, Ys, strict=True):
        assert Y.shape == (len(doc), 8) and Y.dtype == "float32" and numpy.isfinite(Y).all()
        close(model.predict([doc])[0], Y)
        assert all(row.any() for token, row in zip(doc, Y, strict=True) if token.is_alpha)
    before = ts.parameters(model)
    for texts in ([], [""]):
        update(model, Adam(0.1), texts)
    assert same(ts.parameters(model), before)
    update(model, Adam(0.1), ODD)
    assert all(numpy.isfinite(x).all() for x in ts.parameters(model).values())


def test_a_token_without_pieces_gets_zeros_even_after_a_projection(bert):
    for pooling in POOLS:
        (Y,) = made(bert, 8, pooling=pooling).predict(docs(["Ada \n \u200b tea"]))
        assert Y.any(axis=1).tolist() == [True, False, False, True]


def test_two_tokens_never_share_a_piece(bert):
    model = made(bert)
    joined, apart = model.predict(docs(["Bo cannot", "Bo can not"]))
    assert len(joined) == 3
    close(joined, apart)


def test_the_name_of_a_special_piece_is_text(bert):
    model = made(bert)
    close(*model.predict([Doc(NLP.vocab, ["Bo", word]) for word in ("[SEP]", "[ sep ]")]))


@pytest.mark.parametrize(("window", "stride"), [(8, 5), (8, 8), (7, 1), (None, None)])
def test_each_piece_comes_from_the_window_in_whose_middle_it_lies(bert, window, stride):
    doc = NLP.make_doc(" ".join(numpy.random.default_rng(0).choice([*"abcdehi"], 90)))
    model = made(bert, window=window, stride=stride, dropout=0.0)
    (Y,), backprop = model.begin_update([doc])
    backprop([dY := random(*Y.shape)])
    window, stride, encoder = window or 38, stride or 29, AutoModel.from_pretrained(bert)
    starts = range(0, len(doc) - window + stride, stride)
    windows = [at_home(bert, encoder, doc[start : start + window].as_doc()) for start in starts]
    numbers = ((numpy.arange(len(doc)) - (window - stride) // 2) // stride).clip(0, len(starts) - 1)
    expected = torch.stack([windows[n][i - starts[n]] for i, n in enumerate(numbers)])
    close(Y, expected.detach().numpy())
    expected.backward(torch.tensor(dY))
    path = "embeddings.word_embeddings.weight"
    close(ts.gradients(model)[f"0/transformer.{path}"], encoder.get_parameter(path).grad, 1e-3)


def test_all_of_a_token_of_800_pieces_counts_and_so_do_the_tokens_after_it(folder):
    model = made(folder)
    words = [["Bo", "a-" * 399 + end, "likes", "tea"] for end in ("b-", "1-")]
    first, second = model.predict([Doc(NLP.vocab, each) for each in words])
    assert first.any(axis=1).all() and abs(first[1] - second[1]).max() > 1e-4
    close(first[0], second[0])


def test_memory_does_not_grow_with_a_document_beyond_its_outputs(bert):
    model = made(bert, 512)

    def extra_memory(words):
        doc = Doc(NLP.vocab, ["tea", "likes"] * (words // 2))
        tracemalloc.start()
        try:
            size = model.predict([doc])[0].nbytes
            return tracemalloc.get_traced_memory()[1] - size, size
        finally:
            tracemalloc.stop()

    (short, _), (long, size) = extra_memory(15_000), extra_memory(60_000)
    assert long - short < 0.05 * size


def test_the_encoder_learns_at_its_own_rate_and_the_projection_at_the_optimizers(bert):
    model = Transformer(bert, 8, 0.1).from_bytes(made(bert, 8).to_bytes())
    Ys, backprop = model.begin_update(docs(PLAIN))
    backprop([random(*Y.shape) for Y in Ys])
    before, slopes = ts.parameters(model), ts.gradients(model)
    model.finish_update(SGD(0.5, L2=0.0, grad_clip=0.0))
    for path, value in ts.parameters(model).items():
        close(value, before[path] - (0.5 if "projection" in path else 0.05) * slopes[path])


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_only_the_upper_layers_or_their_adapters_learn_also_after_loading(folder, lora_rank):
    options = {"frozen_layers": 1, "lora_rank": lora_rank}
    model = Transformer(folder, 8, **options).from_bytes(made(folder, 8, **options).to_bytes())
    before, adam = ts.parameters(model), Adam(0.1)
    for _ in range(2):
        update(model, adam)
    changed = {path for path, x in ts.parameters(model).items() if (x != before[path]).any()}
    trained = {x for x in before if "layer.1." in x and ("lora_" in x) == bool(lora_rank)}
    assert trained and changed == trained | {"0/projection.weight", "0/projection.bias"}


def test_a_wholly_frozen_encoder_takes_steps(bert):
    model = made(bert, frozen_layers=2)
    before = ts.parameters(model)
    update(model, Adam(0.1))
    assert same(ts.parameters(model), before)


@pytest.mark.parametrize("precision", [True, "float16"])
def test_mixed_precision_is_near_full_precision(bert, precision):
    batch = docs([*PLAIN * 8, "tea " * 30])
    results = []
    for model in (made(bert, dropout=0.0, mixed_precision=x) for x in (False, precision)):
        Ys, backprop = model.begin_update(batch)
        backprop([random(*Y.shape) * 1e-4 for Y in Ys])
        table = ts.gradients(model)["0/transformer.embeddings.word_embeddings.weight"]
        results.append((numpy.concatenate(Ys), table))
        model.finish_update(Adam())
    for full, mixed in zip(*results, strict=True):
        assert mixed.dtype == "float32" and 0 < abs(full - mixed).max() < 0.1 * abs(full).max()


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_bytes_copies_pickles_and_checkpoints_need_no_source(folder, lora_rank, tmp_path):
    source = shutil.copytree(folder, tmp_path / "source")
    model, adam = made(source, 8, lora_rank=lora_rank), Adam(0.1)
    update(model, adam)
    shutil.rmtree(source)
    ts.Checkpoint(model=model, optimizer=adam).save(tmp_path / "run.h5")
    ts.Checkpoint(model=(restored := Transformer(source, 8)), optimizer=Adam()).restore(
        tmp_path / "run.h5"
    )
    loaded = Transformer(source, 8).from_bytes(model.to_bytes()).initialize()
    for other in (restored, loaded, model.copy(), pickle.loads(pickle.dumps(model))):
        assert (other.predict(docs(PLAIN))[0] == model.predict(docs(PLAIN))[0]).all()


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_tuned_encoder_goes_back_to_transformers(folder, lora_rank, tmp_path):
    fix_random_seed(0)
    tuned = made(folder, lr_scale=1.0, lora_rank=lora_rank)
    update(tuned, Adam(0.02))
    model = Transformer(folder, WIDTH).from_bytes(tuned.to_bytes())
    model.attrs["save_pretrained"](model, tmp_path / "tuned")
    encoder, report = AutoModel.from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not any(report.values())
    (doc,) = docs(PLAIN[:1])
    close(at_home(tmp_path / "tuned", encoder, doc).detach().numpy(), tuned.predict([doc])[0])
    assert same(ts.parameters(model), ts.parameters(tuned))
    assert abs(made(folder).predict([doc])[0] - tuned.predict([doc])[0]).max() > 0.01


def test_no_code_runs_from_a_folder_or_a_saved_config(bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    made(folder)
    config |= {"_name_or_path": str(folder), "attn_implementation": "unknown"}
    config["_attn_implementation_internal"] = "unknown"
    kept = TransformerEncoder(json.dumps(config), WIDTH).transformer.config
    assert kept._attn_implementation == "sdpa" and not hasattr(kept, "auto_map")
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(ts.ShimError, match="Can't load"):
        made(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("size", ["num_hidden_layers", "vocab_size", "max_position_embeddings"])
def test_a_saved_config_cannot_demand_a_huge_model(bert, size):
    config = json.loads(Path(bert, "config.json").read_text()) | {size: 10**9}
    with pytest.raises(ts.ShimError, match="limit"):
        TransformerEncoder(json.dumps(config), WIDTH)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 39}, "window is 39.*at most 38"),
        ({"window": 8, "stride": 9}, "stride is 9"),
        ({"stride": 0}, "stride must be an integer from 1"),
        ({"pooling": "sum"}, "pooling must be one of"),
        ({"frozen_layers": 3}, "has 2 layers"),
        ({"frozen_layers": 2, "lora_rank": 2}, "no layer to adapt"),
        ({"lora_alpha": 8}, "needs a lora_rank"),
        ({"lr_scale": -1}, "lr_scale"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(bert, options, message):
    with pytest.raises(ts.ShimError, match=message):
        made(bert, **options)


def test_an_incomplete_folder_is_refused(bert, tmp_path):
    with pytest.raises(ts.ShimError, match=r"nlp\.initialize"):
        Transformer(bert, WIDTH).predict(docs(PLAIN))
    with pytest.raises(ts.ShimError, match="folder that save_pretrained wrote"):
        made(tmp_path)
    folder = shutil.copytree(bert, tmp_path / "model", ignore=shutil.ignore_patterns("tok*"))
    with pytest.raises(ts.ShimError, match="tokenizer"):
        made(folder)
    weights = load_file(folder / "model.safetensors")
    del weights["encoder.layer.1.output.dense.weight"]
    save_file(weights, folder / "less.safetensors")
    (folder / "less.safetensors").replace(folder / "model.safetensors")
    with pytest.raises(ts.ShimError, match=r"lacks the weights.*layer\.1\.output"):
        made(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "width", "most"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 384, 510),
        ("distilbert/distilbert-base-uncased", 768, 510),
        ("FacebookAI/roberta-base", 768, 510),
        ("FacebookAI/xlm-roberta-base", 768, 510),
        ("sentence-transformers/all-mpnet-base-v2", 768, 510),
    ],
)
def test_a_real_model_gives_its_own_outputs_and_takes_odd_text(name, width, most):
    model, encoder = made(name, width, window=most), AutoModel.from_pretrained(name)
    texts = ["The unbelievably quick fox, aged 12, left Zürich.", "Hello"]
    for doc, Y in zip(docs(texts), model.predict(docs(texts)), strict=True):
        close(Y, at_home(name, encoder, doc).detach().numpy(), 1e-3)
    batch = [*docs(ODD), Doc(NLP.vocab, ["Bo", "a-" * 400, "tea"])]
    for doc, Y in zip(batch, model.predict(batch), strict=True):
        close(model.predict([doc])[0], Y, 1e-3)
        assert all(row.any() for token, row in zip(doc, Y, strict=True) if token.is_alpha)
    update(model, SGD(1e-3, use_averages=False))


def test_pieces_that_tie_for_the_maximum_share_its_gradient():
    tokens, rows = numpy.array([0, 0, 0, 2]), numpy.float32([[1, 3], [1, 2], [0, 3], [5, 5]])
    pooling, d_vectors = Pooling(NumpyOps(), "max", tokens, (3, 2)), random(3, 2)
    pooling.add(numpy.arange(4), rows)
    leaf = torch.tensor(rows, requires_grad=True)
    torch.stack([leaf[:3].amax(0), leaf[3]]).backward(torch.tensor(d_vectors[[0, 2]]))
    close(pooling.backprop_to(numpy.arange(4), rows)(d_vectors), leaf.grad.numpy())
