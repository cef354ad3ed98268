"""Convolutions, pools, resizing, sampling and detection."""

from typing import Any

import numpy as np

from op_cases.case import FEATURES, Array, Data, case, integers, normal, uniform, weight

MAP = normal(*FEATURES)
PIXELS = integers(0, 256, 1, 3, 1080, 1920, dtype=np.uint8)
SMALL_MAP = normal(1, 128, 80, 80)
DOUBLED = np.array([1, 1, 2, 2], np.float32)
SAME: dict[str, Any] = {"pads": [1] * 4}
HALVING: dict[str, Any] = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
PAIRS: dict[str, Any] = {"kernel_shape": [2, 2], "strides": [2, 2]}


def boxes(count: int, side: int, largest: int) -> Data:
    def make(random: np.random.Generator) -> Array:
        corners = random.uniform(0, side - largest, (count, 2))
        return np.hstack([corners, corners + random.uniform(4, largest, (count, 2))]).astype("f")

    return Data(make)


def corners_of_pairs(x: Array) -> Array:
    """Where a pool of 2x2 found its maxima, given 0 or 1 for the column of each."""
    n, c, h, w = x.shape
    return np.arange(4 * x.size).reshape(n, c, 2 * h, 2 * w)[..., ::2, ::2] + x


def warp(random: np.random.Generator) -> Array:
    """A grid that moves each of 128x128 points a little, as optical flow does."""
    steps = np.linspace(-1, 1, 128)
    return (
        np.stack(np.meshgrid(steps, steps), -1) + random.normal(0, 0.02, (1, 128, 128, 2))
    ).astype("f")


ONE_HUGE_BOX = boxes(300, 200, 14).then(lambda x: np.vstack([x, [0, 0, 199, 199]]).astype("f"))
ALIGNED: dict[str, Any] = {"output_height": 7, "output_width": 7}

