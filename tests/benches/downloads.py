"""Times each kind of file that people download, in Plugbay and in ONNX Runtime, in turn.

python downloads.py [--exact] [MODEL-KIND...]

With --exact, ONNX Runtime's sums of bytes do not saturate on a CPU without VNNI.
"""

import statistics
import sys
import time
from collections.abc import Callable
from itertools import pairwise

import staging
from downloaded import NAMES, downloaded
from ort import onnxruntime

ROUNDS = 7
# A round takes at least one run, and about this many seconds.
ROUND = 0.15


def milliseconds(run: Callable[[], object]) -> float:
    """The median of a round. The other side's threads stop spinning before it."""
    time.sleep(0.05)
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < ROUND:
        run()
        marks.append(time.perf_counter())
    return statistics.median(b - a for a, b in pairwise(marks)) * 1e3


def compare(name: str, threads: int, is_exact: bool) -> str:
    import plugbay

    file = downloaded(name)
    inputs = file.samples()[-1]
    model = plugbay.load(file.model, runtime=plugbay.Runtime(threads=threads))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.x64quantprecision", str(int(is_exact)))
    session = onnxruntime.InferenceSession(file.model, options, ["CPUExecutionProvider"])
    sides = (lambda: model.run(inputs)), (lambda: session.run(None, inputs))
    for run in sides * 2:
        run()
    rounds = [[milliseconds(run) for run in sides] for _ in range(ROUNDS)]
    ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    ratio = statistics.median(a / b for a, b in rounds)
    return f"{ours:.1f} ms | {theirs:.1f} ms | {ratio:.2f}"


def main() -> None:
    sys.path.insert(0, str(staging.stage()))
    print("| File | 1 thread | ONNX Runtime | Ratio | 2 threads | ONNX Runtime | Ratio |")
    print("|---|---|---|---|---|---|---|")
    is_exact = sys.argv[1:2] == ["--exact"]
    for name in sys.argv[1 + is_exact :] or NAMES:
        one, two = (compare(name, threads, is_exact) for threads in (1, 2))
        print(f"| {name} | {one} | {two} |", flush=True)


if __name__ == "__main__":
    main()
