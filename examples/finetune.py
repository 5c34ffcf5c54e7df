"""Fine-tune a Hugging Face encoder (PyTorch) under a Keras head, on a CSV of texts and labels."""

import argparse
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy
from labelled_csv import Rows, add_csv_options, read_rows
from thinc.api import Adam, Model, chain, to_categorical, warmup_linear
from tqdm import tqdm

import thinc_shims


def mean_of_tokens(layer: Model, X: dict, is_train: bool) -> tuple[Any, Callable]:
    """Average the encoder's last hidden states over the real tokens of each text."""
    output, backprop_encoder = layer.layers[0](X, is_train)
    mask = X["attention_mask"][:, :, None].astype("float32")
    share = mask / mask.sum(axis=1, keepdims=True)

    def backprop(dY: Any) -> Any:
        return backprop_encoder({"last_hidden_state": dY[:, None] * share})

    return (output.last_hidden_state * share).sum(axis=1), backprop


@thinc_shims.registry.export_rules.register("mean")
def export_mean_of_tokens(graph: Any, layer: Model, X: dict) -> Any:
    """The same in ONNX's operators, for both export formats."""
    states = graph.call(layer.layers[0], X)["last_hidden_state"]
    mask = graph.op("Unsqueeze", graph.op("CastLike", X["attention_mask"], states), [2])
    share = graph.op("Div", mask, graph.op("ReduceSum", mask, [1]))
    return graph.op("ReduceSum", graph.op("Mul", states, share), [1], keepdims=0)


def make_model(name: str, classes: int) -> Model:
    import keras
    from transformers import AutoModel

    encoder = thinc_shims.wrap(AutoModel.from_pretrained(name))
    head = keras.Sequential(
        [keras.layers.LayerNormalization(), keras.layers.Dropout(0.1), keras.layers.Dense(classes)]
    )
    return chain(Model("mean", mean_of_tokens, layers=[encoder]), thinc_shims.wrap(head))


def batches(rows: Rows, size: int) -> Iterator[Rows]:
    """Random batches of texts of about one length, which need little padding."""
    order = numpy.argsort([len(text) * numpy.random.uniform(0.8, 1.25) for text, _ in rows])
    for start in numpy.random.permutation(range(0, len(rows), size)):
        yield [rows[index] for index in order[start : start + size]]


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="the CSV to train on")
    parser.add_argument("test", type=Path, help="the CSV to score on")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    add_csv_options(parser)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--learn-rate", type=float, default=2e-4)
    parser.add_argument("--output", type=Path, help="a folder for model.bin and labels.txt")
    parser.add_argument("--export", type=Path, help="a folder for a SavedModel and an ONNX file")
    args = parser.parse_args(argv)
    if min(args.epochs, args.batch_size, args.learn_rate) <= 0:
        parser.error("--epochs, --batch-size and --learn-rate must be above 0")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    train, test = read_rows(args.train, args), read_rows(args.test, args)
    labels = {label: index for index, label in enumerate(sorted({label for _, label in train}))}
    if unknown := sorted({label for _, label in test} - set(labels)):
        sys.exit(f"{args.test} has labels that {args.train} lacks: {unknown[:5]}")
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)

    def encode(batch: Rows) -> tuple[Any, Any]:
        texts = [text for text, _ in batch]
        X = tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="np")
        return X, numpy.array([labels[label] for _, label in batch])

    thinc_shims.fix_random_seed(0)
    model = make_model(args.model, len(labels))
    steps = args.epochs * math.ceil(len(train) / args.batch_size)
    optimizer = Adam(warmup_linear(args.learn_rate, steps // 10, steps), use_averages=False)
    with tqdm(total=steps, unit="batch") as progress:
        for _ in range(args.epochs):
            for X, truth in map(encode, batches(train, args.batch_size)):
                logits, backprop = model.begin_update(X)
                scores = model.ops.softmax(logits)
                backprop((scores - to_categorical(truth, len(labels))) / len(truth))
                model.finish_update(optimizer)
                optimizer.step_schedules()
                loss = -numpy.log(scores[range(len(truth)), truth] + 1e-9).mean()
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
                progress.update()

    encoded = map(encode, batches(test, args.batch_size))
    right = sum((model.predict(X).argmax(1) == truth).sum() for X, truth in encoded)
    print(f"Accuracy on {len(test):,} texts in {len(labels)} classes: {right / len(test):.1%}")
    if args.output:
        model.to_disk(args.output / "model.bin")
        (args.output / "labels.txt").write_text("\n".join(labels) + "\n", "utf-8")
    if args.export:
        for name in ("saved_model", "model.onnx"):
            thinc_shims.export(model, args.export / name, encode(test[:4])[0])
        (args.export / "labels.txt").write_text("\n".join(labels) + "\n", "utf-8")


if __name__ == "__main__":
    main()
