"""The config of an exported pipeline, in which no block makes a framework's model."""

from collections.abc import Iterator
from typing import Any

from thinc.api import Config

from thinc_shims.checkpoint.pipelines import models_of
from thinc_shims.errors import ShimError

from .foreign import Use
from .plan import Plan, naming

_FOREIGN = ("spacy-transformers.", "spacy-curated-transformers.")
_WRAPPERS = ("thinc_shims.TokenEncoder.", "thinc_shims.TextClassifier.", "thinc_shims.Wrapper.")
_TRANSFORMER = "thinc_shims.Transformer."

# What these options do is in the graph, or is of no use to a model that isn't trained.
_OF_WRAPPERS = ("args", "dropout", "mixed_precision", "grad_scaler", "jit_compile", "lr_scale")
_OF_TRANSFORMER = ("dropout", "mixed_precision", "frozen_layers", "lora_rank", "lora_alpha")


def _function(block: dict[str, Any]) -> str:
    return next((str(value) for key, value in block.items() if key.startswith("@")), "")


def _blocks(section: dict[str, Any], path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each block of a section with its path. The caller may change it meanwhile."""
    yield path, section
    for key, value in list(section.items()):
        if isinstance(value, dict):
            yield from _blocks(value, f"{path}.{key}")


def float32_overrides(config: Config) -> dict[str, bool]:
    """Return the overrides that turn mixed precision off."""
    blocks = _blocks(config.interpolate()["components"], "components")
    return {f"{path}.mixed_precision": False for path, x in blocks if x.get("mixed_precision")}


def served_config(nlp: Any, plan: Plan) -> Config:
    config, filled, models = nlp.config.copy(), nlp.config.interpolate(), models_of(nlp)
    for name in config:  # Variables that lead into the components may lose their targets.
        if name == "components" or "${components" in str(config[name]):
            config[name] = filled[name]
    for name, block in config["components"].items():
        if name in plan.shared:
            block.clear()
            block.update(factory="tok2vec", model=_encoder(models[name].get_dim("nO")))
        elif name in plan.listeners:
            _replace_uses(name, block, [_listener(x, models) for x in plan.listeners[name]])
        elif name in plan.inline:
            _replace_uses(name, block, [_inline(x) for x in plan.inline[name]])
        for _, each in _blocks(block, name):
            _empty(each)
    for name in (*plan.shared, *plan.dropped):
        config["initialize"]["components"].pop(name, None)
    for name in plan.dropped:
        _drop(config, name)
    _clear_training(config)
    return config


def _encoder(width: int) -> dict[str, Any]:
    return {"@architectures": "thinc_shims.OnnxTransformer.v1", "width": width}


def _inline(use: Use) -> dict[str, Any]:
    assert use.encoder is not None
    return _encoder(use.encoder.get_dim("nO"))


def _listener(use: Use, models: dict[str, Any]) -> dict[str, Any]:
    width = models[use.upstream].get_dim("nO")
    return {"@architectures": "spacy.Tok2VecListener.v1", "width": width, "upstream": use.upstream}


def _replace_uses(name: str, section: dict[str, Any], replacements: list[dict[str, Any]]) -> None:
    rest = iter(replacements)
    for _, block in _blocks(section, name):
        if _function(block).startswith(_FOREIGN):
            block.clear()
            block.update(next(rest, {}))
    if next(rest, None) is not None:
        with naming(name):
            raise ShimError("its architecture makes its own transformer, and no block names that.")


def _empty(block: dict[str, Any]) -> None:
    """Make one of our architectures leave a slot, which loading fills with the ONNX model."""
    is_wrapper = _function(block).startswith(_WRAPPERS)
    if is_wrapper:
        block["model"] = None
    if is_wrapper or _function(block).startswith(_TRANSFORMER):
        for key in _OF_WRAPPERS if is_wrapper else _OF_TRANSFORMER:
            block.pop(key, None)


def _drop(config: Config, name: str) -> None:
    del config["components"][name]
    lists = [(config["nlp"], key) for key in ("pipeline", "disabled")]
    lists += [(config["training"], f"{kind}_components") for kind in ("frozen", "annotating")]
    for section, key in lists:
        section[key] = [each for each in section.get(key, ()) if each != name]


def _clear_training(config: Config) -> None:
    """Remove the settings of training that need a framework."""
    for section in (config["system"], config["training"]):
        section["gpu_allocator"] = None
    for key, block in config["training"].items():
        if isinstance(block, dict) and _function(block).startswith(_FOREIGN):
            config["training"][key] = None
