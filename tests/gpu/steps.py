"""Tests and times the cuda plugin on this machine's first GPU.

Each step is a process with a deadline, and none stops another. The output folder gets log.txt,
results.json and check.xml. The status is 1 if anything failed; a missed target is not a failure.
"""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from job import Job


class Step(NamedTuple):
    module: str
    seconds: int
    needs_exports: bool = False


# In order. Exporting needs no GPU, so it goes on beside the steps before the first that needs it.
# The benchmarks have the machine to themselves. A step has its own seconds and whatever the steps
# before it left over.
STEPS = {
    "export": Step("random_models", 200),
    "device": Step("checks", 30),
    "small": Step("checks", 20),
    "sanitizer": Step("checks", 50),
    "large": Step("checks", 30),
    "nodes": Step("onnx_nodes", 50),
    "layers": Step("layers", 25),
    "dlpack": Step("sharing", 20),
    "check": Step("checks", 220),
    "models": Step("checks", 50, needs_exports=True),
    "bert": Step("model_speed", 35, needs_exports=True),
    "resnet": Step("model_speed", 25, needs_exports=True),
    "llama": Step("model_speed", 40, needs_exports=True),
    "bandwidth": Step("benchmarks", 30),
    "cliffs": Step("cliffs", 30),
    "upload": Step("benchmarks", 15),
}
REHEARSAL = "REHEARSAL with small sizes and PyTorch on the CPU: it proves nothing about hardware"

Row = dict[str, Any]


def perform(job: Job) -> None:
    """The body of a step's process."""
    # A group of its own, so that whatever it starts can be ended with it.
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with (job.work / f"{job.step}.log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if job.step == "export":
        # Its workers are forked, which PyTorch refuses once it has started CUDA.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with job.attempt(job.step):
        getattr(importlib.import_module(STEPS[job.step].module), job.step)(job)


class Running:
    def __init__(self, job: Job, deadline: float) -> None:
        self.job, self.deadline = job, deadline
        self.process = multiprocessing.get_context("fork").Process(target=perform, args=[job])
        self.began = time.monotonic()
        for suffix in ("log", "rows"):
            (job.work / f"{job.step}.{suffix}").touch()
        self.process.start()

    def stop(self) -> None:
        assert self.process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()

    def finish(self) -> list[Row]:
        """Waits until it ends or overruns, and gives what it reported."""
        job = self.job
        self.process.join(max(self.deadline - time.monotonic(), 0))
        status = self.process.exitcode
        self.stop()
        if status != 0:
            overran = f"stopped at its deadline, after {self.deadline - self.began:.0f} s"
            job.report(job.step, "FAILED", overran if status is None else f"status {status}")
        heading = f"== {job.step}: over after {time.monotonic() - self.began:.0f} s"
        print(heading, flush=True)
        with (job.output / "log.txt").open("a") as log:
            print(heading, file=log)
            print((job.work / f"{job.step}.log").read_text(errors="replace"), file=log)
        rows = (job.work / f"{job.step}.rows").read_text().splitlines()
        return [json.loads(row) for row in rows]


def table(rows: list[Row]) -> list[str]:
    """A line for each figure and failure. The other results of a step share one."""
    lines = []
    for step in STEPS:
        own = [row for row in rows if row["step"] == step]
        plain = [row for row in own if row["status"] == "ok" and "seconds" not in row]
        if len(plain) > 1:
            summary = {"name": f"{len(plain)} of {len(own)}", "status": "ok", "result": ""}
            own = [summary, *(row for row in own if row not in plain)]
        lines += [
            f"{step:<10}{row['name']:<24}{row['status']:<8}{row['result'][:110]}".rstrip()
            for row in own
        ]
    return lines


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("run", description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"some of: {', '.join(STEPS)}")
    parser.add_argument("--output", type=Path, default=Path("gpu-results"), metavar="FOLDER")
    parser.add_argument("--patience", type=float, default=1, help="multiplies every deadline")
    parser.add_argument("--rehearsal", action="store_true", help="for the test doubles")
    args = parser.parse_args()
    if unknown := set(args.steps) - set(STEPS):
        parser.error(f"there is no step {min(unknown)}; choose from {', '.join(STEPS)}")
    args.steps = set(args.steps or STEPS)
    if any(STEPS[step].needs_exports for step in args.steps):
        args.steps.add("export")
    return args


def run_steps(args: argparse.Namespace, work: Path, output: Path) -> list[Row]:
    rows: list[Row] = []
    running: dict[str, Running] = {}

    def finish(step: str) -> None:
        if step in running:
            rows.extend(running[step].finish())
            del running[step]
            results = {"rehearsal": args.rehearsal, "results": rows}
            (output / "results.json").write_text(json.dumps(results, indent=1) + "\n")

    due = time.monotonic()
    try:
        for name, step in STEPS.items():
            if name not in args.steps:
                continue
            if "export" in running and (
                step.needs_exports or step.module in ("benchmarks", "cliffs")
            ):
                due = max(due, running["export"].deadline)
                finish("export")
            deadline = due + step.seconds * args.patience
            running[name] = Running(Job(name, work, output, args.rehearsal), deadline)
            if name != "export":
                due = deadline
                finish(name)
        finish("export")
    finally:
        for process in running.values():
            process.stop()
    return rows


def main() -> int:
    args, began = arguments(), time.monotonic()
    output = args.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    for stale in ("log.txt", "results.json", "check.xml"):
        (output / stale).unlink(missing_ok=True)
    # Ending through an exception stops the steps too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        os.environ.setdefault("PLUGBAY_CUDA_CACHE", f"{work}/kernels")
        # The plugin then finds NVIDIA's wheels beside PyTorch, if there is no toolkit.
        os.environ.setdefault("VIRTUAL_ENV", sys.prefix)
        os.environ["HF_HUB_OFFLINE"] = "1"
        rows = run_steps(args, Path(work), output)
    failed, missed = (sum(row["status"] == s for row in rows) for s in ("FAILED", "MISSED"))
    totals = f"{failed} failed, {missed} targets missed, in {time.monotonic() - began:.0f} s"
    text = "\n".join(["", *table(rows), totals, *[REHEARSAL] * args.rehearsal])
    with (output / "log.txt").open("a") as log:
        print(text, file=log)
    print(text)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
