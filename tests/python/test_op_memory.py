"""An image op needs little memory beyond its inputs and outputs."""

import numpy as np
import pytest

import onnx_models as models
from op_checks import Noise, build, ints, use

# Prints how far a run raises the resident memory, and the size of its results, in bytes.
MEASURE = """
import pathlib, numpy, plugbay
def status(name):
    return int(pathlib.Path("/proc/self/status").read_text().split(name)[1].split()[0]) << 10
inputs = dict(numpy.load("inputs.npz"))
model = plugbay.load("model.onnx", runtime=plugbay.Runtime(threads=1))
before = status("VmRSS:")
results = model.run(inputs)
print(status("VmHWM:") - before, sum(y.nbytes for y in results.values()))
"""


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def one_large_box(channels, dtype):
    starts = Noise().indices(0, 190, 300, 2)
    boxes = np.vstack([np.hstack([starts, starts + 7]), [0, 0, 200, 200]]).astype(dtype)
    x, images = zeros(1, channels, 200, 200, dtype=dtype), zeros(301, dtype=np.int64)
    return use("RoiAlign", x, boxes, images, output_height=7, output_width=7)


SAME = {"pads": [2] * 4}
USES = {
    "RoiAlign": lambda: one_large_box(256, np.float32),
    "GridSample": lambda: use(
        "GridSample", zeros(1, 16, 64, 64), zeros(1, 256, 256, 2), mode="cubic"
    ),
    "DeformConv": lambda: use(
        "DeformConv", zeros(1, 128, 64, 64), zeros(8, 128, 5, 5), zeros(1, 50, 64, 64), **SAME
    ),
    "Col2Im": lambda: use("Col2Im", zeros(1, 25, 400 * 400), ints(400, 400), ints(5, 5), **SAME),
    "MaxPool": lambda: use(
        "MaxPool", zeros(1, 8, 200, 200), outputs=2, kernel_shape=[5, 5], **SAME
    ),
    "MaxPool by columns": lambda: use(
        "MaxPool",
        zeros(1, 16, 512, 512, dtype=np.uint8),
        outputs=2,
        kernel_shape=[8, 8],
        strides=[8, 8],
        storage_order=1,
    ),
    "MaxPool of float64": lambda: use(
        "MaxPool", zeros(1, 8, 200, 200, dtype=float), kernel_shape=[9, 9]
    ),
    "LRN": lambda: use("LRN", zeros(1, 64, 64, 64), size=63),
    "ConvTranspose of few pixels": lambda: use(
        "ConvTranspose", zeros(1, 8, 2, 2, dtype=float), zeros(8, 8, 48, 48, dtype=float)
    ),
    "Resize": lambda: use(
        "Resize",
        zeros(1, 3, 1080, 1920, dtype=np.uint8),
        None,
        None,
        ints(1, 3, 224, 224),
        mode="cubic",
        antialias=1,
    ),
}


@pytest.fixture
def working_memory(python):
    """What a run takes beyond its results, and the size of its inputs and results together."""

    def measure(each):
        model, feeds = build([each], 20, "static")
        models.save(model, python.folder / "model.onnx")
        np.savez(python.folder / "inputs.npz", allow_pickle=False, **feeds)
        peak, results = map(int, python("-c", MEASURE).stdout.split())
        return peak - results, results + sum(x.nbytes for x in feeds.values())

    return measure


@pytest.mark.parametrize("op", USES)
def test_working_memory_is_within_twice_the_data(working_memory, op):
    taken, data = working_memory(USES[op]())
    assert taken < 2 * data + (16 << 20)


def test_a_decomposed_roi_align_takes_memory_for_each_boxs_own_samples(working_memory):
    """The small boxes have one sample in a bin and the large one 29², not 29² each."""
    taken, _ = working_memory(one_large_box(16, np.float64))
    samples = (300 + 29**2) * 7 * 7 * 16 * 8
    assert taken < 8 * samples + (16 << 20)
