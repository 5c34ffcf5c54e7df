"""What is done for other devices than the CPU, as far as it shows without one."""

import warnings

import numpy
import pytest
import torch
from thinc.api import Adam, Model, use_ops

import thinc_shims as ts
from tests.reference import in_new_process, random, train
from thinc_shims.frameworks.torch import tensors, trials


def test_after_prefer_gpu_on_apple_silicon_a_model_trains_on_the_cpu_with_one_warning():
    tensors._warn_of_mps.cache_clear()
    with use_ops("mps"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        models = [make(torch.nn.Linear(4, 3)) for make in (ts.wrap, ts.PyTorchWrapper)]
        for model in models:
            before = model.predict(random(5, 4))
            assert (train(model, Adam(0.1), 1).predict(random(5, 4)) != before).all()
        assert ts.xp2torch(numpy.ones(2, "f")).is_cpu
    assert ["run on the CPU" in str(each.message) for each in caught] == [True]


def test_a_trial_has_no_tf32_and_no_lookup_out_of_range():
    table = torch.nn.Embedding(3, 2)
    with trials.on_trial():
        assert not torch.backends.cudnn.allow_tf32
        with pytest.raises(ts.ShimError, match="must be 0 to 2"):
            table(torch.tensor([3]))
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_a_trial_follows_the_newer_flags_for_tf32():
    in_new_process("""
        import torch
        from thinc_shims.frameworks.torch import trials

        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        matmul.fp32_precision, cudnn.rnn.fp32_precision = "tf32", "ieee"
        flags = lambda: [each.fp32_precision for each in (matmul, cudnn.conv, cudnn.rnn)]
        with trials.on_trial():
            assert flags() == ["ieee"] * 3, flags()
        assert flags() == ["tf32", "tf32", "ieee"], flags()
    """)


def test_a_hosted_model_is_autocast_on_no_device():
    seen = []

    def forward(model, X, is_train):
        seen.append(torch.is_autocast_enabled("cuda"))
        return X, None

    torch.set_autocast_enabled("cuda", True)
    try:
        ts.as_torch(Model("probe", forward))(torch.ones(2, 4))
        assert seen == [False] and torch.is_autocast_enabled("cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)
