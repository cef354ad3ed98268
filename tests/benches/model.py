"""Times MiniLM in `plugbay run` and in ONNX Runtime, alternating, at equal threads."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

from command import Arrays, Plugbay, built
from minilm import PASSAGE, fetch

ROUNDS = 7
# Batch, tokens, and the timed runs in each round.
SIZES = ((1, 16, 100), (1, 128, 20), (8, 128, 4))


def time_peer(model: Path, inputs: Arrays, threads: int, repeat: int) -> tuple[float, float]:
    """Milliseconds to load and give the first result, and the median of the runs after that.

    The session ends with the call, so that its spinning threads do not slow the other side.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    marks = [time.perf_counter()]
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    for _ in range(1 + repeat):
        session.run(None, inputs)
        marks.append(time.perf_counter())
    first, *rest = np.diff(marks) * 1e3
    return float(first), float(np.median(rest))


def time_plugbay(
    plugbay: Plugbay, model: Path, inputs: Arrays, threads: int, repeat: int
) -> tuple[float, float]:
    """The same two figures, through the cpu and posix `.so` files."""
    report = plugbay.run(model, inputs, "--threads", threads, "--repeat", repeat).report
    return report["load_ms"] + report["first_run_ms"], report["median_run_ms"]


def row(work: str, threads: int, ours: list[float], theirs: list[float]) -> str:
    ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    times = f"{statistics.median(ours):.1f} ms | {statistics.median(theirs):.1f} ms"
    return f"| {work} | {threads} | {times} | {ratio:.2f} |"


def main() -> None:
    minilm = fetch()
    print(f"| Work | Threads | Plugbay | ONNX Runtime {onnxruntime.__version__} | Ratio |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        plugbay = Plugbay(built("plugbay"), Path(folder))
        for threads in (1, 2):
            for batch, tokens, repeat in SIZES:
                inputs = minilm.inputs([PASSAGE] * batch, tokens)
                ours, theirs = [], []
                for _ in range(ROUNDS):
                    ours.append(time_plugbay(plugbay, minilm.model, inputs, threads, repeat))
                    theirs.append(time_peer(minilm.model, inputs, threads, repeat))
                size = f"{batch}x{tokens}"
                print(row(size, threads, [t[1] for t in ours], [t[1] for t in theirs]), flush=True)
                if (batch, tokens) == (1, 128):
                    work = f"load and first {size}"
                    print(row(work, threads, [t[0] for t in ours], [t[0] for t in theirs]))


if __name__ == "__main__":
    main()
