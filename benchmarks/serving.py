"""Pipelines that `thinc-shims export` wrote, in float32 and in int8, beside the live ones."""

import argparse
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import spacy
from spacy.language import Language
from spacy.tokens import Doc
from spacy.training import Example

from thinc_shims import cli
from thinc_shims.serving.scoring import megabytes

from . import taggers
from .timing import interleaved, ratio

FORMS = {"float32": [], "int8": ["--int8"]}
BATCH_SIZES, LIMITS = (1, 4, 16, 64, 256), (128, 256, 512)

# A new process loads the pipeline and says when it has tagged a text. Then it reads others.
_START = """
import re, sys, spacy
nlp = spacy.load(sys.argv[1])
nlp("A first text.")
print(flush=True)
for _ in nlp.pipe(sys.argv[2:]): pass
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def cold_start(path: Path, texts: Sequence[str], python: str) -> str:
    start = time.perf_counter()
    with subprocess.Popen([python, "-c", _START, path, *texts], stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        child.stdout.readline()
        seconds = time.perf_counter() - start
        peak = int(child.stdout.read()) * 1024 / 1e6
    return f"first document after {seconds:.1f} s, peak memory {peak:,.0f} MB"


def best_batch_size(nlp: Language, texts: Sequence[str], sizes: Sequence[int]) -> int:
    """Find the fastest setting. spacy-transformers cuts each batch again, by a limit of its own."""
    if not any(meta.factory == "transformer" for meta in map(nlp.get_pipe_meta, nlp.pipe_names)):
        return min(sizes, key=lambda size: taggers.seconds(nlp, texts, size))

    def trial(limit: int) -> float:
        taggers.limit_batches(nlp, limit)
        return taggers.seconds(nlp, texts, max(BATCH_SIZES))

    taggers.limit_batches(nlp, min(LIMITS, key=trial))
    return max(BATCH_SIZES)


def speeds(pipelines: dict[str, Language], texts: Sequence[str], sizes: Sequence[int]) -> None:
    """The live pipeline has its best batch size, and the exports have the one in their config."""
    taggers.annotate(pipelines["live"], texts[:1], 1)
    best = best_batch_size(pipelines["live"], texts[: max(len(texts) // 2, 1)], sizes)
    runs = {
        form: functools.partial(taggers.annotate, nlp, texts, nlp.batch_size)
        for form, nlp in pipelines.items()
    }
    runs["live"] = functools.partial(taggers.annotate, pipelines["live"], texts, best)
    times = interleaved(runs, rounds=3, calls=1, settle=False, warm_up=False)
    words = sum(len(pipelines["live"].make_doc(text)) for text in texts)
    for form in pipelines:
        how = f"batch size {best}" if form == "live" else f"{ratio(times, 'live', form)} times live"
        print(f"    {form}: {words / statistics.median(times[form]):,.0f} words a second, {how}")


def agreement(first: Sequence[Doc], second: Sequence[Doc]) -> str:
    pairs = [pair for docs in zip(first, second, strict=True) for pair in zip(*docs, strict=True)]
    shares = {"tags": statistics.mean(a.tag == b.tag for a, b in pairs)}
    if first[0].has_annotation("DEP"):
        shares["heads"] = statistics.mean(a.head.i == b.head.i for a, b in pairs)
    ours, theirs = (
        {(i, x.start, x.end, x.label) for i, doc in enumerate(docs) for x in doc.ents}
        for docs in (first, second)
    )
    if ours:
        shares["entities (F)"] = 2 * len(ours & theirs) / (len(ours) + len(theirs))
    return ", ".join(f"{name} {share:.2%}" for name, share in shares.items())


def accuracies(pipelines: dict[str, Language], gold: Sequence[Doc]) -> None:
    texts, found = [doc.text for doc in gold], {}
    for form, nlp in pipelines.items():
        found[form] = docs = list(nlp.pipe(texts, batch_size=8 if form == "live" else None))
        score = nlp.get_pipe("tagger").score(list(map(Example, docs, gold)))["tag_acc"]
        same = "" if form == "live" else f"; as live: {agreement(found['live'], docs)}"
        print(f"    {form}: {score:.2%} of tags are right{same}")
    alone = [pipelines["int8"](text) for text in texts[:200]]
    print(
        f"    int8, one document at a time, as in a batch: {agreement(alone, found['int8'][:200])}"
    )


def compare(source: Path, args: argparse.Namespace, share: float) -> None:
    """Export a pipeline and measure it. `share` of the test set is timed."""
    paths = {"live": source} | {form: args.work / f"{source.name}-{form}" for form in FORMS}
    for form, flags in FORMS.items():
        if not paths[form].exists() and cli.main(["export", str(source), str(paths[form]), *flags]):
            sys.exit(1)
    sentences, documents = (taggers.read(args.folder, "test", count) for count in (1, 20))
    step, pipelines = round(1 / share), {form: spacy.load(path) for form, path in paths.items()}
    print(source.name)
    if "speed" in args.parts:
        print("  One sentence a document")
        speeds(pipelines, [doc.text for doc in sentences[::step]], BATCH_SIZES)
        print("  20 sentences a document")
        speeds(pipelines, [doc.text for doc in documents[::step]], BATCH_SIZES[:3])
    if "accuracy" in args.parts:
        print("  Accuracy, one sentence a document")
        accuracies(pipelines, sentences)
    for form, path in paths.items() if "start" in args.parts else ():
        python = sys.executable if form == "live" else args.serve_python
        start = cold_start(path, [doc.text for doc in sentences[:64]], python)
        print(f"  {form}: {megabytes(path):,.0f} MB on disk, {start}")


def main() -> None:
    parts = ["speed", "accuracy", "start"]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=taggers.treebank, help="with the English Web Treebank")
    add("work", type=Path, help="the --output of benchmarks.transformer; the exports go there too")
    add("--pipelines", nargs="+", default=["ours", "peer", "en_core_web_trf"])
    add("--parts", nargs="+", choices=parts, default=parts)
    add("--serve-python", default=sys.executable, help="of an environment with only `serve`")
    args = parser.parse_args()
    for name in args.pipelines:
        if (args.work / name).is_dir():
            compare(args.work / name, args, 1 / 4)
        elif spacy.util.is_package(name):
            compare(next(spacy.util.get_package_path(name).glob(f"{name}-*")), args, 1 / 16)
        else:
            print(f"{name} is not installed.")


if __name__ == "__main__":
    main()
