"""The latency of exported artifacts beside the live pipeline's."""

import argparse
import tempfile
from pathlib import Path

import keras
import numpy
import onnxruntime
import tensorflow as tf
from flax import nnx
from thinc.api import Model, Relu, Softmax, chain
from torch import nn

from thinc_shims import export, wrap
from thinc_shims.cli.digits import make_model

from .timing import interleaved, milliseconds, ratio


def mixed() -> Model:
    return chain(
        wrap(nn.Sequential(nn.Linear(256, 512), nn.GELU())),
        wrap(keras.layers.Dense(512, "relu")),
        wrap(nnx.Linear(512, 512, rngs=nnx.Rngs(0))),
        Relu(512, normalize=True),
        Softmax(10),
    )


def transformer() -> Model:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    head = keras.Sequential([keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(77)])
    return chain(wrap(nn.TransformerEncoder(layer, 2)), wrap(head))


WORKLOADS = {
    "demo": (make_model, (1, 8, 8), (1, 256)),
    "mixed": (mixed, (256,), (1, 256)),
    "transformer": (transformer, (32, 256), (1, 16)),
}


def measure(name: str, folder: Path, rounds: int) -> None:
    make, shape, batches = WORKLOADS[name]
    random = numpy.random.default_rng(0)
    example = random.random((2, *shape), "float32")
    model = make().initialize(example)
    (key,) = export(model, folder / f"{name}.onnx", example).user_inputs
    export(model, folder / name, example)
    options = onnxruntime.SessionOptions()
    # Its idle threads would spin through the other contenders' turns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(folder / f"{name}.onnx", options)
    loaded = tf.saved_model.load(str(folder / name))
    for batch in batches:
        X = random.random((batch, *shape), "float32")
        contenders = {
            "live": lambda X=X: model.predict(X),
            "onnx": lambda X=X: session.run(None, {key: X}),
            "saved": lambda X=X: loaded.serve(X).numpy(),
        }
        times = interleaved(contenders, rounds, 9)
        cells = [milliseconds(times, each) for each in contenders]
        cells += [ratio(times, each, "live") for each in ("onnx", "saved")]
        print(f"| {name} | {batch} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS, nargs="+", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    print("| Pipeline | Batch | Live | ONNX | SavedModel | ONNX / live | SavedModel / live |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.only:
            measure(name, Path(folder), args.rounds)


if __name__ == "__main__":
    main()
