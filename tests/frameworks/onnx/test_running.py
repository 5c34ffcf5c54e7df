import concurrent.futures

import numpy
import onnxruntime
import pytest
from thinc.api import Adam, Linear, chain, set_dropout_rate

import thinc_shims as ts
from tests.exporting.artifacts import FORMATS, assert_exports
from tests.reference import close, in_new_process, random, train
from thinc_shims import ShimError, wrap, wrap_sequences
from thinc_shims.frameworks.onnx import sessions

from .graphs import dense, encoder, parsed, saved

IDS = numpy.array([[1, 2, 3], [4, 5, 0]], "int32")
W, TABLE = random(4, 300), random(9, 3)


def test_a_path_or_a_proto_runs_and_one_output_is_an_array(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path, X = saved(dense(), tmp_path / "A model.ONNX"), random(5, 4)
    for given in (path, str(path), "~/A model.ONNX", dense()):
        layer = wrap(given).initialize(X)
        assert (layer.name, layer.get_dim("nI"), layer.get_dim("nO")) == ("onnx", 4, 300)
        close(layer.predict(X.astype("float64")[::-1]), X[::-1] @ W)
    assert layer.predict(X[:0]).shape == (0, 300) and ts.parameters(layer) == {}


def test_inputs_go_by_position_or_name_in_the_declared_types():
    layer, mask, types = wrap(encoder()), IDS > 0, numpy.ones((2, 3), "uint64")
    by_name = {"token_type_ids": types, "input_ids": IDS, "attention_mask": mask}
    for X in ((IDS, mask, types), by_name):
        hidden, seen = outputs = layer.predict(X)
        assert type(outputs) is tuple and (seen == IDS + 1).all()
        close(hidden, TABLE[(IDS + 1) * mask])
    assert ts.signature(layer, (IDS, mask, types)).user_inputs[1] == "attention_mask"


@pytest.mark.parametrize(
    "X, message",
    [
        ((IDS, IDS), "didn't get 'token_type_ids'"),
        ((IDS,) * 4, "got 4 arrays"),
        ({"ids": IDS}, "takes 'input_ids'.*not 'ids'"),
        ((IDS + 0.5, IDS, IDS), "'input_ids' has values that .* can't hold"),
        ((numpy.full((2, 3), 2**63, "uint64"), IDS, IDS), "exact only in the range"),
        ((IDS + 20, IDS * 0 + 1, IDS), "out of data bounds|out of range"),
        ((IDS[0], IDS, IDS), "(?s)failed on the input.*rank"),
    ],
)
def test_bad_inputs_are_named(X, message):
    with pytest.raises(ShimError, match=message):
        wrap(encoder()).predict(X)


def test_sequences_get_their_mask_and_a_head_behind_ids_trains():
    items = [numpy.array([1, 2, 3]), numpy.array([4])]
    for Y, ids in zip(wrap_sequences(encoder()).predict(items), items, strict=True):
        close(Y, TABLE[ids])
    text = "table (int64[N] ids) => (float[N, 3] Y) { Y = Gather(E, ids) }"
    model, ids = chain(wrap(parsed(text, E=TABLE)), Linear(2)), numpy.arange(3)
    model.initialize(ids)
    set_dropout_rate(model, 0.5)
    adam = Adam(0.05)
    for _ in range(300):
        Y, backprop = model.begin_update(ids)
        backprop(Y - TABLE[:3, :2])
        model.finish_update(adam)
    close(model.predict(ids), TABLE[:3, :2], 0.02)


def test_a_gradient_for_floats_is_refused_until_it_is_stopped():
    X = random(8, 4)
    with pytest.raises(ShimError, match="stop_gradient=True"):
        train(chain(wrap(dense()), Linear(3)).initialize(X), Adam(), X=X)
    model = chain(wrap(dense(), stop_gradient=True), head := Linear(3)).initialize(X)
    reference = train(head.copy(), Adam(0.01), 3, X=X @ W)
    close(train(model, Adam(0.01), 3, X=X).predict(X), reference.predict(X @ W), 1e-3)


@pytest.mark.parametrize(
    "option",
    [{"lr_scale": 0.1}, {"dropout": 0.1}, {"mixed_precision": True}, {"jit_compile": True}],
)
def test_a_setting_that_cannot_take_effect_is_refused(option):
    with pytest.raises(ShimError, match=next(iter(option))):
        wrap(dense(), **option)


@pytest.mark.parametrize("format", FORMATS)
def test_it_exports_with_the_head_behind_it(tmp_path, format):
    model = chain(wrap(dense(), stop_gradient=True), Linear(3)).initialize(random(2, 4))
    assert_exports(model, lambda rows, _: random(rows, 4), tmp_path, format)


def test_it_exports_over_sequences(tmp_path):
    def items(rows, steps):
        return [numpy.arange(max(steps - row, 1)) % 9 for row in range(rows)]

    assert_exports(wrap_sequences(encoder()), items, tmp_path, "onnx")


@pytest.mark.parametrize("limit", [1, 2])
def test_it_obeys_the_limit_on_threads(monkeypatch, limit):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", str(limit))
    session = wrap(dense()).shims[0].module.session._session
    assert session.get_session_options().intra_op_num_threads == limit


def test_threads_share_it():
    layer, batches = wrap(dense()), [random(40, 4, seed=seed) for seed in range(32)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for X, Y in zip(batches, pool.map(layer.predict, batches), strict=True):
            close(Y, X @ W)


def test_a_child_that_is_forked_after_first_use_runs_it_and_exits(tmp_path):
    code = """
        import gc, os, signal, sys, numpy, thinc_shims
        layer, X = thinc_shims.wrap(sys.argv[1]), numpy.ones((5000, 4), "float32")
        before = layer.predict(X)
        if (child := os.fork()) == 0:
            signal.alarm(20)
            is_same = numpy.allclose(layer.predict(X), before)
            del layer
            gc.collect()
            sys.exit(0 if is_same else 1)
        print(os.waitpid(child, 0)[1], (layer.predict(X) == before).all())
    """
    path = saved(dense(), tmp_path / "a.onnx")
    assert in_new_process(code, path, env={"OMP_NUM_THREADS": "2"}).endswith("0 True\n")


def test_a_gpu_that_is_absent_is_refused_and_the_model_goes_on(monkeypatch):
    layer, X = wrap(dense()), random(2, 4)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(ShimError, match="onnxruntime-gpu"):
        layer.shims[0].to_device("gpu", 1)
    close(layer.predict(X), X @ W)


@pytest.mark.parametrize("starts", [True, False])
def test_the_gpu_provider_is_asked_for_and_a_silent_fallback_is_refused(monkeypatch, starts):
    asked = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, graph, options, providers):
            asked.append(providers[0])
            super().__init__(graph, options, ["CPUExecutionProvider"])

        def get_providers(self):
            return ["CUDAExecutionProvider"] * starts

    shim = wrap(dense()).shims[0]
    monkeypatch.setattr(sessions, "has_gpu_provider", lambda: True)
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    if starts:
        shim.to_device("gpu", 1)
    else:
        with pytest.raises(ShimError, match="can't start CUDA on GPU 1"):
            shim.to_device("gpu", 1)
    assert asked == [("CUDAExecutionProvider", {"device_id": 1})]
    assert shim.backend.gpu_id == (1 if starts else None)


@pytest.mark.slow
def test_a_published_export_gives_what_transformers_does():
    import huggingface_hub
    import transformers

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat.", "It rains in Spain today."]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    expected = transformers.AutoModel.from_pretrained(name)(**inputs)[0].detach().numpy()
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    layer = wrap(None).from_bytes(wrap(path).to_bytes())
    close(layer.predict({key: x.numpy() for key, x in inputs.items()}), expected)
