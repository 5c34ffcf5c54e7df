"""Weights go to transformers and come back, by way of safetensors."""

import copy

import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import thinc_shims as ts

pytestmark = pytest.mark.filterwarnings("error:(state_dict|Rounded)")

IDS = torch.tensor([[1, 5, 7, 2]])


def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    return transformers.BertForMaskedLM(config).eval()


def gpt2():
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    return transformers.GPT2LMHeadModel(config).eval()


def is_same(first, second):
    return torch.equal(first(IDS).logits, second(IDS).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [bert, gpt2])
def test_files_go_to_from_pretrained_and_come_from_save_pretrained(make, dtype, tmp_path):
    source, target = make().to(dtype), make().to(dtype)
    source.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    theirs = load_file(file)
    assert not is_same(source, target)
    ts.load_state_dict(ts.wrap(target), theirs)
    assert is_same(source, target)

    other = make().to(dtype)
    file.unlink()
    save_file(ts.state_dict(ts.wrap(other)), file)
    loaded, report = type(other).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and is_same(loaded, other) and not other.training
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight


def test_a_match_picks_a_peft_adapter(tmp_path):
    peft, base = pytest.importorskip("peft"), bert()
    config = peft.LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False)
    source, target = (peft.get_peft_model(copy.deepcopy(base), config).eval() for _ in range(2))
    save_file(ts.state_dict(ts.wrap(source), "*lora_*"), tmp_path / "adapter")
    arrays = load_file(tmp_path / "adapter")
    assert {x.replace(".default", "") for x in arrays} == {*peft.get_peft_model_state_dict(source)}
    assert not is_same(source, target)
    missing, unexpected = ts.load_state_dict(ts.wrap(target), arrays, strict=False)
    assert is_same(source, target) and not unexpected
    assert missing == [path for path, x in target.named_parameters() if not x.requires_grad]
