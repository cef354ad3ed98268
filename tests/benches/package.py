"""The Python package's files and its search for plugins, each beside Python's usual way."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import staging
from command import built

ROUNDS = 15
SIZE = 128 << 20
TIMED = "import time, numpy, plugbay; t = time.perf_counter(); {}; print(time.perf_counter() - t)"


def timed(work: Callable[[], object], repeats: int = 1) -> Callable[[], float]:
    def measure() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        return (time.perf_counter() - start) / repeats

    return measure


def run(*command: str | Path) -> str:
    variables = {**os.environ, "PYTHONPATH": str(staging.FOLDER)}
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout


def in_new_process(code: str) -> Callable[[], float]:
    return lambda: float(run(sys.executable, "-c", TIMED.format(code)))


def compare(work: str, ours: Callable[[], float], peer: str, theirs: Callable[[], float]) -> None:
    rounds = [(ours(), theirs()) for _ in range(ROUNDS)]
    a, b = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    print(f"| {work} | {a:.3f} | {peer} | {b:.3f} | {a / b:.2f} |")


def main() -> None:
    sys.path.insert(0, str(staging.stage()))
    import plugbay

    print("| Work | ms | Peer | ms | Ratio |\n|---|---|---|---|---|")
    compare(
        "Find the entry points",
        in_new_process("plugbay._packages.find()"),
        "importlib.metadata",
        in_new_process("import importlib.metadata as m; m.entry_points(group='plugbay.plugins')"),
    )
    compare(
        "The package's `plugbay --version`",
        timed(lambda: run(sys.executable, "-m", "plugbay", "--version")),
        "The executable",
        timed(lambda: run(built("plugbay"), "--version")),
    )
    files, data = plugbay.Files(), (b"x" * 99 + b"\n") * (SIZE // 100)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")

        def write(file: plugbay.FileWriter) -> None:
            with file:
                file.write(data)

        compare(
            "Write 128 MiB in place",
            timed(lambda: write(files.open(path, "wb", in_place=True))),
            "open",
            timed(lambda: path.write_bytes(data)),
        )
        compare("Read it", timed(lambda: files.read(path)), "open", timed(path.read_bytes))
        compare(
            "Read its lines",
            timed(lambda: sum(1 for _ in files.open(path, "rb"))),
            "open",
            timed(lambda: sum(1 for _ in path.open("rb"))),
        )
        compare("Stat", timed(lambda: files.stat(path), 1000), "os.stat", timed(path.stat, 1000))


if __name__ == "__main__":
    main()
