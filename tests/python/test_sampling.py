"""The ops that read between pixels. `float32` takes the cpu's kernels, and `float64` decomposes."""

import itertools

import numpy as np
import pytest

import differentiate
import onnx_models as models
from op_checks import Noise, build, ints, use

TRANSFORM = "coordinate_transformation_mode"
DTYPES = [np.float32, np.float64]


def with_nan_corners(x):
    x[..., 0, 0] = x[..., -1, -1] = np.nan
    return x


def test_what_lies_outside_an_image_is_zero_beside_a_nan(check):
    uses = []
    for dtype in DTYPES:
        x = np.array([[[[np.nan, 2], [3, np.inf]]]], dtype)
        far = np.array([[[[-9, -9], [9, 9], [-np.inf, np.inf]]]], dtype)
        for mode in ["linear", "nearest", "cubic"]:
            uses.append(use("GridSample", x, far, mode=mode).gives(np.zeros((1, 1, 1, 3), dtype)))
        boxes = np.array([[-9, -9, -5, -5], [5, 5, 9, 9]], dtype)
        for mode, ratio in itertools.product(["avg", "max"], [0, 2]):
            each = use("RoiAlign", x, boxes, ints(0, 0), mode=mode, sampling_ratio=ratio)
            uses.append(each.gives(np.zeros((2, 1, 1, 1), dtype)))
    check(uses, 20)


def test_a_nan_reaches_only_the_samples_that_read_it(check):
    noise, grids, convolutions = Noise(), [], []
    for dtype in DTYPES:
        x = with_nan_corners(noise(2, 6, 7, 8, dtype=dtype))
        for mode, aligned in itertools.product(["linear", "nearest", "cubic"], [0, 1]):
            grid = noise(2, 5, 9, 2, dtype=dtype)
            grids.append(use("GridSample", x, grid, mode=mode, align_corners=aligned, slack=50))
        # ONNX's reference samples in float32, which is exact for these.
        small = with_nan_corners(noise.indices(-9, 9, 1, 1, 5, 5, dtype=dtype))
        offset = noise.indices(-8, 8, 1, 8, 4, 4, dtype=dtype) / 2 + 0.25
        w = noise(2, 1, 2, 2, dtype=dtype)
        convolutions.append(use("DeformConv", small, w, offset, slack=50))
    check(grids, 20, by=models.reference)
    # ONNX Runtime's DeformConv reads the first pixel, with no weight, for a tap that is outside.
    check(convolutions, 20)


def test_boxes_of_every_size_choose_their_own_samples(check):
    noise, uses = Noise(), []
    corners = np.sort(noise.indices(-8, 60, 30, 2, 2), axis=1).reshape(30, 4)
    settings = itertools.product(DTYPES, ["avg", "max"], ["half_pixel", "output_half_pixel"])
    for dtype, mode, transform in settings:
        inputs = noise(2, 6, 11, 13, dtype=dtype), corners.astype(dtype), noise.indices(0, 2, 30)
        shape = {"output_height": 2, "output_width": 4, "spatial_scale": 0.25, TRANSFORM: transform}
        uses.append(use("RoiAlign", *inputs, mode=mode, slack=20, **shape))
    none = use("RoiAlign", inputs[0], np.zeros((0, 4)), ints()).gives(np.zeros((0, 6, 1, 1)))
    check([*uses, none], 16, by=models.reference)


def test_a_box_far_larger_than_the_image_costs_only_what_is_in_it(check):
    """There is a sample at the centre of each of the 20 pixels, and a ring just outside them."""
    side = 2.0**21
    box = np.float32([[-side, -side, side, side]])
    each = use("RoiAlign", np.ones((1, 1, 4, 5), np.float32), box, ints(0))
    (mean,) = check.run([each], 16).values()
    np.testing.assert_allclose(mean.item(), 6 * 7 / (2 * side) ** 2, rtol=1e-6)


def test_the_nearest_of_large_integers_is_exact(check):
    x = np.int32([[[2**24 + 1, -(2**30) - 1]]])
    grid = np.float32([[[0.5], [-0.5], [3]]])
    wanted = np.int32([[[-(2**30) - 1, 2**24 + 1, 0]]])
    check([use("GridSample", x, grid, mode="nearest").gives(wanted)], 20)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_boxes_that_choose_their_own_samples_have_gradients(tmp_path, mode):
    boxes = np.array([[0.3, 0.4, 5.1, 4.2], [1.2, 2.1, 2.9, 3.3]])
    each = use("RoiAlign", Noise()(1, 2, 6, 7, dtype=float), boxes, ints(0, 0), mode=mode)
    folder = differentiate.prepare(tmp_path, *build([each], 16, "static"))
    (outcome,) = differentiate.run("finite", folder)
    assert float(outcome) < 1e-6
