"""The step of the GPU bundle for what cuDNN does not promise, at the sizes of ResNet-50's layers.

It must keep infinities, and a NaN through ReLU. Threads share a model while it is recorded.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper, numpy_helper

import plugbay
from job import DEVICE, Job

DEPTH = 10


def chain(channels: int, taps: int, groups: int, dtype: Any) -> Any:
    """Convolutions with ReLU, of which every other has a residual."""
    shape = (channels, channels // groups, taps, taps)
    weights = np.random.default_rng(0).standard_normal(shape) / np.prod(shape[1:]) ** 0.5
    constants = {"w": weights.astype(dtype), "b": np.full(channels, 0.1, dtype)}
    nodes = []
    for n in range(DEPTH):
        how: dict[str, Any] = {"pads": [taps // 2] * 4, "group": groups}
        nodes.append(helper.make_node("Conv", [f"y{n}", "w", "b"], [f"c{n}"], **how))
        if n % 2:
            nodes.append(helper.make_node("Add", [f"c{n}", f"y{n - 1}"], [f"s{n}"]))
        nodes.append(helper.make_node("Relu", nodes[-1].output, [f"y{n + 1}"]))
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        nodes,
        "chain",
        [helper.make_tensor_value_info("y0", element, ["n", channels, 28, 28])],
        [helper.make_empty_tensor_value_info(f"y{DEPTH}")],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)])
    return plugbay.load(model.SerializeToString(), DEVICE, strict=True)


def keeps_a_nan(model: Any, x: NDArray[Any], reach: int) -> None:
    x[0, :, 0, 0] = np.nan
    wanted = np.zeros(x.shape, bool)
    wanted[0, :, : reach + 1, : reach + 1] = True
    np.testing.assert_array_equal(np.isnan(model(x).numpy()), wanted)


def keeps_infinities(x: NDArray[Any], taps: int, groups: int) -> None:
    """A layer with no ReLU, with a bias and without."""
    channels = x.shape[1]
    x[0, :, 9, 9], x[0, :, 19, 19] = -np.inf, np.inf
    weights = np.full((channels, channels // groups, taps, taps), 0.01, x.dtype)
    for bias in ([], [np.ones(channels, x.dtype)]):
        given = [plugbay.tensor(it, device=DEVICE) for it in (x, weights, *bias)]
        y = plugbay.device(DEVICE).call("Conv", *given, pads=[taps // 2] * 4, group=groups).numpy()
        np.testing.assert_array_equal(y[0, :, [9, 19], [9, 19]], x[0, :, [9, 19], [9, 19]])


def repeats(model: Any, x: NDArray[Any]) -> None:
    first = model(x).numpy()
    for _ in range(5):
        np.testing.assert_array_equal(model(x).numpy(), first)


def layers(job: Job) -> None:
    normal = np.random.default_rng(1).standard_normal
    channels, batches = (8, [1]) if job.rehearsal else (256, [1, 64])
    for dtype in ("float16", "float32"):
        for taps, groups in [(1, 1), (3, 1), (3, 2)]:
            with job.attempt(name := f"{taps}x{taps} in {groups} {dtype}"):
                model = chain(channels, taps, groups, dtype)
                images = [normal((n, channels, 28, 28)).astype(dtype) for n in (*batches, 1, 2, 3)]
                for x in images[: len(batches)]:
                    keeps_infinities(x.copy(), taps, groups)
                    keeps_a_nan(model, x.copy(), DEPTH * (taps // 2))
                with ThreadPoolExecutor(3) as pool:
                    list(pool.map(functools.partial(repeats, model), images[-3:]))
                job.report(name, "ok", "NaN and infinities are kept, and results repeat")
