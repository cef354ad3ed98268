"""Times real models in `plugbay run` and in ONNX Runtime, alternating, at equal threads."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import staging
from command import Arrays, Plugbay, built
from exported import export
from minilm import PASSAGE, fetch
from ort import onnxruntime

ROUNDS = 5


@dataclass(frozen=True)
class Work:
    name: str
    model: Path
    inputs: Arrays
    # The timed runs in each round.
    repeat: int


def time_peer(work: Work, threads: int) -> tuple[float, float]:
    """Milliseconds to load and give the first result, and the median of the runs after that.

    The session ends with the call, so that its spinning threads do not slow the other side.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    marks = [time.perf_counter()]
    session = onnxruntime.InferenceSession(work.model, options, providers=["CPUExecutionProvider"])
    for _ in range(1 + work.repeat):
        session.run(None, work.inputs)
        marks.append(time.perf_counter())
    first, *rest = np.diff(marks) * 1e3
    return float(first), float(np.median(rest))


def time_plugbay(plugbay: Plugbay, work: Work, threads: int) -> tuple[float, float]:
    """The same two figures, through the cpu and posix `.so` files."""
    args = ("--threads", threads, "--repeat", work.repeat)
    report = plugbay.run(work.model, work.inputs, *args).report
    return report["load_ms"] + report["first_run_ms"], report["median_run_ms"]


def time_python(work: Work, threads: int) -> float:
    """The first figure from Python, which also keeps the originals of repacked weights."""
    import plugbay

    runtime = plugbay.Runtime(threads=threads)
    began = time.perf_counter()
    model = plugbay.load(work.model, runtime=runtime)
    model.run(work.inputs)
    return (time.perf_counter() - began) * 1e3


def row(name: str, threads: int, rounds: Sequence[tuple[float, float]]) -> float:
    """Prints the medians of our times, the peer's, and their ratios. Gives the last."""
    ratio = statistics.median(ours / theirs for ours, theirs in rounds)
    ours, theirs = np.median(rounds, axis=0)
    print(f"| {name} | {threads} | {ours:.1f} ms | {theirs:.1f} ms | {ratio:.2f} |", flush=True)
    return ratio


def compare(plugbay: Plugbay, work: Work, threads: int, with_load: bool = False) -> float:
    rounds = [
        (time_plugbay(plugbay, work, threads), time_peer(work, threads)) for _ in range(ROUNDS)
    ]
    ratio = row(work.name, threads, [(ours[1], theirs[1]) for ours, theirs in rounds])
    if with_load:
        firsts = [(ours[0], theirs[0]) for ours, theirs in rounds]
        row(f"Loading, and the first {work.name}", threads, firsts)
        firsts = [(time_python(work, threads), time_peer(work, threads)[0]) for _ in range(ROUNDS)]
        row("The same, from Python", threads, firsts)
    return ratio


def resident_mib(plugbay: Plugbay, work: Work, *args: str) -> float:
    """The most memory that a command has resident as it loads a model and runs it.

    A child's peak starts from its parent's size, so a small process of its own starts the command.
    """
    np.savez(plugbay.folder / "in.npz", allow_pickle=False, **work.inputs)
    command = [str(plugbay.executable), "run", str(work.model), "--input", "in.npz", *args]
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    printed = subprocess.check_output([sys.executable, "-c", measure, *command], cwd=plugbay.folder)
    return int(printed.split()[-1]) / 1024


def works() -> list[Work]:
    """The five float32 models, of which the second is the usual MiniLM, and then that in int8."""
    minilm, resnet, gpt = fetch(), export("resnet18"), export("distilgpt2")
    short, usual, batched = (
        Work(f"MiniLM {n} x {tokens}", minilm.model, minilm.inputs([PASSAGE] * n, tokens), repeat)
        for n, tokens, repeat in ((1, 16, 60), (1, 128, 15), (8, 128, 3))
    )
    return [
        short,
        usual,
        batched,
        Work("ResNet-18 1 x 224 x 224", resnet.model, resnet.samples()[1], 15),
        Work("distilgpt2 1 x 64", gpt.model, gpt.samples()[1], 7),
        Work("MiniLM 1 x 128, int8", minilm.quantized, usual.inputs, usual.repeat),
    ]


def main() -> None:
    sys.path.insert(0, str(staging.stage()))
    *five, quantized = works()
    usual = five[1]
    print(f"| Work | Threads | Plugbay | ONNX Runtime {onnxruntime.__version__} | Ratio |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        plugbay = Plugbay(built("plugbay"), Path(folder))
        for threads in (1, 2):
            ratios = [compare(plugbay, work, threads, with_load=work is usual) for work in five]
            mean = statistics.geometric_mean(ratios)
            print(
                f"| **Geometric mean of the five models' runs** | {threads} | | | **{mean:.2f}** |"
            )
            compare(plugbay, quantized, threads)
        memory = resident_mib(plugbay, usual)
        print(f"\nLoading, and the first {usual.name}: at most {memory:.0f} MiB resident.")


if __name__ == "__main__":
    main()
