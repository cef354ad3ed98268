"""The step of the GPU bundle that shares tensors with PyTorch by DLPack.

Each case with streams keeps one side busy for a while, so that a missing wait reads stale memory.
In a rehearsal both libraries are on the CPU, and those cases can only pass.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import plugbay
from job import DEVICE, Job

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool)


class Legacy:
    """Hides that a library knows DLPack's versions."""

    def __init__(self, source: Any) -> None:
        self.source, self.__dlpack_device__ = source, source.__dlpack_device__

    def __dlpack__(self, stream: int | None = None) -> Any:
        return self.source.__dlpack__(stream=stream)


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


@contextlib.contextmanager
def on_stream(place: str, is_own: bool) -> Iterator[None]:
    """Puts PyTorch's work on a new stream, or leaves it on the default one."""
    torch.get_device_module(place).synchronize()
    is_new = is_own and place != "cpu"
    with torch.cuda.stream(torch.cuda.Stream()) if is_new else contextlib.nullcontext():
        yield


def slow_one(place: str) -> Any:
    """A square of `size` ones over `size`, which is its own square, and how often to square it."""
    size = 64 if place == "cpu" else 4096
    return np.full((size, size), 1 / size, np.float32), 30


def late(square: Any, times: int) -> Any:
    """The number 1, in either library, once a GPU has worked for some tens of milliseconds."""
    for _ in range(times):
        square = square @ square
    return square[0].sum()


def layouts(place: str, wrap: Any) -> None:
    for dtype in DTYPES:
        whole = (torch.arange(48, device=place) % 5).reshape(6, 8).to(dtype)
        for theirs in (whole, whole[1:, 3::2], whole.T, whole[2].expand(3, 8), whole[1, 1]):
            ours = plugbay.from_dlpack(wrap(theirs))
            what = f"{dtype} with strides {theirs.stride()}"
            require(ours.astype("float32").tolist() == theirs.tolist(), f"{what} came in wrong")
            back = torch.from_dlpack(wrap(ours))
            require(back.data_ptr() == theirs.data_ptr(), f"{what} was copied")
            require(back.dtype == dtype and torch.equal(back, theirs), f"{what} went out wrong")


def import_waits(place: str, is_own: bool) -> None:
    values, times = slow_one(place)
    with on_stream(place, is_own):
        theirs = torch.zeros(1 << 20, device=place)
        theirs += late(torch.from_numpy(values).to(place), times)
        ours = plugbay.from_dlpack(theirs, copy=False) * 2
        require((ours.numpy() == 2).all(), "it was read before PyTorch had written it")


def export_waits(place: str, is_own: bool) -> None:
    values, times = slow_one(place)
    with on_stream(place, is_own):
        # Memory that is reused must not hold the right answer from the case before.
        number = 3 + is_own
        numbers = plugbay.tensor(np.full(1 << 20, number, np.float32), device=place)
        ours = numbers * late(plugbay.tensor(values, device=place), times) + 10
        theirs = torch.from_dlpack(ours).clone()
        require((theirs == number + 10).all(), "PyTorch read it before it was written")


def deleter_waits(place: str, is_own: bool) -> None:
    values, times = slow_one(place)
    with on_stream(place, is_own):
        borrowed = plugbay.from_dlpack(torch.ones(1 << 20, device=place), copy=False)
        ours = borrowed * late(plugbay.tensor(values, device=place), times)
        del borrowed
        # PyTorch's allocator hands the block out again as soon as it has it back.
        others = [torch.zeros(1 << 20, device=place) for _ in range(8)]
        require((ours.numpy() == 1).all() and others, "it was freed while it was being read")


def dlpack(job: Job) -> None:
    place = "cpu" if job.rehearsal else DEVICE
    cases: dict[str, tuple[Any, Any]] = {
        "versioned": (layouts, lambda tensor: tensor),
        "legacy": (layouts, Legacy),
    }
    for case in (import_waits, export_waits, deleter_waits):
        name = case.__name__.removesuffix("_waits")
        cases |= {f"{name}, default stream": (case, False), f"{name}, own stream": (case, True)}
    for name, (check, argument) in cases.items():
        with job.attempt(name):
            # The first time, compiling and allocating wait for the GPU, which would hide a race.
            for _ in range(2):
                check(place, argument)
            job.report(name, "ok", "shared with PyTorch")
