import copy
import functools

import numpy
import peft
import torch
import transformers as T

from . import floats, ids

_SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_DECODER = {**_SMALL, "num_key_value_heads": 1, "use_cache": False}
_SEQ2SEQ = {
    "vocab_size": 50,
    "d_model": 16,
    "use_cache": False,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
}
_IMAGE = {**_SMALL, "image_size": 16, "patch_size": 8}


def text():
    mask = numpy.arange(7) < numpy.array([[7], [4]])
    return {"input_ids": ids(2, 7), "attention_mask": mask.astype("int64")}


def pairs():
    return {**text(), "decoder_input_ids": ids(2, 4)}


def images(size):
    return {"pixel_values": floats(2, 3, size, size)}


def bert():
    return T.BertForSequenceClassification(T.BertConfig(**_SMALL))


def gpt2():
    config = T.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    return T.GPT2LMHeadModel(config)


def t5():
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    return T.T5ForConditionalGeneration(T.T5Config(vocab_size=50, use_cache=False, **sizes))


def clip():
    config = T.CLIPConfig(text_config=_SMALL, vision_config=_IMAGE, projection_dim=8)
    return T.CLIPModel(config), {**text(), **images(16)}


def wav2vec2():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = T.Wav2Vec2Config(**_SMALL, **convolutions, **positions, mask_time_prob=0, layerdrop=0)
    return T.Wav2Vec2ForCTC(config), {"input_values": floats(2, 200)}


def whisper():
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = T.WhisperConfig(**_SEQ2SEQ, **tokens, num_mel_bins=8, max_source_positions=10)
    X = {"input_features": floats(2, 8, 20), "decoder_input_ids": ids(2, 4)}
    return T.WhisperForConditionalGeneration(config), X


def swin():
    sizes = {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2}
    return T.SwinForImageClassification(T.SwinConfig(image_size=16, **sizes)), images(16)


def segformer():
    stages = {"depths": [1, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2]}
    windows = {"sr_ratios": [2, 1], "patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2]}
    config = T.SegformerConfig(num_encoder_blocks=2, decoder_hidden_size=8, **stages, **windows)
    return T.SegformerForSemanticSegmentation(config), images(32)


def adapted(make, config, X):
    model = peft.get_peft_model(make(), config)
    for weight in model.parameters():  # An adapter starts as one that changes nothing.
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return model, X()


MODELS = {
    "BERT": lambda: (bert(), text()),
    "DeBERTa-v2": lambda: (
        T.DebertaV2Model(
            T.DebertaV2Config(
                **_SMALL, relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=4
            )
        ),
        text(),
    ),
    "ModernBERT": lambda: (
        T.ModernBertForMaskedLM(
            T.ModernBertConfig(
                **_SMALL | {"num_hidden_layers": 2}, pad_token_id=0, local_attention=4
            )
        ),
        text(),
    ),
    "GPT-2": lambda: (gpt2(), text()),
    "Llama in bfloat16": lambda: (T.LlamaForCausalLM(T.LlamaConfig(**_DECODER)).bfloat16(), text()),
    "Mixtral": lambda: (
        T.MixtralForCausalLM(T.MixtralConfig(**_DECODER, num_local_experts=4)),
        text(),
    ),
    "Mamba": lambda: (
        T.MambaForCausalLM(
            T.MambaConfig(vocab_size=50, hidden_size=8, num_hidden_layers=1, use_cache=False)
        ),
        text(),
    ),
    "T5": lambda: (t5(), pairs()),
    "BART": lambda: (T.BartForConditionalGeneration(T.BartConfig(**_SEQ2SEQ)), pairs()),
    "ViT": lambda: (T.ViTForImageClassification(T.ViTConfig(**_IMAGE)), images(16)),
    "DINOv2": lambda: (T.Dinov2Model(T.Dinov2Config(**_IMAGE)), images(24)),
    "Swin": swin,
    "SegFormer": segformer,
    "CLIP": clip,
    "wav2vec 2.0": wav2vec2,
    "Whisper": whisper,
    "BERT with LoRA": functools.partial(
        adapted, bert, peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_dropout=0.1), text
    ),
    "GPT-2 with prompt tuning": functools.partial(
        adapted, gpt2, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), text
    ),
    "T5 with IA3": functools.partial(adapted, t5, peft.IA3Config(task_type="SEQ_2_SEQ_LM"), pairs),
}


def reference(model, X):
    twin, inputs = copy.deepcopy(model), {name: torch.tensor(x) for name, x in X.items()}

    def gradients(dY):
        with torch.random.fork_rng():
            Y = twin.train()(**inputs)[0]
            Y.backward(torch.tensor(dY).to(Y.dtype))
        found = {path: x.grad for path, x in twin.named_parameters() if x.grad is not None}
        return {path: gradient.float().numpy() for path, gradient in found.items()}

    return twin.eval()(**inputs)[0].detach().float().numpy(), gradients