CASES = [
    case("Conv", "3x3", normal(2, 64, 56, 56), weight(64, 64, 3, 3), weight(64), **SAME),
    case("Conv", "3x3 on 7x7", normal(1, 512, 7, 7), weight(512, 512, 3, 3), **SAME),
    case("Conv", "1x1", normal(2, 256, 56, 56), weight(64, 256, 1, 1)),
    case(
        "Conv",
        "a stem of 7x7",
        normal(2, 3, 224, 224),
        weight(64, 3, 7, 7),
        strides=[2, 2],
        pads=[3] * 4,
    ),
    case("Conv", "patches", normal(1, 3, 224, 224), weight(768, 3, 16, 16), strides=[16, 16]),
    case("Conv", "depthwise", normal(4, 144, 56, 56), weight(144, 1, 3, 3), group=144, **SAME),
    case(
        "Conv",
        "depthwise 7x7",
        normal(8, 384, 14, 14),
        weight(384, 1, 7, 7),
        group=384,
        pads=[3] * 4,
    ),
    case(
        "Conv",
        "depthwise on 7x7",
        normal(16, 768, 7, 7),
        weight(768, 1, 7, 7),
        group=768,
        pads=[3] * 4,
    ),
    case("Conv", "32 groups", normal(2, 256, 28, 28), weight(256, 8, 3, 3), group=32, **SAME),
    case(
        "Conv",
        "dilated audio",
        normal(1, 128, 4000),
        weight(128, 128, 7),
        dilations=[3],
        pads=[9, 9],
    ),
    case("Conv", "a volume", normal(1, 16, 32, 32, 32), weight(16, 16, 3, 3, 3), pads=[1] * 6),
    case(
        "ConvTranspose", "", normal(1, 128, 40, 40), weight(128, 64, 4, 4), strides=[2, 2], **SAME
    ),
    case(
        "ConvTranspose",
        "audio",
        normal(1, 256, 500),
        weight(256, 128, 16),
        strides=[8],
        pads=[4, 4],
    ),
    case(
        "ConvTranspose",
        "depthwise",
        SMALL_MAP,
        weight(128, 1, 4, 4),
        group=128,
        strides=[2, 2],
        **SAME,
    ),
    case("ConvTranspose", "2x2", normal(1, 64, 128, 128), weight(64, 32, 2, 2), strides=[2, 2]),
    case(
        "ConvTranspose",
        "small images",
        normal(16, 512, 4, 4),
        weight(512, 256, 4, 4),
        strides=[2, 2],
        **SAME,
    ),
    case(
        "DeformConv",
        "",
        normal(1, 64, 56, 56),
        weight(64, 64, 3, 3),
        normal(1, 18, 56, 56),
        weight(64),
        uniform(0, 1, 1, 9, 56, 56),
        opset=22,
        **SAME,
    ),
    case("MaxPool", "", MAP, **HALVING),
    case("MaxPool", "5x5", normal(8, 256, 20, 20), kernel_shape=[5, 5], pads=[2] * 4),
    case("MaxPool", "with indices", normal(2, 64, 112, 112), outputs=2, **HALVING),
    case("MaxPool", "uint8", integers(0, 256, 2, 64, 112, 112, dtype=np.uint8), **HALVING),
    case("AveragePool", "", MAP, **HALVING),
    case("AveragePool", "audio", normal(4, 512, 1500), kernel_shape=[2], strides=[2]),
    case("AveragePool", "whole planes", normal(32, 2048, 7, 7), kernel_shape=[7, 7]),
    case("LpPool", "5x5", normal(8, 256, 20, 20), kernel_shape=[5, 5], pads=[2] * 4),
    case("LpPool", "", normal(2, 64, 112, 112), **PAIRS),
    *(case(f"Global{kind}Pool", "", normal(32, 2048, 7, 7)) for kind in ["Average", "Max"]),
    case("GlobalAveragePool", "large planes", uniform(0, 1, *FEATURES)),
    case("GlobalLpPool", "", normal(8, 2048, 7, 7)),
    case(
        "MaxUnpool",
        "",
        normal(4, 64, 56, 56),
        integers(0, 2, 4, 64, 56, 56).then(corners_of_pairs),
        **PAIRS,
    ),
    case("Col2Im", "", normal(1, 64 * 9, 64 * 64), [64, 64], [3, 3], **SAME),
    case("Resize", "nearest", SMALL_MAP, None, DOUBLED),
    case("Resize", "linear", SMALL_MAP, None, DOUBLED, mode="linear"),
    case("Resize", "cubic", normal(1, 3, 256, 256), None, DOUBLED, mode="cubic"),
    case(
        "Resize",
        "antialiased",
        PIXELS.astype("f"),
        None,
        None,
        [1, 3, 224, 224],
        mode="linear",
        antialias=1,
    ),
    case("Resize", "uint8", PIXELS, None, None, [1, 3, 640, 640], mode="linear").but(steps=1),
    case(
        "Resize",
        "channels last",
        normal(1, 80, 80, 128),
        None,
        DOUBLED[[0, 2, 3, 1]],
        mode="linear",
    ),
    case(
        "Resize",
        "a volume",
        normal(1, 16, 32, 32, 32),
        None,
        None,
        [1, 16, 64, 64, 64],
        mode="linear",
    ),
    case("Upsample", "", SMALL_MAP, DOUBLED, opset=9),
    case("AffineGrid", "", normal(8, 2, 3), [8, 3, 256, 256]),
    case("GridSample", "linear", normal(1, 64, 128, 128), Data(warp)),
    case(
        "GridSample",
        "nearest",
        normal(1, 64, 128, 128),
        Data(warp),
        mode="nearest",
        padding_mode="border",
    ),
    case(
        "GridSample",
        "cubic",
        normal(1, 16, 128, 128),
        Data(warp),
        mode="cubic",
        padding_mode="reflection",
    ),
    case(
        "RoiAlign",
        "2x2 samples",
        normal(1, 256, 100, 100),
        boxes(100, 100, 40),
        integers(0, 1, 100),
        sampling_ratio=2,
        **ALIGNED,
    ),
    case(
        "RoiAlign",
        "300 small boxes and a huge one",
        normal(1, 256, 200, 200),
        ONE_HUGE_BOX,
        integers(0, 1, 301),
        sampling_ratio=0,
        **ALIGNED,
    ),
    case(
        "NonMaxSuppression",
        "",
        boxes(8400, 640, 200).then(lambda x: x[None]),
        uniform(0, 1, 1, 80, 8400).then(lambda x: x**20),
        [100],
        np.array([0.5], np.float32),
        np.array([0.25], np.float32),
    ),
]
