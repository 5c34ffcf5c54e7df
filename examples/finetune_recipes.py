"""Fine-tune a BERT encoder on a CSV of texts and labels: in full, half frozen, or with LoRA."""

import argparse
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from finetune import batches, mean_of_tokens
from labelled_csv import Rows, add_csv_options, read_rows
from safetensors.numpy import save_file
from thinc.api import Dropout, LayerNorm, Linear, Model, chain, to_categorical, warmup_linear
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

import thinc_shims


class Recipe(NamedTuple):
    encoder_rate: float
    head_rate: float
    epochs: int
    label_smoothing: float = 0.0


DECAY, MAX_NORM = 0.01, 1.0
RECIPES = {
    "full": Recipe(2e-4, 1e-3, 3, label_smoothing=0.1),
    "half": Recipe(3e-4, 5e-3, 2),
    "lora": Recipe(2e-3, 5e-3, 2),
}


def load_encoder(name: str, recipe: str) -> Any:
    encoder = AutoModel.from_pretrained(name)
    if recipe != "lora":
        return encoder
    from peft import LoraConfig, get_peft_model

    adapters = LoraConfig(r=16, lora_alpha=32, target_modules=["query", "value", "dense"])
    return get_peft_model(encoder, adapters)  # This freezes all but the adapters.


def make_model(encoder: Any, classes: int, recipe: str) -> Model:
    width = encoder.config.hidden_size
    head = chain(LayerNorm(width), Dropout(0.1), Linear(classes, width)).initialize()
    wrapped = thinc_shims.wrap(
        encoder, lr_scale=RECIPES[recipe].encoder_rate / RECIPES[recipe].head_rate
    )
    model = chain(Model("mean", mean_of_tokens, layers=[wrapped]), head)
    thinc_shims.param_group(model, ["*.bias", "*LayerNorm*", "*/b", "*/G"], L2=0.0)
    if recipe == "half":
        lower = [f"*.layer.{index}.*" for index in range(encoder.config.num_hidden_layers // 2)]
        thinc_shims.freeze(model, ["*/embeddings.*", *lower])
    return model


def make_optimizer(rate: Any) -> Any:
    return thinc_shims.Adam(rate, L2=DECAY, grad_clip=0.0, use_averages=False)


def update(model: Model, optimizer: Any, X: Any, truth: numpy.ndarray, smoothing: float) -> None:
    logits, backprop = model.begin_update(X)
    wanted = to_categorical(truth, logits.shape[1], label_smoothing=smoothing)
    backprop((model.ops.softmax(logits) - wanted) / len(truth))
    thinc_shims.clip_grad_norm(model, MAX_NORM)
    model.finish_update(optimizer)
    optimizer.step_schedules()


def save_encoder(encoder: Any, folder: Path) -> None:
    """Write a folder that `AutoModel.from_pretrained` loads."""
    encoder = encoder.merge_and_unload() if hasattr(encoder, "peft_config") else encoder
    encoder.config.save_pretrained(folder)
    save_file(thinc_shims.state_dict(thinc_shims.wrap(encoder)), folder / "model.safetensors")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="the CSV to train on")
    parser.add_argument("test", type=Path, help="the CSV to score on")
    parser.add_argument("--recipe", choices=RECIPES, default="full")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, help="by default the recipe's")
    parser.add_argument("--output", type=Path, help="a folder for the checkpoint and the encoder")
    add_csv_options(parser)
    args = parser.parse_args(argv)
    if args.epochs is None:
        args.epochs = RECIPES[args.recipe].epochs
    if args.epochs <= 0:
        parser.error("--epochs must be above 0")
    return args


def main(argv: list[str] | None = None) -> Model:
    args = parse(argv)
    train, test = read_rows(args.train, args), read_rows(args.test, args)
    labels = {label: index for index, label in enumerate(sorted({label for _, label in train}))}
    if unknown := sorted({label for _, label in test} - set(labels)):
        sys.exit(f"{args.test} has labels that {args.train} lacks: {unknown[:5]}")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    if args.output:
        tokenizer.save_pretrained(args.output / "encoder")
        (args.output / "labels.txt").write_text("\n".join(labels) + "\n", "utf-8")

    def encode(batch: Rows) -> tuple[Any, Any]:
        texts = [text for text, _ in batch]
        X = tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="np")
        return X, numpy.array([labels[label] for _, label in batch])

    thinc_shims.fix_random_seed(0)
    model = make_model(encoder := load_encoder(args.model, args.recipe), len(labels), args.recipe)
    recipe, steps = RECIPES[args.recipe], args.epochs * math.ceil(len(train) / 32)
    optimizer = make_optimizer(warmup_linear(recipe.head_rate, steps // 10, steps))
    checkpoint = thinc_shims.Checkpoint(model=model, optimizer=optimizer)
    epochs = (batch for _ in range(args.epochs) for batch in batches(train, 32))
    for batch in tqdm(epochs, total=steps, unit="batch"):
        update(model, optimizer, *encode(batch), recipe.label_smoothing)

    encoded = map(encode, batches(test, 32))
    right = sum((model.predict(X).argmax(1) == truth).sum() for X, truth in encoded)
    print(f"Accuracy on {len(test):,} texts in {len(labels)} classes: {right / len(test):.1%}")
    if args.output:
        checkpoint.save(args.output / "checkpoint.h5", frozen=False)
        save_encoder(encoder, args.output / "encoder")
    return model


if __name__ == "__main__":
    main()
