"""Times the Python package beside NumPy: small eager ops, and starting up."""

import os
import statistics
import subprocess
import sys
import timeit

import numpy as np

import staging

ROUNDS = 31
CALLS = 20_000
OPS = ["x + y", "x * 2.0", "x.sum()", "x[1:3]"]

START = """
import time
import numpy
began = time.perf_counter()
import plugbay
imported = time.perf_counter()
assert plugbay.devices()
print(imported - began, time.perf_counter() - imported, len(plugbay.plugins()))
"""
NUMPY = "import time; began = time.perf_counter(); import numpy; print(time.perf_counter() - began)"


def time_ops() -> None:
    import plugbay

    x, y = np.arange(8, dtype=np.float32).reshape(2, 4)
    sides: list[dict[str, object]] = [
        {"x": plugbay.tensor(x), "y": plugbay.tensor(y)},
        {"x": x, "y": y},
    ]
    print("| Four floats | Plugbay | NumPy | Ratio |\n|---|---|---|---|")
    for op in OPS:
        np.testing.assert_array_equal(*(eval(op, side) for side in sides))
        timers = [timeit.Timer(op, globals=side) for side in sides]
        rounds = [[timer.timeit(CALLS) / CALLS * 1e9 for timer in timers] for _ in range(ROUNDS)]
        ratio = statistics.median(ours / theirs for ours, theirs in rounds)
        ours, theirs = np.median(rounds, axis=0)
        print(f"| `{op}` | {ours:.0f} ns | {theirs:.0f} ns | {ratio:.2f} |", flush=True)


def in_new_process(code: str) -> list[float]:
    environment = os.environ | {"PYTHONPATH": str(staging.FOLDER)}
    # An installed package has its bytecode.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    shown = subprocess.check_output([sys.executable, "-c", code], env=environment)
    return [float(word) for word in shown.split()]


def time_start() -> None:
    rounds = [in_new_process(START) + in_new_process(NUMPY) for _ in range(ROUNDS // 2)]
    importing, listing, plugins, numpy = np.median(rounds, axis=0)
    print("\n| In a new process | Time |\n|---|---|")
    print(f"| `import numpy` | {numpy * 1e3:.1f} ms |")
    print(f"| Then `import plugbay` | {importing * 1e3:.1f} ms |")
    print(f"| Then loading {plugins:.0f} plugins and listing devices | {listing * 1e3:.1f} ms |")
    print(f"| **Both, beyond NumPy** | **{(importing + listing) * 1e3:.1f} ms** |")


if __name__ == "__main__":
    sys.path.insert(0, str(staging.stage()))
    time_ops()
    time_start()
