"""A tagger on `thinc_shims.Transformer.v1` beside the same on spacy-transformers."""

import argparse
import functools
import itertools
import multiprocessing
import resource
from pathlib import Path

from spacy.language import Language
from transformers import AutoConfig

from . import taggers
from .taggers import RATES, annotate, limit_batches, read
from .timing import interleaved, ratio

BATCH, LIMITS = 128, (64, 128, 256, 512, 1024, 4096)


def peak_megabytes(folder: Path, kind: str, name: str, width: int, is_train: bool) -> float:
    """Return the peak memory of this process, which must be a new one."""
    nlp = taggers.make_tagger(kind, name, width, docs := read(folder, "dev"))
    if is_train:
        list(itertools.islice(taggers.updates(nlp, kind, docs), 20))
    else:
        if kind == "peer":
            limit_batches(nlp, 512)
        annotate(nlp, [doc.text for doc in read(folder, "test", 20)], BATCH)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def memory(folder: Path, name: str, width: int) -> None:
    for is_train, job in ((True, "training"), (False, "tagging long documents")):
        peaks = []
        for kind in RATES:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                peaks.append(pool.apply(peak_megabytes, (folder, kind, name, width, is_train)))
        print(f"Peak memory in {job}: {peaks[0]:,.0f} MB / {peaks[1]:,.0f} MB")


def train(pipelines: dict[str, Language], folder: Path, steps: int) -> None:
    """Let the two take turns on the same batches."""
    runs = [taggers.updates(nlp, kind, read(folder, "dev")) for kind, nlp in pipelines.items()]
    pairs = itertools.islice(zip(*runs, strict=True), steps)
    ours, peer = (steps / sum(each) for each in zip(*pairs, strict=True))
    print(f"Updates a second: {ours:.2f} / {peer:.2f}, or {ours / peer:.2f} times the peer's")


def tag(pipelines: dict[str, Language], folder: Path, sentences: int, share: float) -> None:
    texts = [doc.text for doc in read(folder, "test", sentences)]
    sample, texts = texts[:: max(int(8 / share**0.5), 1)], texts[: int(share * len(texts))]

    def trial(limit: int) -> float:
        limit_batches(pipelines["peer"], limit)
        return taggers.seconds(pipelines["peer"], sample, BATCH)

    limit_batches(pipelines["peer"], best := min(LIMITS, key=trial))
    runs = {x: functools.partial(annotate, nlp, texts, BATCH) for x, nlp in pipelines.items()}
    times = interleaved(runs, rounds=3, calls=1, settle=False)
    words = sum(len(pipelines["ours"].make_doc(text)) for text in texts)
    ours, peer = (words / sorted(times[kind])[1] for kind in RATES)
    print(
        f"Words a second, {sentences} sentences a document: {ours:,.0f} / {peer:,.0f}, or "
        f"{ratio(times, 'peer', 'ours')} times the peer's with max_batch_items={best}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=taggers.treebank, help="with the English Web Treebank")
    parser.add_argument("--model", default=taggers.MINILM)
    parser.add_argument("--quick", action="store_true", help="only the speeds, on less data")
    parser.add_argument("--output", type=Path, help="a folder for the two trained pipelines")
    args = parser.parse_args()
    width = AutoConfig.from_pretrained(args.model).hidden_size
    print(f"{args.model}: ours / spacy-transformers")
    if not args.quick:
        memory(args.folder, args.model, width)  # First, since a child starts with our peak.
    docs = read(args.folder, "dev")
    pipelines = {kind: taggers.make_tagger(kind, args.model, width, docs) for kind in RATES}
    train(pipelines, args.folder, 15 if args.quick else taggers.STEPS)
    for sentences in (1, 20):
        tag(pipelines, args.folder, sentences, 0.15 if args.quick else 1.0)
    for kind, nlp in pipelines.items():
        if not args.quick:
            scores = nlp.evaluate(taggers.examples(nlp, read(args.folder, "test")))
            print(f"Tag accuracy, {kind}: {100 * scores['tag_acc']:.2f}")
        if args.output:
            args.output.mkdir(parents=True, exist_ok=True)
            nlp.to_disk(args.output / kind)


if __name__ == "__main__":
    main()
