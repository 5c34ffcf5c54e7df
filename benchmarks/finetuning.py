"""The example's three recipes beside plain PyTorch, the cost of groups, and sparse steps."""

import argparse
import importlib
import itertools
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import thinc.api
import torch

import thinc_shims

from .optimizer import layers
from .timing import interleaved, milliseconds, ratio
from .workloads import DECAY, RATE, Step

sys.path.append(str(Path(__file__).parents[1] / "examples"))
example = importlib.import_module("finetune_recipes")

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLASSES, BATCH = 77, (32, 16)  # These are Banking77's, with its mean count of word pieces.
TABLE, IDS = (500_000, 64), (32, 32)


def batch() -> tuple[dict[str, numpy.ndarray], numpy.ndarray]:
    generator = numpy.random.default_rng(0)
    ids = generator.integers(1000, 30_000, BATCH)
    X = {"input_ids": ids, "token_type_ids": ids * 0, "attention_mask": numpy.ones_like(ids)}
    return X, generator.integers(CLASSES, size=len(ids))


def our_run(recipe: str) -> tuple[Step, thinc_shims.Checkpoint]:
    settings = example.RECIPES[recipe]
    model = example.make_model(example.load_encoder(MODEL, recipe), CLASSES, recipe)
    optimizer, data = example.make_optimizer(settings.head_rate), batch()
    checkpoint = thinc_shims.Checkpoint(model=model, optimizer=optimizer)
    return lambda: example.update(model, optimizer, *data, settings.label_smoothing), checkpoint


def torch_step(recipe: str) -> Step:
    encoder, settings = example.load_encoder(MODEL, recipe).train(), example.RECIPES[recipe]
    width = encoder.config.hidden_size
    head = torch.nn.Sequential(
        torch.nn.LayerNorm(width), torch.nn.Dropout(0.1), torch.nn.Linear(width, CLASSES)
    )
    if recipe == "half":
        stack = encoder.encoder.layer
        for part in (encoder.embeddings, *stack[: len(stack) // 2]):
            part.requires_grad_(False)
    groups = [
        {
            "params": [x for x in part.parameters() if x.requires_grad and (x.ndim > 1) == decays],
            "lr": rate,
            "weight_decay": example.DECAY * decays,
        }
        for part, rate in ((encoder, settings.encoder_rate), (head, settings.head_rate))
        for decays in (True, False)
    ]
    trained = [weight for group in groups for weight in group["params"]]
    optimizer = torch.optim.AdamW([group for group in groups if group["params"]], fused=True)
    (X, truth), loss = batch(), torch.nn.CrossEntropyLoss(label_smoothing=settings.label_smoothing)

    def step() -> None:
        inputs = {name: torch.from_numpy(array) for name, array in X.items()}
        states, mask = encoder(**inputs).last_hidden_state, inputs["attention_mask"][..., None]
        logits = head((states * mask).sum(1) / mask.sum(1))
        loss(logits, torch.from_numpy(truth)).backward()
        torch.nn.utils.clip_grad_norm_(trained, example.MAX_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def peak_megabytes(recipe: str, is_ours: bool) -> float:
    """Return the peak memory of this process, which must be a new one, after 20 steps."""
    step = our_run(recipe)[0] if is_ours else torch_step(recipe)
    for _ in range(20):
        step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def recipes() -> None:
    peaks = {}
    # A child starts with its parent's peak, so these come before this process has a model.
    for case in itertools.product(example.RECIPES, (True, False)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peaks[case] = pool.apply(peak_megabytes, case)
    for recipe in example.RECIPES:
        step, checkpoint = our_run(recipe)
        times = interleaved({"ours": step, "torch": torch_step(recipe)}, rounds=21, calls=3)
        taken = f"{milliseconds(times, 'ours')} / {milliseconds(times, 'torch')}"
        print(f"{recipe}: our step over torch's: {ratio(times, 'ours', 'torch')}, {taken}")
        print(f"  peak memory: {peaks[recipe, True]:,.0f} MB / {peaks[recipe, False]:,.0f} MB")
        with tempfile.TemporaryDirectory() as folder:
            for frozen in (True, False):
                checkpoint.save(path := Path(folder, "checkpoint.h5"), frozen=frozen)
                print(f"  checkpoint with frozen={frozen}: {path.stat().st_size / 1e6:.1f} MB")


def finish_update(count: int, width: int, is_grouped: bool) -> Step:
    model = thinc_shims.wrap(layers(count, width))
    for index in range(count if is_grouped else 0):
        thinc_shims.param_group(model, f"{index}.*", lr_scale=0.9 ** (index % 4), L2=index % 2 / 50)
    optimizer = thinc.api.Adam(RATE, L2=DECAY, use_averages=False)
    pairs = [(x, torch.randn_like(x)) for x in model.shims[0].module.parameters()]

    def step() -> None:
        for weight, slope in pairs:
            weight.grad = slope
        model.finish_update(optimizer)

    return step


def groups() -> None:
    for count, width, calls in ((8, 1024, 10), (8, 64, 200)):
        steps = {x: finish_update(count, width, x == "groups") for x in ("groups", "none")}
        times = interleaved(steps, rounds=21, calls=calls)
        taken = f"{milliseconds(times, 'groups')} / {milliseconds(times, 'none')}"
        found = ratio(times, "groups", "none")
        print(
            f"finish_update on {count} tensors of {width}², in 4 groups over none: {found}, {taken}"
        )


def embedding(framework: str) -> Any:
    if framework == "torch":
        return torch.nn.Embedding(*TABLE, sparse=True)
    if framework == "keras":
        keras = importlib.import_module("keras")
        return keras.Sequential(
            [keras.Input((None,), dtype="int64"), keras.layers.Embedding(*TABLE)]
        )
    return importlib.import_module("paddle").nn.Embedding(*TABLE, sparse=True)


def id_batches() -> Iterator[numpy.ndarray]:
    return itertools.cycle(numpy.random.default_rng(0).integers(TABLE[0], size=(500, *IDS)))


def our_sparse_step(framework: str, use_averages: bool) -> Step:
    model = thinc_shims.param_group(thinc_shims.wrap(embedding(framework)), "*", sparse=True)
    optimizer, batches = thinc.api.Adam(RATE, use_averages=use_averages), id_batches()

    def step() -> None:
        Y, backprop = model.begin_update(next(batches))
        backprop(Y - 1)
        model.finish_update(optimizer)

    return step


def sparse_adam_step() -> Step:
    table, batches = embedding("torch"), id_batches()
    optimizer = torch.optim.SparseAdam(table.parameters(), RATE)

    def step() -> None:
        Y = table(torch.from_numpy(next(batches)))
        Y.backward(Y.detach() - 1)
        optimizer.step()
        optimizer.zero_grad()

    return step


def sparse() -> None:
    theirs = sparse_adam_step()
    # Paddle is last, because its import sets OMP_NUM_THREADS=1.
    for framework, use_averages in itertools.product(("torch", "keras", "paddle"), (False, True)):
        steps = {"ours": our_sparse_step(framework, use_averages), "SparseAdam": theirs}
        times = interleaved(steps, rounds=21, calls=20)
        taken = f"{milliseconds(times, 'ours')} / {milliseconds(times, 'SparseAdam')}"
        found, case = ratio(times, "ours", "SparseAdam"), "with" if use_averages else "without"
        print(f"{framework}, {case} averages: a sparse step over SparseAdam's: {found}, {taken}")


if __name__ == "__main__":
    parts = {"recipes": recipes, "groups": groups, "sparse": sparse}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()
