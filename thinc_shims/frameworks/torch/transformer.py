"""A Hugging Face encoder as one torch module, which a saved pipeline can rebuild offline."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModel, AutoTokenizer
from transformers.initialization import no_init_weights

from thinc_shims.errors import ShimError, listed
from thinc_shims.framework import passes_through, require
from thinc_shims.registry.recipes import register

# A saved file gives the config, so its sizes have limits. Thinc can't save more weights anyway.
MAX_LAYERS = 256
MAX_WEIGHTS = 2**30

# transformers would fetch and run the code that these name, as it would for some private keys.
_CODE_KEYS = ("auto_map", "custom_pipelines", "quantization_config")
_CODE_SUFFIX = "implementation"

# It gives a vector for a whole text, which isn't used. Some checkpoints lack it.
_POOLER = "pooler."


@register("thinc_shims.TransformerEncoder.v1")
class TransformerEncoder(nn.Module):
    """A map from the ids of word pieces to a vector of `width` for each.

    It is made without the transformer's weights, which are then loaded.
    """

    def __init__(self, config: str, width: int, lora: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.config = config
        self.transformer = _unloaded(config)
        hidden = self.transformer.config.hidden_size
        if width * hidden > MAX_WEIGHTS:
            raise ShimError(
                f"A width of {width:,} is too large: the limit is {MAX_WEIGHTS // hidden:,}."
            )
        if lora and lora["rank"] > hidden:
            raise ShimError(
                f"A LoRA rank of {lora['rank']:,} is too large: the model is {hidden} wide."
            )
        self.projection = nn.Identity() if width == hidden else nn.Linear(hidden, width)
        if lora is not None:
            self._add_adapters(**lora)
        # A step has several backward passes, each of which would fill and add a whole table.
        self.transformer.get_input_embeddings().sparse = True

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        outputs = self.transformer(input_ids=ids.long(), attention_mask=mask.long())
        return self.projection(outputs[0])

    def _add_adapters(self, rank: int, alpha: float, frozen_layers: int) -> None:
        peft = require("peft")
        upper = self._upper_layers(frozen_layers)
        inside = {id(x) for layer in upper for x in layer.modules() if isinstance(x, nn.Linear)}
        targets = [name for name, x in self.transformer.named_modules() if id(x) in inside]
        if not targets:
            raise ShimError("LoRA has no layer to adapt. Lower frozen_layers.")
        adapters = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets)
        peft.inject_adapter_in_model(adapters, self.transformer)  # This freezes all the rest.

    def _upper_layers(self, frozen_layers: int) -> list[nn.Module]:
        count = self.transformer.config.num_hidden_layers
        stacks = (x for x in self.transformer.modules() if isinstance(x, nn.ModuleList))
        stack = next((each for each in stacks if len(each) == count), None)
        if stack is None and frozen_layers:
            raise ShimError("frozen_layers can't take effect: the model has no list of layers.")
        if frozen_layers > count:
            raise ShimError(f"frozen_layers is {frozen_layers}, but the model has {count} layers.")
        return [self.transformer] if stack is None else list(stack)[frozen_layers:]

    def freeze_lower_layers(self, count: int) -> None:
        """Freeze all of the transformer but the layers above the first `count`.

        What all layers share, such as MPNet's position biases, would change the lower ones too.
        """
        upper = {id(x) for layer in self._upper_layers(count) for x in layer.parameters()}
        for weight in self.transformer.parameters():
            weight.requires_grad &= id(weight) in upper

    def max_pieces(self) -> int | None:
        """Return the length of the longest input, with its special pieces."""
        embeddings = getattr(self.transformer, "embeddings", None)
        table = getattr(embeddings, "position_embeddings", None)
        if isinstance(table, nn.Embedding) and table.padding_idx is not None:
            return table.num_embeddings - table.padding_idx - 1  # RoBERTa counts from there.
        return getattr(self.transformer.config, "max_position_embeddings", None)

    def merge_adapters(self) -> None:
        """Add the adapters to the weights for good. The module is then only fit to export."""
        _merge_adapters(self.transformer)

    def save_pretrained(self, folder: Path) -> None:
        """Write the transformer for `AutoModel`, with any adapters merged into its weights."""
        _merge_adapters(merged := copy.deepcopy(self.transformer))
        plain = _unloaded(self.config)
        plain.load_state_dict(merged.state_dict(), assign=True)
        plain.save_pretrained(folder)


def _merge_adapters(model: nn.Module) -> None:
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "get_base_layer"):
            layer.merge()
            model.set_submodule(name, layer.get_base_layer())


def _unloaded(text: str) -> Any:
    """Make the model that a config describes, from transformers' own classes alone."""
    settings = {
        key: value
        for key, value in json.loads(text).items()
        if key not in _CODE_KEYS and not key.startswith("_") and not key.endswith(_CODE_SUFFIX)
    }
    kind = settings.pop("model_type")
    if (default := type(AutoConfig.for_model(kind))).sub_configs:
        raise _no_encoder(kind)
    _check_counts(settings)
    config = default(**settings)
    if config.is_encoder_decoder or not hasattr(config, "vocab_size"):
        raise _no_encoder(kind)
    config.use_cache = False
    options = {"trust_remote_code": False, "dtype": torch.float32}
    with no_init_weights():
        with torch.device("meta"):
            outline = AutoModel.from_config(config, **options)
        if sum(x.numel() for x in (*outline.parameters(), *outline.buffers())) > MAX_WEIGHTS:
            raise ShimError(f"The model has over {MAX_WEIGHTS:,} weights, which is the limit.")
        return AutoModel.from_config(config, **options).train()


def _check_counts(settings: dict[str, Any]) -> None:
    """Refuse a count from which transformers would make too many objects."""
    settings.pop("num_labels", None)
    for key, value in settings.items():
        is_count = key.endswith(("layers", "layer", "groups", "group_num", "experts", "blocks"))
        if is_count and isinstance(value, int | float) and value > MAX_LAYERS:
            raise ShimError(f"The model has {key}={value}, and the limit is {MAX_LAYERS}.")


def _no_encoder(kind: str) -> ShimError:
    return ShimError(f"A model of the type {kind!r} is no plain text encoder, such as BERT.")


def fetch(
    name: str, revision: str | None, width: int, lora: dict[str, Any] | None
) -> tuple[TransformerEncoder, dict[str, bytes]]:
    """Load a pretrained model from the hub or a folder. Return it, and its tokenizer's files."""
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    try:
        pretrained, report = AutoModel.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **options
        )
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    except Exception as error:
        if passes_through(error):
            raise
        raise ShimError(
            f"Can't load {name!r}, which must be a model's name on the Hugging Face hub or a "
            f"folder that save_pretrained wrote: {error}"
        ) from error
    if missing := sorted(x for x in report["missing_keys"] if not x.startswith(_POOLER)):
        raise ShimError(f"{name!r} lacks the weights {listed(missing)}, which would be random.")
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ShimError(
            f"{name!r} has no tokenizer that the tokenizers library runs. Put its tokenizer.json "
            "beside the model."
        )
    encoder = TransformerEncoder(pretrained.config.to_json_string(use_diff=False), width, lora)
    weights = pretrained.state_dict()
    # A copy, since the pretrained weights may be mapped from their file.
    with torch.no_grad():
        for path, tensor in encoder.transformer.state_dict().items():
            if "lora_" not in path:
                tensor.copy_(weights[path.replace(".base_layer.", ".")])
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return encoder, {path.name: path.read_bytes() for path in Path(folder).glob("*.json")}
