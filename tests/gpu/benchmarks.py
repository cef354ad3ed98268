"""The steps of the GPU bundle that time single ops and uploads beside PyTorch eager.

Both sides are timed alike: the inputs are on the device, and a round is many runs between two
waits for it. A figure is the median of the rounds that follow a round of warm-up.
"""

import functools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file

from bandwidth_ops import OPS
from job import BUNDLE, DEVICE, Job, execute

ROUNDS = 7
DTYPES = {"f32": torch.float32, "f16": torch.float16}


def peer_device(job: Job) -> str:
    return "cpu" if job.rehearsal else DEVICE


def counts(job: Job, runs: int) -> tuple[int, int]:
    return (1, 1) if job.rehearsal else (ROUNDS, runs)


def time_peer(job: Job, runs: int, work: Callable[[], object]) -> float:
    """Seconds for one run in PyTorch."""
    synchronize = torch.get_device_module(peer_device(job)).synchronize
    rounds, runs = counts(job, runs)
    times = []
    with torch.inference_mode():
        for _ in range(1 + rounds):
            synchronize()
            start = time.perf_counter()
            for _ in range(runs):
                work()
            synchronize()
            times.append((time.perf_counter() - start) / runs)
    return statistics.median(times[1:])


def time_plugbay(job: Job, runs: int, inputs: Path, *models: Path) -> list[float]:
    """Seconds for one run of each model or, with none, for one upload of the inputs."""
    lines = execute(BUNDLE / "bin/plugbay-measure", DEVICE, *counts(job, runs), inputs, *models)
    print(lines, end="")
    return [statistics.median(json.loads(line)) for line in lines.splitlines()]


def saved(job: Job, tensors: dict[str, torch.Tensor]) -> Path:
    path = job.work / f"{job.step}.safetensors"
    save_file(tensors, path)
    return path


def verdict(met: bool) -> str:
    return "ok" if met else "MISSED"


def large_size(job: Job) -> int:
    """Bytes in a tensor: five times an H100's cache."""
    return 64 << 10 if job.rehearsal else 256 << 20


def bandwidth(job: Job) -> None:
    """The target is 85% of the bytes a second, read and written, of a copy on the device."""
    size = large_size(job)
    for dtype, element in DTYPES.items():
        with job.attempt(dtype):
            a, b = torch.randn(2, size // element.itemsize, dtype=element, device=peer_device(job))
            copy = 2 * size / time_peer(job, 50, functools.partial(torch.empty_like(a).copy_, a))
            inputs = saved(job, {"a": a.cpu().clone(), "b": b.cpu().clone()})
            models = [BUNDLE / f"bandwidth/{name}-{dtype}.onnx" for name in OPS]
            times = time_plugbay(job, 50, inputs, *models)
            for (name, op), ours in zip(OPS.items(), times, strict=True):
                operands = {"a": a.view(-1, op.columns), "b": b.view(-1, op.columns)}
                operands["row"] = operands["b"][0]
                eager = functools.partial(op.eager, torch, *(operands[x] for x in op.operands))
                theirs, ideal = time_peer(job, 50, eager), op.matrices_moved() * size / copy
                result = (
                    f"{ideal / ours:.0%} of {copy / 1e9:.0f} GB/s; PyTorch {ideal / theirs:.0%}"
                )
                figures = {"seconds": ours, "peer": theirs, "at_copy_speed": ideal}
                job.report(f"{name} {dtype}", verdict(ideal / ours >= 0.85), result, **figures)


def upload(job: Job) -> None:
    """The target is 90% of the speed of PyTorch's copy from pinned memory."""
    size = large_size(job)
    pageable = torch.randint(256, (size,), dtype=torch.uint8)
    pinned = torch.empty(size, dtype=torch.uint8, pin_memory=not job.rehearsal).copy_(pageable)
    target = torch.empty_like(pageable, device=peer_device(job))
    best, usual = (
        time_peer(job, 5, functools.partial(target.copy_, source, non_blocking=True))
        for source in (pinned, pageable)
    )
    [ours] = time_plugbay(job, 5, saved(job, {"x": pageable}))
    result = (
        f"{best / ours:.0%} of {size / best / 1e9:.1f} GB/s; PyTorch unpinned {best / usual:.0%}"
    )
    figures = {"seconds": ours, "peer": best, "peer_pageable": usual}
    job.report("pageable array", verdict(best / ours >= 0.9), result, **figures)
