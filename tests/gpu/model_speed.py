"""The steps of the GPU bundle that time whole models beside PyTorch, eager and as a CUDA graph.

Both sides run from Python in one process, and are timed as in `benchmarks`. A target is a share of
the faster peer's time. TF32 is off on both sides.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

import plugbay
from benchmarks import ROUNDS, peer_device, time_peer, verdict
from job import DEVICE, Job
from random_models import cache_of, make

Work = Callable[[], object]


def as_graph(job: Job, work: Work) -> Work:
    if job.rehearsal:
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.inference_mode(), torch.cuda.graph(graph):
        work()
    replay: Work = graph.replay
    return replay


def both_sides(job: Job, name: str) -> tuple[Any, Any]:
    """The exported model, and PyTorch's of the same sizes."""
    torch.backends.cudnn.allow_tf32 = False
    with torch.device(peer_device(job)):
        module = make(name, job.rehearsal).module
    return plugbay.load(job.work / f"exported/{name}/model.onnx", DEVICE, strict=True), module


def shared(*tensors: torch.Tensor) -> list[Any]:
    return [plugbay.from_dlpack(x).to(DEVICE) for x in tensors]


def race(job: Job, name: str, target: float, runs: int, ours: Work, theirs: Work) -> None:
    eager = time_peer(job, runs, theirs)
    graph = time_peer(job, runs, as_graph(job, theirs))
    # PyTorch's wait is for the whole context, which the plugin shares.
    seconds, peer = time_peer(job, runs, ours), min(eager, graph)
    result = (
        f"{seconds * 1e3:.3f} ms, {seconds / peer:.2f} of PyTorch's, at most {target}; "
        f"eager {eager * 1e3:.3f}, graph {graph * 1e3:.3f}"
    )
    figures = {"seconds": seconds, "peer": peer, "eager": eager, "graph": graph}
    job.report(name, verdict(seconds <= target * peer), result, **figures)


def race_on(job: Job, name: str, target: float, runs: int, sides: Any, *inputs: Any) -> None:
    with job.attempt(name):
        ours, theirs = sides
        work = functools.partial(ours, *shared(*inputs)), functools.partial(theirs, *inputs)
        race(job, name, target, runs, *work)


def bert(job: Job) -> None:
    for dtype, target in [("f32", 1.0), ("f16", 0.6)]:
        sides = both_sides(job, f"bert-{dtype}")
        for batch, runs in [(1, 50), (32, 10)]:
            size = sides[1].model.config.vocab_size
            ids = torch.randint(size, (batch, 128), device=peer_device(job))
            race_on(job, f"{batch}x128 {dtype}", target, runs, sides, ids, torch.ones_like(ids))


def resnet(job: Job) -> None:
    sides, side = both_sides(job, "resnet50-f16"), 32 if job.rehearsal else 224
    for batch, runs in [(1, 50), (2 if job.rehearsal else 64, 10)]:
        pixels = torch.randn(batch, 3, side, side, device=peer_device(job))
        race_on(job, f"{batch} x 3x{side}x{side} f16", 0.5, runs, sides, pixels)


def llama(job: Job) -> None:
    """Ours takes a mask, as exports do. PyTorch gets none, which is faster."""
    model, module = both_sides(job, "llama-f16")
    config, place = module.model.config, peer_device(job)

    def request(new: int, old: int) -> list[torch.Tensor]:
        mask = torch.ones(1, old + new, dtype=torch.int64, device=place)
        positions = torch.arange(old, old + new, device=place)[None]
        return [torch.randint(config.vocab_size, (1, new), device=place), mask, positions]

    def past(length: int) -> list[torch.Tensor]:
        return [x.to(place) for x in cache_of(config, 1, length).values()]

    def prompt(length: int) -> None:
        inputs = request(length, 0)
        ours = functools.partial(model, *shared(*inputs, *past(0)))
        theirs = functools.partial(module.model, inputs[0], use_cache=True)
        race(job, f"prompt of {length}", 0.9, 4, ours, theirs)

    def token(length: int, target: float, runs: int = 8) -> None:
        """Our cache grows by one in each run. PyTorch starts from the same length each time."""
        fixed, (ids, _, positions) = past(length), request(1, length)
        cache, ahead = shared(*fixed), itertools.count(length)
        requests = iter([shared(*request(1, next(ahead))) for _ in range((1 + ROUNDS) * runs)])

        def ours() -> None:
            cache[:] = model(*next(requests), *cache)[1:]

        theirs = functools.partial(module, ids, None, positions, *fixed)
        race(job, f"token after {length}", target, runs, ours, theirs)

    with job.attempt("prompt"):
        prompt(40 if job.rehearsal else 2048)
    for length, target in [(512, 0.8), (700 if job.rehearsal else 8000, 1.0)]:
        with job.attempt(f"token after {length}"):
            token(length, target)
