"""Times this build beside that of an earlier commit, which `BASELINE` names, on one thread.

Each side is a new process, and they take turns. Run with `--side WORK`, it is one such process.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from host import small_nodes
from model import Work, resident_mib, works

from command import RELEASE, ROOT, Arrays, Plugbay
from minilm import PASSAGE, fetch
from onnx_models import parse

ROUNDS = 15

DECODER = """
g (float[1, 8, n, 64] keys, float[1, 8, n, 64] values, float[1, 8, 1, 64] x)
    => (float[1, 8, ?, 64] k, float[1, 8, ?, 64] v, float[1, 8, 1, 64] y) {
    k = Concat<axis = 2>(keys, x)
    v = Concat<axis = 2>(values, x)
    turned = Transpose<perm = [0, 1, 3, 2]>(k)
    scores = MatMul(x, turned)
    shares = Softmax(scores)
    y = MatMul(shares, v)
}"""

NEW_SHAPES = {
    "nodes": "2,000 small nodes, 40 new shapes",
    "minilm": "MiniLM, 40 new lengths",
    "decoder": "Attention on a cache, 200 tokens after 2,048",
}


def time_new_shapes(work: str) -> float:
    """Milliseconds for runs that each have a shape of their own."""
    import plugbay

    load = partial(plugbay.load, runtime=plugbay.Runtime(threads=1))
    if work == "decoder":
        step, random = load(parse(DECODER).SerializeToString()), np.random.default_rng(0)
        keys, values, x = (random.random((1, 8, n, 64), np.float32) for n in (2047, 2047, 1))
        keys, values, _ = step(keys, values, x)
        began = time.perf_counter()
        for _ in range(200):
            keys, values, _ = step(keys, values, x)
        return (time.perf_counter() - began) * 1e3
    inputs: list[Arrays]
    if work == "nodes":
        model = load(small_nodes(2000).SerializeToString())
        inputs = [{"x": np.ones((rows, 4, 4), np.float32)} for rows in range(1, 42)]
    else:
        model = load(fetch().model)
        inputs = [dict(fetch().inputs([PASSAGE], tokens)) for tokens in range(4, 45)]
    model.run(inputs.pop())
    began = time.perf_counter()
    for given in inputs:
        model.run(given)
    return (time.perf_counter() - began) * 1e3


def build(commit: str) -> Path:
    """The checkout of a commit, with its build. It is kept under the target folder."""
    name = subprocess.check_output(["git", "rev-parse", commit], cwd=ROOT, text=True).strip()
    folder = RELEASE.parent / "baseline" / name
    if not (folder / "target/release/plugbay").exists():
        folder.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", name], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        command = ["cargo", "build", "--release", "--workspace", "--locked"]
        subprocess.run([*command, "--target-dir", "target"], cwd=folder, check=True)
    return folder


def package(checkout: Path) -> str:
    """The folder that has a checkout's Python package."""
    script = checkout / "tests/python/staging.py"
    plain = {key: value for key, value in os.environ.items() if key != "CARGO_TARGET_DIR"}
    environment = None if checkout == ROOT else plain
    return subprocess.check_output([sys.executable, script], env=environment, text=True).strip()


def in_new_process(work: str, folder: str) -> list[float]:
    environment = os.environ | {"PYTHONPATH": f"{folder}:{ROOT / 'tests/python'}"}
    command = [sys.executable, __file__, "--side", work]
    return [float(subprocess.check_output(command, env=environment))]


def measure(work: Work, plugbay: Plugbay) -> list[float]:
    args = ("--threads", "1", "--repeat", str(work.repeat))
    report = plugbay.run(work.model, work.inputs, *args).report
    return [
        report["first_run_ms"],
        report["median_run_ms"],
        resident_mib(plugbay, work, *args[:3], "4"),
    ]


def compare(name: str, sides: Sequence[Callable[[], list[float]]], rows: dict[str, str]) -> None:
    """`rows` has the unit of each figure that a side gives."""
    orders = [1 if number % 2 else -1 for number in range(ROUNDS)]
    rounds = np.array([[side() for side in sides[::order]][::order] for order in orders])
    for index, (row, unit) in enumerate(rows.items()):
        ours, theirs = rounds[:, :, index].T
        figures = " | ".join(f"{np.median(side):.1f} {unit}" for side in (ours, theirs))
        print(f"| {name}{row} | {figures} | {statistics.median(ours / theirs):.2f} |", flush=True)


def main() -> None:
    commit = os.environ.get("BASELINE", "HEAD")
    earlier = build(commit)
    print(f"| Work | This build | {commit} | Ratio |\n|---|---|---|---|")
    packages = [package(ROOT), package(earlier)]
    for key, name in NEW_SHAPES.items():
        compare(name, [partial(in_new_process, key, folder) for folder in packages], {"": "ms"})
    with tempfile.TemporaryDirectory() as folder:
        commands = [
            Plugbay(it / "plugbay", Path(folder)) for it in (RELEASE, earlier / "target/release")
        ]
        rows = {": first run": "ms", ": later runs": "ms", ": peak memory": "MiB"}
        for work in works():
            compare(work.name, [partial(measure, work, command) for command in commands], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        print(time_new_shapes(sys.argv[2]))
    else:
        main()
