"""The step of the GPU bundle that checks and times shapes on which a simple kernel idles the card.

Both sides run from Python on the same inputs, which are on the device. The answer is PyTorch's in
float64, and the target is no more time than PyTorch eager.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import onnx
import torch
from torch.nn import functional

import plugbay
from benchmarks import peer_device, time_peer, verdict
from job import DEVICE, Job

RUNS = 10
# Of each element's size plus the mean size.
TOLERANCES = {torch.float16: 2**-8, torch.float32: 2e-5}
ONNX_TYPES = {
    torch.float16: onnx.TensorProto.FLOAT16,
    torch.float32: onnx.TensorProto.FLOAT,
    torch.int64: onnx.TensorProto.INT64,
}


class Case(NamedTuple):
    name: str
    op: str
    attributes: dict[str, Any]
    inputs: list[torch.Tensor]
    eager: Callable[..., torch.Tensor]
    # Integer inputs after the others, which are constants of the model.
    constants: tuple[int, ...] = ()


def cases(job: Job) -> Iterator[Case]:
    place = peer_device(job)
    half, single = (
        functools.partial(torch.randn, dtype=dtype, device=place)
        for dtype in (torch.float16, torch.float32)
    )

    def size(full: int, rehearsed: int) -> int:
        return rehearsed if job.rehearsal else full

    for dtype, normal, n in [("f32", single, 197), *(("f16", half, n) for n in (197, 1500, 50257))]:
        x = normal(size((1 << 27) // n, 2), n)
        yield Case(f"softmax-{n} {dtype}", "Softmax", {}, [x], lambda x: x.softmax(-1))

    def conv(
        name: str, x: torch.Tensor, taps: int, stride: int = 1, is_dense: bool = False
    ) -> Case:
        channels, axes = x.shape[1], x.dim() - 2
        groups = 1 if is_dense else channels
        weights = half(channels, channels // groups, *[taps] * axes)
        attributes = {"group": groups, "strides": [stride] * axes, "pads": [taps // 2] * 2 * axes}
        function = functional.conv1d if axes == 1 else functional.conv2d
        eager = functools.partial(function, stride=stride, padding=taps // 2, groups=groups)
        return Case(name, "Conv", attributes, [x, weights, half(channels)], eager)

    images = size(128, 1)
    yield conv("depthwise 3x3", half(images, size(144, 2), 56, 56), 3)
    yield conv("depthwise 3x3 by 2", half(images, size(96, 2), 112, 112), 3, stride=2)
    yield conv("depthwise 3x3 on 7x7", half(8 * images, size(960, 2), 7, 7), 3)
    yield conv("depthwise 7x7", half(images, size(96, 2), 56, 56), 7)
    yield conv("depthwise 31", half(images, size(512, 2), 1000), 31)
    # As they come from another convolution.
    for taps, stride in [(3, 1), (3, 2), (7, 1)]:
        x = half(images, 56, 56, size(144, 8)).permute(0, 3, 1, 2)
        yield conv(f"channels-last {taps}x{taps} by {stride}", x, taps, stride)
    # The same work, in one image that unfolds to 2.5 GiB and in many.
    side = size(192, 2)
    yield conv("conv of one image", half(1, 64, 8 * side, 8 * side), 3, is_dense=True)
    yield conv("conv of 64 images", half(64, 64, side, side), 3, is_dense=True)

    for name, count, targets, row in [
        ("scatter-add", size(1 << 24, 300), size(1 << 20, 50), ()),
        ("scatter-add to one", size(1 << 24, 300), 1, ()),
        ("scatter-add of rows", size(1 << 16, 100), size(30522, 50), (768,)),
    ]:
        indices = torch.randint(targets, (count, 1), device=place)
        inputs = [single(targets, *row), indices, single(count, *row)]
        yield Case(name, "ScatterND", {"reduction": "add"}, inputs, add_at)

    for name, x in [
        ("cumsum of one row", single(size(1 << 26, 1 << 14))),
        ("cumsum of columns", single(size(1 << 16, 300), size(1024, 32))),
    ]:
        yield Case(name, "CumSum", {}, [x], lambda x: x.cumsum(0), constants=(0,))


def add_at(data: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor) -> torch.Tensor:
    return data.index_add(0, indices[:, 0], updates)


def load(job: Job, case: Case) -> Any:
    helper = onnx.helper
    inputs = [
        helper.make_tensor_value_info(f"x{i}", ONNX_TYPES[x.dtype], x.shape)
        for i, x in enumerate(case.inputs)
    ]
    constants = [
        helper.make_tensor(f"c{i}", onnx.TensorProto.INT64, [], [value])
        for i, value in enumerate(case.constants)
    ]
    names = [*(x.name for x in inputs), *(x.name for x in constants)]
    node = helper.make_node(case.op, names, ["y"], **case.attributes)
    outputs = [helper.make_empty_tensor_value_info("y")]
    graph = helper.make_graph([node], case.op, inputs, outputs, constants)
    path = job.work / f"{case.name}.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)]), path)
    return plugbay.load(path, DEVICE, strict=True)


def measure(job: Job, case: Case) -> None:
    inputs = [plugbay.from_dlpack(x).to(DEVICE) for x in case.inputs]
    run = functools.partial(load(job, case), *inputs)
    y, again = (torch.from_dlpack(run().to(peer_device(job))) for _ in range(2))
    wanted = case.eager(*(x.double() if x.is_floating_point() else x for x in case.inputs))
    if y.shape != wanted.shape or not torch.equal(y, again):
        raise ValueError(f"two runs differ, or {y.shape} is not {wanted.shape}")
    error = float(((y - wanted).abs() / (wanted.abs() + wanted.abs().mean())).max())
    if not error <= TOLERANCES[y.dtype]:
        raise ValueError(f"the error is {error:.1e}, over {TOLERANCES[y.dtype]:.1e}")

    # A copy that moves as many bytes as the inputs and the output have.
    moved = sum(x.nbytes for x in [*case.inputs, y])
    source = torch.randint(256, (moved // 2,), dtype=torch.uint8, device=y.device)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    # PyTorch's wait is for the whole context, which the plugin shares.
    ours, theirs, ideal = (
        time_peer(job, RUNS, work)
        for work in (run, functools.partial(case.eager, *case.inputs), copy)
    )
    result = (
        f"{ours * 1e3:.3f} ms, {ours / theirs:.2f} of PyTorch's {theirs * 1e3:.3f}; "
        f"{ideal / ours:.0%} of a copy's speed"
    )
    figures = {"seconds": ours, "peer": theirs, "at_copy_speed": ideal, "error": error}
    job.report(case.name, verdict(ours <= theirs), result, **figures)


def cliffs(job: Job) -> None:
    torch.manual_seed(0)
    for case in cases(job):
        with job.attempt(case.name):
            measure(job, case)
