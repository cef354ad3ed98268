"""Runs single ops beside ONNX Runtime on one thread, and holds them to limits of time and memory.

    ops.py [OP...]

It uses the `plugbay` on `PYTHONPATH` if there is one, and otherwise this checkout's build.
"""

import ctypes
import importlib.util
import math
import multiprocessing
import re
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx.defs
from op_cases import CASES
from op_cases.case import Array, Case, case, normal

import onnx_models as models
import staging
from command import ROOT
from ort import onnxruntime

MIB = 1 << 20
TIMES = 3
SPARE_MEMORY = 32 * MIB

# A case takes as many rounds as fit in the seconds, within these bounds.
FEWEST_ROUNDS, MOST_ROUNDS, SECONDS = 3, 15, 0.15
# A round repeats a quick op for about this many seconds.
SHORTEST_ROUND = 1e-3
# An op that asks for more fails, and leaves the machine usable.
ADDRESS_SPACE = 8 << 30
WORST = 12

T = TypeVar("T")
Feeds = dict[str, Array]
Run = Callable[[Feeds], Sequence[Array]]


def load_ours(path: Path) -> Run:
    import plugbay

    model = plugbay.load(path, "cpu:0", runtime=plugbay.Runtime(threads=1))
    return lambda feeds: list(model.run(feeds).values())


def load_peer(path: Path) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


SIDES = [load_ours, load_peer]


def forked(work: Callable[[], T]) -> T:
    """The result of `work` in a new process, which inherits the inputs and no used allocator."""
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, context, _inherit, (work,)) as pool:
        result: T = pool.submit(_work).result()
    return result


_INHERITED: list[Callable[[], Any]] = []


def _inherit(work: Callable[[], Any]) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    _INHERITED.append(work)


def _work() -> Any:
    return _INHERITED.pop()()


def resident_peak() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10


def peak_growth(load: Callable[[Path], Run], path: Path, feeds: Feeds, trivial: Path) -> int:
    """Loading counts too, because one side prepares its weights then, and the other as it runs."""
    # Neither side is charged for starting up, or can hide in heap that is free but resident.
    load(trivial)({"x0": np.zeros(4, np.float32)})
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_peak()
    load(path)(feeds)
    return resident_peak() - before


def compare(each: Case, found: Sequence[Array], wanted: Sequence[Array]) -> None:
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), "the types differ"
        assert ours.flags.c_contiguous and ours.flags.writeable, "an output is a view"
        if each.is_random or np.array_equal(ours, theirs):
            continue
        if ours.dtype.kind == "f":
            # Terms cancel, so an error is judged by the typical result as well as by its own.
            sizes = np.abs(theirs, dtype=np.float32)
            allowed = (sizes + sizes.mean()) * (1e-2 if ours.itemsize == 2 else each.tolerance)
            wrong = ~(np.abs(np.subtract(ours, theirs, dtype=np.float32)) <= allowed)
        else:
            wrong = np.abs(ours.astype(np.int64) - theirs.astype(np.int64)) > each.steps
        assert not wrong.any(), (
            f"{wrong.sum()} of {wrong.size} results differ, "
            f"such as {ours[wrong][0]} for the peer's {theirs[wrong][0]}"
        )


def cpu_time(run: Run, feeds: Feeds, calls: int) -> float:
    began = time.process_time()
    for _ in range(calls):
        run(feeds)
    return (time.process_time() - began) / calls


def race(each: Case, path: Path, feeds: Feeds) -> list[list[float]]:
    """Checks the results, and gives the seconds of each side in each round."""
    runs = [load(path) for load in SIDES]
    compare(each, *(run(feeds) for run in runs))
    rough = [cpu_time(run, feeds, 1) for run in runs]
    calls = math.ceil(SHORTEST_ROUND / max(rough))
    rounds = min(max(int(SECONDS / (calls * sum(rough))), FEWEST_ROUNDS), MOST_ROUNDS)
    return [[cpu_time(run, feeds, calls) for run in runs] for _ in range(rounds)]


