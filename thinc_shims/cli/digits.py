"""The demo's model and training loop."""

import tempfile
import time
from pathlib import Path

import keras
import numpy
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from thinc.api import Adam, Model, Softmax, chain, to_categorical
from torch import nn
from tqdm import tqdm

from thinc_shims.exporting.archive import export
from thinc_shims.exporting.atomic import target_of
from thinc_shims.framework import require
from thinc_shims.layers.wrapper import wrap
from thinc_shims.rng import fix_random_seed

BATCH_SIZE = 32


def make_model() -> Model:
    features = nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3),
        nn.ReLU(),
        nn.Flatten(),
    )
    head = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dropout(0.3)])
    return chain(wrap(features), wrap(head), Softmax(10))


def run(epochs: int, seed: int, folder: Path | None = None) -> int:
    paths = [] if folder is None else _export_paths(folder)
    start = time.perf_counter()
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype("float32")
    train_X, test_X, train_y, test_y = train_test_split(
        images, digits.target, test_size=0.25, random_state=0, stratify=digits.target
    )
    train_Y = to_categorical(train_y, 10)

    fix_random_seed(seed)
    model = make_model().initialize(train_X[:BATCH_SIZE], train_Y[:BATCH_SIZE])
    optimizer = Adam(0.002)
    print(f"PyTorch convolutions >> Keras dense layer >> Thinc softmax, on {len(train_X)} digits")
    for _ in (progress := tqdm(range(epochs), unit="epoch")):
        loss = 0.0
        for X, truth in model.ops.multibatch(BATCH_SIZE, train_X, train_Y, shuffle=True):
            Y, backprop = model.begin_update(X)
            backprop((Y - truth) / len(X))
            model.finish_update(optimizer)
            loss -= numpy.log((Y * truth).sum(axis=1) + 1e-9).sum()
        progress.set_postfix(loss=f"{loss / len(train_X):.4f}")

    with tempfile.TemporaryDirectory() as scratch, model.use_params(optimizer.averages or {}):
        scores = model.predict(test_X)
        path = Path(scratch) / "digits.bin"
        model.to_disk(path)
        size, loaded = path.stat().st_size, make_model().from_disk(path)
    equal = numpy.array_equal(loaded.predict(test_X), scores)
    print(f"Accuracy on {len(test_X)} held-out digits: {(scores.argmax(1) == test_y).mean():.1%}")
    print(f"Saved {size:,} bytes and loaded them into a new model. Equal predictions: {equal}")
    with model.use_params(optimizer.averages or {}):
        agree = [_export(model, path, train_X[:BATCH_SIZE], test_X) for path in paths]
    print(f"Took {time.perf_counter() - start:.0f} s")
    return 0 if equal and all(agree) else 1


def _export_paths(folder: Path) -> list[Path]:
    """Check the packages and the folder, and return the paths to export to.

    This runs before training, so that a missing package or a bad folder costs no time.
    """
    for package in ("onnx", "onnxruntime", "onnxscript", "tf2onnx"):
        require(package)
    return [target_of(folder / "saved_model", True), target_of(folder / "digits.onnx", False)]


def _export(model: Model, path: Path, example: numpy.ndarray, images: numpy.ndarray) -> bool:
    """Export the model, and tell whether the artifact's own runtime predicts the same digits."""
    inputs = {export(model, path, example).user_inputs[0]: images}
    if path.is_file():
        (scores,) = require("onnxruntime").InferenceSession(path).run(None, inputs)
    else:
        loaded = require("tensorflow").saved_model.load(str(path))
        scores = loaded.serve(images).numpy()
    live = model.predict(images)
    same = int((scores.argmax(1) == live.argmax(1)).sum())
    print(
        f"Exported {path}. Same prediction for {same} of {len(images)} digits, "
        f"scores within {abs(scores - live).max():.0e}"
    )
    return same == len(images)
