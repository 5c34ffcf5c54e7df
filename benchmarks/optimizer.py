"""The optimizer's step alone, how the cost of training grows, and a stock spaCy pipeline."""

import argparse
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import numpy
import thinc.api
import torch

import thinc_shims

from .timing import extra_memory, interleaved, milliseconds, ratio
from .workloads import DECAY, RATE, Step, thinc_step


def layers(count: int, width: int) -> torch.nn.Module:
    return torch.nn.Sequential(*[torch.nn.Linear(width, width, bias=False) for _ in range(count)])


def step_alone(ops: thinc.api.Ops, finished: Callable[[Step], Step]) -> None:
    model = thinc_shims.wrap(layers(8, 1024))
    ours = list(model.shims[0].module.parameters())
    theirs = list(layers(8, 1024).to(ours[0].device).parameters())
    adam = thinc.api.Adam(RATE, L2=DECAY, use_averages=False)
    adamw = torch.optim.AdamW(theirs, RATE, weight_decay=DECAY, fused=True)
    slopes = [torch.randn_like(each) for each in ours]
    for weight in theirs:
        weight.grad = torch.randn_like(weight)
    arrays = [torch.randn(8 * 1024**2, device=ours[0].device) for _ in range(4)]

    def our_step() -> None:
        for weight, slope in zip(ours, slopes, strict=True):
            weight.grad = slope
        model.finish_update(adam)

    def torch_step() -> None:
        torch.nn.utils.clip_grad_norm_(theirs, 1.0, foreach=True)
        adamw.step()

    steps = {"ours": our_step, "torch": torch_step, "pass": lambda: [x.neg_() for x in arrays]}
    times = interleaved({name: finished(run) for name, run in steps.items()}, rounds=11, calls=10)
    print(f"8 M weights: ours {milliseconds(times, 'ours')}, torch {milliseconds(times, 'torch')}")
    print(f"  ours over torch's fused AdamW with clipping: {ratio(times, 'ours', 'torch')}")
    print(f"  one pass in place over four such arrays: {milliseconds(times, 'pass')}")


def growth(ops: thinc.api.Ops, finished: Callable[[Step], Step]) -> None:
    for sizes in ([(10, 1000), (100, 1000)], [(100, 64), (2000, 64)]):
        steps = {}
        for count, width in sizes:
            module = layers(count, width)
            for layer in module:  # Or a deep stack's values would shrink to slow denormals.
                torch.nn.init.eye_(layer.weight)
            X = ops.asarray(numpy.random.normal(size=(8, width)).astype("f"))
            steps[f"{count} tensors of {width}²"] = finished(
                thinc_step(thinc_shims.wrap(module), X)
            )
        times, (few, many) = interleaved(steps, rounds=5, calls=3), steps
        print(f"{many}: {milliseconds(times, many)}, over {few}: {ratio(times, many, few)}")


def memory() -> None:
    X, payload = numpy.ones((8, 4096), "f"), 4 * 4 * 4096**2
    makers: dict[str, Any] = {"torch": lambda: thinc_shims.wrap(layers(4, 4096))}
    if importlib.util.find_spec("jax"):
        params = [numpy.eye(4096, dtype="f")] * 4
        makers["JAX"] = lambda: thinc_shims.JaxWrapper(_apply, params)
    if importlib.util.find_spec("tensorflow"):
        makers["Keras"] = lambda: thinc_shims.wrap(_keras_layers(4, 4096))
    for name, make in makers.items():
        step = thinc_step(make(), X)
        for _ in range(2):
            step()
        # At rest it holds the weights and the moments, so one of the further copies is gradients.
        extra = extra_memory(lambda step=step: [step() for _ in range(3)]) / payload - 1
        print(f"{name}: {extra:.2f} copies of the weights beyond weights, gradients and moments")


def _apply(params: Any, X: Any) -> Any:
    for W in params:
        X = X @ W
    return X


def _keras_layers(count: int, width: int) -> Any:
    import keras

    return keras.Sequential([keras.layers.Dense(width, use_bias=False) for _ in range(count)])


def spacy_pipeline() -> None:
    import spacy
    from spacy.cli.init_config import init_config

    def update(optimizer: thinc.api.Optimizer) -> tuple[Step, Step]:
        config = init_config(pipeline=["tagger", "ner"])
        nlp, words = spacy.util.load_model_from_config(config, auto_fill=True), numpy.arange(4000)
        examples = []
        for chosen in numpy.random.default_rng(0).choice(words, (400, 20)):
            tokens = [f"w{number}" for number in chosen]
            labels = {"tags": [f"T{n % 17}" for n in chosen], "entities": ["U-X", *["O"] * 19]}
            doc = spacy.tokens.Doc(nlp.vocab, tokens)
            examples.append(spacy.training.Example.from_dict(doc, labels))
        nlp.initialize(lambda: examples)
        batches = itertools.cycle(spacy.util.minibatch(examples, 10))

        def finish() -> None:
            for _, component in nlp.pipeline:
                component.finish_update(optimizer)

        return lambda: nlp.update(next(batches), sgd=optimizer), finish

    ours, theirs = (update(x.Adam(1e-3, L2=0.01)) for x in (thinc_shims, thinc.api))
    for index, title in enumerate(["an update on 200 words", "its optimizer step"]):
        times = interleaved({"ours": ours[index], "Thinc": theirs[index]}, rounds=11, calls=5)
        taken = f"{milliseconds(times, 'ours')} / {milliseconds(times, 'Thinc')}"
        print(f"spaCy, {title}: our Adam over Thinc's: {ratio(times, 'ours', 'Thinc')}, {taken}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    on_gpu = parser.parse_args().device == "gpu" and thinc.api.require_gpu()

    def finished(run: Step) -> Step:
        return (lambda: (run(), torch.cuda.synchronize())) if on_gpu else run

    step_alone(thinc.api.get_current_ops(), finished)
    growth(thinc.api.get_current_ops(), finished)
    if not on_gpu:
        spacy_pipeline()
        memory()


if __name__ == "__main__":
    main()