@dataclass(frozen=True)
class Result:
    """Seconds and bytes, ours and then the peer's."""

    case: Case
    times: Sequence[float]
    ratio: float
    memory: Sequence[int]

    @property
    def share(self) -> float:
        """Our memory, as a part of what is allowed."""
        return self.memory[0] / (TIMES * self.memory[1] + SPARE_MEMORY)

    @property
    def is_over(self) -> bool:
        return self.ratio > TIMES or self.share > 1

    def __str__(self) -> str:
        over = [name for name, x in [("time", self.ratio / TIMES), ("memory", self.share)] if x > 1]
        note = f"over in {' and '.join(over)}" if over else ""
        cells = [str(self.case), *(f"{seconds * 1e3:.2f}" for seconds in self.times)]
        cells += [f"{self.ratio:.2f}", *(f"{size / MIB:.0f}" for size in self.memory)]
        return f"| {' | '.join(cells)} | {self.share:.0%} | {note} |"


HEAD = "| Op | ms | Peer | Ratio | MiB | Peer | Of the limit | |\n" + "|---" * 8 + "|"


def measure(each: Case, folder: Path) -> Result:
    trivial = models.save(case("Relu", "", normal(4)).build()[0], folder / "trivial.onnx")
    model, feeds = each.build()
    path = models.save(model, folder / "model.onnx")
    rounds = forked(lambda: race(each, path, feeds))
    memory = [forked(lambda: peak_growth(load, path, feeds, trivial)) for load in SIDES]  # noqa: B023
    ratio = statistics.median(ours / theirs for ours, theirs in rounds)
    return Result(each, list(np.median(rounds, axis=0)), ratio, memory)


def peer_opset() -> int:
    """The newest opset that the peer loads."""
    x = {"x": np.zeros(1, np.float32)}
    for opset in range(onnx.defs.onnx_opset_version(), 7, -1):
        try:
            models.reference(
                models.model([models.node("Relu", "x", "y")], x, ["y"], opset=opset), x
            )
        except onnxruntime.capi.onnxruntime_pybind11_state.Fail:
            continue
        return opset
    raise RuntimeError("ONNX Runtime loads no model")


def shared_ops() -> set[str]:
    """The ops of docs/ops.md for which the peer has a kernel, or ONNX a body that it can expand."""
    tables = (ROOT / "docs/ops.md").read_text().split("## Ops that have kernels")[1]
    cells = re.findall(r"^\| (.*?) \|", tables.split("## Ops and dtypes that")[0], re.MULTILINE)
    ours = {name.rstrip("\\*") for cell in cells for name in cell.split(", ")}
    kernels = onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    theirs = {kernel.op_name for kernel in kernels if not kernel.domain} | {"Constant"}
    newest = peer_opset()
    for schema in onnx.defs.get_all_schemas_with_history():
        has_body = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
        if has_body and not schema.domain and schema.since_version <= newest:
            theirs.add(schema.name)
    # The peer expands this one into a Swish that it then cannot run.
    return ours & theirs - {"SwiGLU"}


def main(ops: Sequence[str]) -> int:
    covered = {each.op for each in CASES}
    if missing := (forked(shared_ops) | set(ops)) - covered:
        sys.exit(f"tests/benches/op_cases has no case for {', '.join(sorted(missing))}")
    results, failures = [], []
    print(HEAD)
    with tempfile.TemporaryDirectory() as folder:
        for each in (each for each in CASES if each.op in (ops or covered)):
            try:
                results.append(measure(each, Path(folder)))
                print(results[-1], flush=True)
            except Exception as error:
                failures.append(f"{each}: {type(error).__name__}: {error}")
                print(f"| {each} | failed |", flush=True)

    tables = {
        "The worst by time": sorted(results, key=lambda result: -result.ratio)[:WORST],
        "The worst by peak memory": sorted(results, key=lambda result: -result.share)[:WORST],
    }
    for title, rows in tables.items():
        if rows and len(results) > WORST:
            print(f"\n{title}\n\n{HEAD}", *rows, sep="\n")
    over = [str(result.case) for result in results if result.is_over]
    print(
        f"\n{len(results) - len(over)} of {len(results)} cases take at most {TIMES} times the "
        f"peer's time, and {TIMES} times its memory plus {SPARE_MEMORY // MIB} MiB."
    )
    for line in [f"Over: {name}" for name in over] + [f"Failed: {why}" for why in failures]:
        print(line)
    return 1 if over or failures else 0


if __name__ == "__main__":
    if not importlib.util.find_spec("plugbay"):
        sys.path.insert(0, str(staging.stage()))
    importlib.import_module("plugbay")
    sys.exit(main(sys.argv[1:]))
