"""The step of the GPU bundle that runs the node cases of this machine's `onnx` package.

Each that passes on the cpu must pass on the GPU, with or without fallback, in its first run and in
the runs that are scheduled and replayed.
"""

import multiprocessing
import warnings
from collections import Counter
from typing import Any

import numpy as np

import plugbay
from job import DEVICE, Job, cores
from node_cases import collect

RUNS = 4


def run(case: Any, device: str, runs: int, strict: bool = False) -> None:
    model = plugbay.load(case.model.SerializeToString(), device, strict=strict)
    for inputs, expected in list(case.data_sets) * runs:
        outputs = model(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        for output, wanted in zip(outputs, expected, strict=True):
            if output.shape != np.shape(wanted):
                raise ValueError(f"the shape is {output.shape}, not {np.shape(wanted)}")
            found, wanted = output.numpy(), np.asarray(wanted)
            if wanted.dtype.kind in "biu":
                np.testing.assert_array_equal(found, wanted)
                continue
            # The cases' own bound is under one step of a 16-bit float.
            steps = {"float16": 2**-9, "bfloat16": 2**-6}.get(wanted.dtype.name, 0)
            found, wanted = found.astype("f8"), wanted.astype("f8")
            np.testing.assert_allclose(found, wanted, max(case.rtol, steps), case.atol)


def outcome(index: int) -> tuple[str, str]:
    case = collect()[index]
    try:
        run(case, "cpu", RUNS)
    except Exception:
        return "not on the cpu", ""
    for name, strict in [("on the GPU alone", True), ("with fallback", False)]:
        try:
            run(case, DEVICE, RUNS, strict)
            return name, ""
        except Exception as error:
            if not strict or "strict mode" not in str(error):
                return "failed", " ".join(str(error).split())
    raise AssertionError("the last attempt always returns")


def nodes(job: Job) -> None:
    warnings.simplefilter("ignore", plugbay.FallbackWarning)
    indices = range(0, len(collect()), 50 if job.rehearsal else 1)
    # Forked workers start with the cases made, and this process has not used CUDA.
    with multiprocessing.get_context("fork").Pool(min(cores(), 8)) as pool:
        outcomes = pool.map(outcome, indices, chunksize=8)
    for index, (kind, why) in zip(indices, outcomes, strict=True):
        if kind == "failed":
            job.report(collect()[index].name.removeprefix("test_"), "FAILED", why)
    counts = Counter(kind for kind, _ in outcomes)
    is_fine = counts["on the GPU alone"] > len(indices) / 2 and not counts["failed"]
    result = ", ".join(f"{count} {kind}" for kind, count in counts.most_common())
    job.report("node cases", "ok" if is_fine else "FAILED", result)
