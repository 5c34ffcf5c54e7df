"""How the time of each public operation grows from 200 to 2,000 tensors. Linear growth is 10."""

import argparse
import copy
import gc
import pickle
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy
import thinc.api
from thinc.api import Model

import thinc_shims
from thinc_shims import Checkpoint, wrap

SIZES = (200, 2000)
X = numpy.ones((2, 4), "float32")


def torch_layers(count: int) -> list:
    import torch

    return [torch.nn.Linear(4, 4) for _ in range(count // 2)]


def torch_model(count: int) -> Model:
    import torch

    return wrap(torch.nn.Sequential(*torch_layers(count)))


def torch_chain(count: int) -> Model:
    return thinc.api.chain(*map(wrap, torch_layers(count)))


def paddle_model(count: int) -> Model:
    import paddle

    return wrap(paddle.nn.Sequential(*[paddle.nn.Linear(4, 4) for _ in range(count // 2)]))


def keras_model(count: int) -> Model:
    import keras

    # In blocks, since Keras can't build a chain of 1,000 layers within Python's recursion limit.
    blocks = [
        keras.Sequential([keras.layers.Dense(4) for _ in range(10)]) for _ in range(count // 20)
    ]
    return wrap(keras.Sequential([keras.Input((4,)), *blocks]))


def add_biases(biases: list, X):
    return X + sum(biases)


def jax_model(count: int) -> Model:
    return thinc_shims.JaxWrapper(add_biases, list(numpy.zeros((count, 4), "float32")))


MODELS = {
    "PyTorch": torch_model,
    "PyTorch, 2 tensors a wrapper": torch_chain,
    "Keras": keras_model,
    "JAX": jax_model,
    "Paddle": paddle_model,
}


def operations(model: Model, folder: Path) -> dict[str, Callable[[], object]]:
    optimizer = thinc_shims.Adam(1e-4, use_averages=True)
    checkpoint = Checkpoint(model=model, optimizer=optimizer)

    def step() -> None:
        model.begin_update(X)[1](X)
        model.finish_update(optimizer)

    def use_params() -> None:
        with model.use_params(optimizer.averages):
            pass

    def hosted_step() -> None:
        import torch

        host = thinc_shims.as_torch(model)
        host(torch.from_numpy(X)).sum().backward()
        torch.optim.SGD(host.parameters(), 1e-4).step()
        host.release()

    def grouped_step() -> None:
        thinc_shims.param_group(model, "*", lr_scale=0.5).begin_update(X)[1](X)
        thinc_shims.clip_grad_norm(model, 1e-3)
        model.finish_update(optimizer)
        thinc_shims.param_group(model, "*", lr_scale=1)

    step()
    data, arrays = model.to_bytes(), thinc_shims.state_dict(model)
    return {
        "a training step": step,
        "predict": lambda: model.predict(X),
        "initialize": lambda: model.initialize(X),
        "use_params": use_params,
        "parameters": lambda: (thinc_shims.parameters(model), thinc_shims.gradients(model)),
        "to_cpu": model.to_cpu,
        "copy": model.copy,
        "deepcopy": lambda: copy.deepcopy(model),
        "pickle": lambda: pickle.loads(pickle.dumps(model)),
        "to_bytes": model.to_bytes,
        "from_bytes": lambda: model.from_bytes(data),
        "state_dict": lambda: thinc_shims.state_dict(model),
        "load_state_dict": lambda: thinc_shims.load_state_dict(model, arrays),
        "Checkpoint.save": lambda: checkpoint.save(folder / "checkpoint"),
        "Checkpoint.restore": lambda: checkpoint.restore(folder / "checkpoint"),
        "DataParallel": lambda: thinc_shims.DataParallel(model).finish_update(optimizer),
        "signature": lambda: thinc_shims.signature(model, X),
        "hosting": hosted_step,
        "freeze": lambda: thinc_shims.unfreeze(thinc_shims.freeze(model)),
        "a step with groups and clipping": grouped_step,
    }


def seconds(run: Callable[[], object], before: Callable[[], object]) -> float:
    """Return the least time of two to five runs, each after `before`. The first may compile."""
    taken: list[float] = []
    while len(taken) < 2 or (len(taken) < 5 and sum(taken[1:]) < 1):
        _held = before()
        gc.collect()
        gc.freeze()  # A collection takes time for every object in the process.
        start = time.process_time()
        run()
        taken.append(time.process_time() - start)
    return min(taken)


def measure(model: Model, names: list[str]) -> dict[tuple[str, bool], float]:
    """Time each operation, without and with a pending backprop."""
    with tempfile.TemporaryDirectory() as folder:
        return {
            (name, is_pending): seconds(run, lambda p=is_pending: p and model.begin_update(X))
            for name, run in operations(model, Path(folder)).items()
            if not names or name in names
            for is_pending in (False, True)
        }


def main(models: list[str], names: list[str]) -> None:
    print("Model | Operation | With 2,000 tensors | Over 200 | The same with a pending backprop")
    for model in models:
        small, large = (measure(MODELS[model](size), names) for size in SIZES)
        for name in dict.fromkeys(name for name, _ in small):
            plain, pending = (large[name, each] / small[name, each] for each in (False, True))
            taken = f"{1000 * large[name, False]:,.0f} ms"
            print(f"{model} | {name} | {taken} | {plain:.1f} | {pending:.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--operations", nargs="+", default=[])
    arguments = parser.parse_args()
    main(arguments.models, arguments.operations)
