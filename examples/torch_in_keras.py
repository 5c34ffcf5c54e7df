"""Train a PyTorch network, under a Keras head, with Keras's `fit` on TensorFlow."""

import argparse

import keras
import sklearn.datasets
import torch

from thinc_shims import as_keras, fix_random_seed, wrap

TRAINING_ROWS = 1400


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args(argv)
    fix_random_seed(0)
    X, y = sklearn.datasets.load_digits(return_X_y=True)
    X = (X.reshape(-1, 1, 8, 8) / 16).astype("float32")

    network = torch.nn.Sequential(
        torch.nn.Conv2d(1, 16, 3),
        torch.nn.BatchNorm2d(16),
        torch.nn.ReLU(),
        torch.nn.Flatten(),
        torch.nn.Dropout(0.2),
    )
    head = keras.layers.Dense(10, "softmax")
    model = keras.Sequential([keras.Input((1, 8, 8)), as_keras(wrap(network)), head])
    model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy")
    model.fit(X[:TRAINING_ROWS], y[:TRAINING_ROWS], batch_size=50, epochs=args.epochs, verbose=2)

    # The torch network itself now holds the trained weights.
    with torch.no_grad():
        features = network.eval()(torch.from_numpy(X[TRAINING_ROWS:])).numpy()
    accuracy = float((head(features).numpy().argmax(axis=1) == y[TRAINING_ROWS:]).mean())
    print(f"Held-out accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
