"""What spaCy does to a model, on an encoder in each framework."""

import pickle

import pytest
import spacy
import srsly
from spacy.cli.train import train
from spacy.training import Example
from thinc.api import Adam, Config, registry

import thinc_shims as ts
from tests.manual import ROOT
from tests.reference import close, random, same, slope
from thinc_shims.layers.windows import with_windows

from .corpus import TEXTS, examples

WIDTH = 16
EMBED = {
    "@architectures": "spacy.MultiHashEmbed.v2",
    "width": WIDTH,
    "attrs": ["NORM"],
    "rows": [200],
    "include_static_vectors": False,
}
LISTENER = {"@architectures": "spacy.Tok2VecListener.v1", "width": WIDTH, "upstream": "tok2vec"}


@pytest.fixture(params=["Torch", "Keras", "Jax", "Paddle"])
def around(request):
    name = f"thinc_shims.{request.param}CNN.v1"
    return {"model": name, "width": WIDTH, "args": {"width": WIDTH, "depth": 1}, "dropout": 0.0}


def pipeline(around, *names):
    def parser(state):
        sizes = {"hidden_width": 16, "maxout_pieces": 2, "use_upper": True}
        return {"@architectures": "spacy.TransitionBasedParser.v2", "state_type": state, **sizes}

    classifier = {"@architectures": "thinc_shims.TextClassifier.v1", **around}
    configs = {
        "tagger": {"model": {"@architectures": "spacy.Tagger.v2"}},
        "parser": {"model": parser("parser"), "min_action_freq": 1},
        "ner": {"model": parser("ner")},
        "textcat": {"model": {**classifier, "exclusive_classes": True}},
        "textcat_multilabel": {"model": {**classifier, "exclusive_classes": False}},
    }
    nlp = spacy.blank("en")
    encode = {"@architectures": "thinc_shims.TokenEncoder.v1", **around}
    model = {"@architectures": "spacy.Tok2Vec.v2", "embed": EMBED, "encode": encode}
    nlp.add_pipe("tok2vec", config={"model": model})
    for name in names:
        configs[name]["model"]["tok2vec"] = LISTENER
        nlp.add_pipe(name, config=configs[name])
    nlp.initialize(lambda: examples(nlp))
    return nlp


def update(nlp, steps, **options):
    optimizer, batch = Adam(0.02), examples(nlp)
    for _ in range(steps):
        nlp.update(batch, sgd=optimizer, **options)
    return nlp


def encoder(nlp):
    return ts.parameters(nlp.get_pipe("tok2vec").model.get_ref("encode"))


def annotations(nlp):
    return [doc.to_json() for doc in nlp.pipe(TEXTS)]


def test_components_learn_through_one_shared_encoder_and_survive_bytes_and_pickle(around):
    nlp = pipeline(around, "tagger", "parser", "ner", "textcat", "textcat_multilabel")
    before = encoder(nlp)
    scores = update(nlp, 40, drop=0.1).evaluate(examples(nlp))
    assert all((value != before[path]).any() for path, value in encoder(nlp).items())
    assert min(scores[key] for key in ("tag_acc", "dep_las", "ents_f", "cats_macro_f")) > 0.9
    loaded = spacy.util.load_model_from_config(nlp.config).from_bytes(nlp.to_bytes())
    # After an update, spaCy's listeners hold closures that only its own pickler takes.
    copies = [loaded, pickle.loads(pickle.dumps(loaded)), pickle.loads(srsly.pickle_dumps(nlp))]
    assert [annotations(each) for each in copies] == [annotations(nlp)] * 3


def test_listeners_are_replaced_and_training_resumes_and_rehearses(around):
    nlp = update(pipeline(around, "tagger"), 10)
    expected, shared = annotations(nlp), encoder(nlp)
    nlp.replace_listeners("tok2vec", "tagger", ["model.tok2vec"])
    nlp.remove_pipe("tok2vec")
    assert annotations(nlp) == expected

    def own():
        return ts.parameters(nlp.get_pipe("tagger").model.get_ref("tok2vec").layers[1])

    assert same(own(), shared)
    optimizer = nlp.resume_training()
    nlp.update([*examples(nlp), Example.from_dict(nlp.make_doc(""), {})], sgd=optimizer)
    updated = own()
    nlp.rehearse(examples(nlp), sgd=optimizer)
    assert not same(updated, shared) and not same(own(), updated)
    loaded = spacy.util.load_model_from_config(nlp.config).from_bytes(nlp.to_bytes())
    assert annotations(loaded) == annotations(nlp)


def test_spacys_dropout_reaches_a_model_only_if_it_opted_in(around):
    def has_dropout(dropout):
        nlp = update(pipeline(around | {"dropout": dropout}, "tagger"), 1, drop=0.5)
        layer, X = nlp.get_pipe("tok2vec").model.get_ref("encode"), [random(5, WIDTH)]
        return (layer.begin_update(X)[0][0] != layer.begin_update(X)[0][0]).any()

    assert has_dropout(0.0) and not has_dropout(None)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_sourced_encoder_trains_on_or_stays_frozen(around, frozen, paths, tmp_path):
    source = update(pipeline(around, "tagger"), 3)
    source.to_disk(tmp_path / "source")
    config = Config().from_disk(ROOT / "examples/spacy/tagger_torch.cfg", interpolate=False)
    config["components"]["tok2vec"] = {"source": str(tmp_path / "source")}
    config["components"]["tagger"]["model"]["tok2vec"] = LISTENER
    config["training"] |= {"max_steps": 6, "eval_frequency": 3, "accumulate_gradient": 3}
    if frozen:
        config["training"] |= {
            "frozen_components": ["tok2vec"],
            "annotating_components": ["tok2vec"],
        }
    config.to_disk(tmp_path / "config.cfg", interpolate=False)
    train(tmp_path / "config.cfg", tmp_path, overrides=paths)
    nlp = spacy.load(tmp_path / "model-last")
    assert same(encoder(nlp), encoder(source)) == frozen
    # The score was taken with the averages, so it holds only if they are what was saved.
    assert nlp.evaluate(examples(nlp))["tag_acc"] == pytest.approx(
        nlp.meta["performance"]["tag_acc"]
    )


def test_a_thinc_config_wraps_a_registered_model():
    import tests.kits.torch_kit  # noqa: F401

    config = '[model]\n@layers = "thinc_shims.Wrapper.v1"\nmodel = "tests.torch_net.v1"\n'
    model = registry.resolve(Config().from_str(config + "[model.args]\nwidth = 9"))["model"]
    assert model.predict(random(2, 4)).shape == (2, 3)
    assert ts.parameters(model)["first.weight"].shape == (9, 4)


@pytest.mark.parametrize("pooled", [False, True])
def test_gradients_pass_through_windows(pooled):
    from tests.kits import torch_kit

    def function(F, w, X, mask):
        total = F.tanh(X @ w.W).sum(1)
        return total if pooled else F.tanh(X @ w.W) + total[:, None]

    layer = ts.wrap_sequences(torch_kit.custom(function, "float64", W=random(2, 3)), nO=3)
    model, X, dY = with_windows(layer, 6, 2, pooled), random(11, 2), random(11, 3)
    (_, dX) = model.begin_update([X[:0], X])[1]([dY[:0], dY])
    direction = random(11, 2, seed=1)
    along = slope(lambda t: (model.predict([X + 1e4 * t * direction])[0] * dY).sum(), 0.0) / 1e4
    close((dX * direction).sum(), along, 0.01)
