"""Resizing, transposed convolution, sampling and the other image ops, in every style of input."""

import itertools

import numpy as np
import pytest

import onnx_models as models
from op_checks import Noise, ints, onnx_reference, use

TRANSFORM = "coordinate_transformation_mode"


def floats(*values):
    return np.array(values, np.float32)


def test_resize_in_each_mode_and_transform(check):
    x, uses = Noise()(2, 2, 5, 7), []
    transforms = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
    for mode, transform in itertools.product(
        ["nearest", "linear", "cubic"], [*transforms, "asymmetric"]
    ):
        attributes = {"mode": mode, TRANSFORM: transform, "slack": 20}
        uses.append(use("Resize", x, None, floats(1, 1, 2, 0.6), **attributes))
        uses.append(use("Resize", x, None, None, ints(2, 2, 3, 12), **attributes))
    # Where a pixel is midway but for the scale's rounding, ONNX's reference follows that rounding.
    check([each for each in uses if each.attributes["mode"] == "nearest"], 19, models.reference)
    uses = [each for each in uses if each.attributes["mode"] != "nearest"]
    for mode, outside in itertools.product(["linear", "cubic"], [0, 1]):
        attributes = {"mode": mode, "exclude_outside": outside, "axes": [-1, 2], "slack": 20}
        uses.append(use("Resize", x, None, floats(0.4, 1.5), antialias=1, **attributes))
    for policy in ["not_larger", "not_smaller"]:
        uses.append(
            use("Resize", x, None, None, ints(9, 9), axes=[2, 3], keep_aspect_ratio_policy=policy)
        )
    crop = {TRANSFORM: "tf_crop_and_resize", "extrapolation_value": 9.0, "slack": 20}
    uses.append(
        use(
            "Resize",
            x,
            floats(-0.2, 0.1, 0.7, 1.3),
            None,
            ints(4, 5),
            axes=[2, 3],
            mode="linear",
            **crop,
        )
    )
    check(uses, 19)


def test_resize_of_integers_rounds_and_saturates_and_nan_stays_near(check):
    corners = {TRANSFORM: "align_corners"}
    step, lone = np.uint8([0, 0, 255, 255]), floats(1, np.nan, 3)
    check(
        [
            use("Resize", np.uint8([10, 20]), None, None, ints(4), mode="linear", **corners).gives(
                np.uint8([10, 13, 17, 20])
            ),
            use("Resize", step, None, None, ints(7), mode="cubic", **corners).gives(
                np.uint8([0, 0, 0, 128, 255, 255, 255])
            ),
            use("Resize", lone, None, None, ints(5), mode="linear", **corners).gives(
                floats(1, np.nan, np.nan, np.nan, 3)
            ),
            use("Resize", floats(1, -np.inf), None, None, ints(3), mode="linear", **corners).gives(
                floats(1, -np.inf, -np.inf)
            ),
            use("Resize", np.array([True, False]), None, floats(2)).gives(
                np.array([1, 1, 0, 0], bool)
            ),
            use("Resize", np.zeros((0, 2), np.float32), None, floats(1, 2), mode="linear").gives(
                np.zeros((0, 4), np.float32)
            ),
        ],
        19,
    )


@pytest.mark.parametrize(
    ("op", "opset"), [("Upsample", 7), ("Upsample", 9), ("Resize", 10), ("Resize", 11)]
)
def test_older_spellings_of_resize(check, op, opset):
    x, scales = Noise()(1, 2, 3, 4), floats(1, 1, 2, 1.5)
    inputs = {7: [], 9: [scales], 10: [scales], 11: [floats(), floats(), ints(1, 2, 6, 6)]}[opset]
    attributes = {"scales": scales.tolist()} if opset == 7 else {}
    uses = [use(op, x, *inputs, mode=mode, slack=5, **attributes) for mode in ("nearest", "linear")]
    check(uses, opset, by=models.reference)


def test_resize_at_opset_10_rounds_up_along_the_axes_that_shrink(check):
    x = np.arange(1, 9, dtype=np.float32).reshape(1, 1, 2, 4)
    uses = [use("Resize", x, floats(1, 1, 0.6, 0.6)).gives(floats(1, 3).reshape(1, 1, 1, 2))]
    for scales in itertools.product([0.3, 0.7, 1, 1.7], [1 / 3, 0.6, 2.5]):
        uses.append(use("Resize", Noise()(1, 2, 10, 21), floats(1, 1, *scales)))
    check(uses, 10, by=models.reference)


def test_resize_keeps_ties_and_the_axes_that_it_does_not_scale(check):
    x, uses = Noise()(2, 3, 10, 21), []
    for transform, rounding in itertools.product(
        ["half_pixel", "tf_half_pixel_for_nn"], ["floor", "ceil", "round_prefer_ceil"]
    ):
        attributes = {TRANSFORM: transform, "nearest_mode": rounding}
        uses.append(use("Resize", x, floats(), floats(1, 1, 1 / 3, 0.6), **attributes))
        uses.append(use("Resize", x, floats(), floats(1, 1, 1.2, 0.3), **attributes))
    check(uses, 11, by=models.reference)


def test_conv_transpose(check):
    noise = Noise()
    x, w, bias = noise(2, 4, 3, 5), noise(4, 3, 3, 2), noise(3)
    settings = [
        {},
        {"strides": [2, 3], "pads": [1, 0, 0, 2], "output_padding": [1, 2]},
        {"strides": [2, 2], "dilations": [2, 3]},
        {"strides": [2, 1], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 1], "auto_pad": "SAME_LOWER"},
        {"strides": [3, 2], "output_shape": [8, 9]},
    ]
    uses = [use("ConvTranspose", x, w, bias, slack=10, **attributes) for attributes in settings]
    uses.append(use("ConvTranspose", x, w, noise(6), group=2, strides=[2, 2], slack=10))
    uses.append(
        use("ConvTranspose", noise(1, 3, 9), noise(3, 2, 16), strides=[8], pads=[4, 4], slack=10)
    )
    uses.append(
        use(
            "ConvTranspose", noise(1, 2, 2, 3, 2), noise(2, 1, 2, 2, 3), strides=[2, 1, 2], slack=10
        )
    )
    uses.append(
        use(
            "Col2Im",
            noise(2, 12, 9),
            ints(5, 4),
            ints(3, 2),
            pads=[1, 0, 1, 1],
            strides=[2, 1],
            dilations=[1, 2],
            slack=10,
        )
    )
    # Integers have no kernel, so they are decomposed.
    blocks = use("Col2Im", np.int32([[[1, 2, 3], [10, 20, 30]]]), ints(4), ints(2))
    uses.append(blocks.gives(np.int32([[[1, 12, 23, 30]]])))
    check(uses, 19, by=models.reference)


def alone(each, sizes="fixed"):
    """A model of one use, whose only input is the first, and that input."""
    names = ["_" if x is None else f"x{at}" for at, x in enumerate(each.inputs)]
    x, *rest = each.inputs
    weights = {name: it for name, it in zip(names[1:], rest, strict=True) if it is not None}
    declared = {"x0": x if sizes == "fixed" else (x.dtype, [None] * x.ndim)}
    step = models.node(each.op, " ".join(names), "y", **each.attributes)
    return models.model([step], declared, ["y"], weights, 19), {"x0": x}


@pytest.mark.parametrize("sizes", ["fixed", "free"])
@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 20, 9, 31), (20, 7, 4, 4), {"strides": [2, 2], "pads": [1] * 4}),
        ((1, 4, 5, 6), (4, 3, 3, 3), {"strides": [2, 3], "output_padding": [1, 2], "group": 2}),
        ((1, 3, 50, 45), (3, 1, 4, 4), {"strides": [2, 2], "auto_pad": "SAME_LOWER", "group": 3}),
        ((40, 5, 1, 1), (5, 2, 4, 4), {}),
        ((1, 3, 600), (3, 2, 3), {"strides": [5], "dilations": [2], "pads": [3, 1]}),
        ((1, 2, 3, 4), (2, 2, 3, 3), {"strides": [3, 2], "output_shape": [8, 9]}),
        ((1, 2, 2, 3, 4), (2, 3, 2, 2, 3), {"strides": [2, 1, 2], "auto_pad": "VALID"}),
    ],
    ids=str,
)
def test_a_device_gets_conv_transpose_whole_or_as_other_ops(takes_whole, x, w, attributes, sizes):
    noise = Noise()
    bias = noise(w[1] * attributes.get("group", 1))
    each = use("ConvTranspose", noise(*x), noise(*w) / 4, bias, **attributes)
    takes_whole("ConvTranspose", *alone(each, sizes))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    ("x", "scales", "sizes", "attributes"),
    [
        ((1, 3, 7, 9), [1, 1, 2, 2], None, {TRANSFORM: "asymmetric", "nearest_mode": "floor"}),
        ((2, 2, 10, 21), [1, 1, 0.6, 1.2], None, {"nearest_mode": "round_prefer_ceil"}),
        ((1, 2, 9, 8), None, [1, 2, 1, 13], {TRANSFORM: "pytorch_half_pixel"}),
        ((1, 2, 9, 8), None, [1, 2, 17, 3], {TRANSFORM: "align_corners", "nearest_mode": "ceil"}),
        ((1, 5, 6, 3), None, [1, 8, 4, 3], {"cubic_coeff_a": -0.5, "exclude_outside": 1}),
        ((1, 3, 4, 40), None, [1, 6, 8, 40], {}),
        ((1, 2, 3, 2, 4), [1, 1, 2, 3, 1.5], None, {}),
        ((2, 1100), [1, 2], None, {}),
        ((1, 2, 31, 50), None, [7, 9], {"antialias": 1, "axes": [2, 3]}),
        ((1, 1, 6, 12), None, [9, 9], {"axes": [2, 3], "keep_aspect_ratio_policy": "not_larger"}),
    ],
    ids=str,
)
def test_a_device_gets_resize_whole_or_as_other_ops(
    takes_whole, x, scales, sizes, attributes, mode
):
    lists = [floats(*scales)] if scales else [None, ints(*sizes)]
    if mode == "nearest":
        attributes = attributes | {"antialias": 0, "exclude_outside": 0}
    graph, inputs = alone(use("Resize", Noise()(*x), None, *lists, mode=mode, **attributes), "free")
    # ONNX Runtime filters only some axes. ONNX's reference follows the rounding of a scale.
    wanted = (models.reference if mode == "nearest" else onnx_reference)(graph, inputs)
    takes_whole("Resize", graph, inputs, wanted)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("how", [{"mode": "linear", "antialias": 1}, {"mode": "cubic"}], ids=str)
@pytest.mark.parametrize("scale", [0.5, 2])
def test_a_picture_of_bytes_is_resized_and_rounded_once(takes_whole, dtype, how, scale):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, scales = Noise().indices(least, most + 1, 1, 8, 10, 3), floats(1, scale, scale, 1)
    (exact,) = onnx_reference(*alone(use("Resize", x.astype(float), None, scales, **how))).values()
    graph, inputs = alone(use("Resize", x.astype(dtype), None, scales, **how))
    takes_whole("Resize", graph, inputs, {"y": exact.round().clip(least, most).astype(dtype)})


def test_upsample_reaches_a_resize_kernel(takes_whole):
    inputs = {"x": Noise()(1, 2, 3, 4)}
    step = models.node("Upsample", "x", "y", scales=[1.0, 1.0, 2.0, 3.0])
    takes_whole("Resize", models.model([step], inputs, ["y"], opset=7), inputs)


def test_grid_sample(check):
    noise, uses = Noise(), []
    for mode, padding, aligned in itertools.product(
        ["linear", "nearest", "cubic"], ["zeros", "border", "reflection"], [0, 1]
    ):
        attributes = {"mode": mode, "padding_mode": padding, "align_corners": aligned, "slack": 50}
        uses.append(use("GridSample", noise(2, 3, 4, 5), noise(2, 3, 2, 2), **attributes))
        if mode != "cubic":
            uses.append(use("GridSample", noise(2, 1, 3, 2, 4), noise(2, 2, 1, 3, 3), **attributes))
    uses += [
        use("AffineGrid", noise(2, 2, 3), ints(2, 1, 3, 4), align_corners=a, slack=5)
        for a in (0, 1)
    ]
    uses.append(use("AffineGrid", noise(2, 3, 4), ints(2, 1, 5, 3, 4), slack=5))
    check(uses, 20, by=models.reference)


@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align(check, opset):
    x = Noise()(2, 3, 8, 9)
    rois = floats(0, 0, 17, 15, 3, 2, 5, 13, -6, -4, 8, 30, 4, 4, 4.5, 4.5).reshape(4, 4)
    shape = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "slack": 20}
    if opset == 10:
        # Before opset 16 there was no shift, which is what that opset calls output_half_pixel.
        wanted = use(
            "RoiAlign", x, rois, ints(1, 0, 0, 1), **shape, **{TRANSFORM: "output_half_pixel"}
        )
        (answer,) = check.run([wanted], 16).values()
        check([wanted], 16, by=models.reference)
        return check([use("RoiAlign", x, rois, ints(1, 0, 0, 1), **shape).gives(answer)], 10)
    modes = [{"mode": mode, "sampling_ratio": ratio} for mode in ("avg", "max") for ratio in (0, 2)]
    check(
        [use("RoiAlign", x, rois, ints(1, 0, 0, 1), **shape, **each) for each in modes],
        16,
        by=models.reference,
    )


def test_deform_conv(check):
    noise = Noise()
    x, w, offset = noise(2, 4, 5, 4), noise(6, 2, 2, 3), noise(2, 24, 3, 2)
    geometry = {"group": 2, "offset_group": 2, "strides": [2, 1], "pads": [1, 0, 1, 0], "slack": 20}
    check(
        [
            use("DeformConv", x, w, offset, noise(6), noise(2, 12, 3, 2), **geometry),
            use("DeformConv", x, w, offset, **geometry),
        ],
        19,
    )


def test_pools_and_rearrangements(check):
    noise = Noise()
    x, window = noise(2, 8, 4, 6), {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [1, 0, 0, 1]}
    ties = np.zeros((1, 2, 3, 3), np.uint8)
    uses = [
        use("MaxPool", each, outputs=2, storage_order=order, **window)
        for each in (x, ties + 1)
        for order in (0, 1)
    ]
    # Wide integers have no kernel, so they are decomposed.
    wide = use("MaxPool", np.int32([[[1, 7, 7, -3]]]), kernel_shape=[2], pads=[0, 1])
    uses.append(wide.gives(np.int32([[[7, 7, 7, -3]]]), ints(1, 1, 2, 3).reshape(1, 1, 4)))
    uses += [use("LpPool", x, p=p, slack=5, **window) for p in (1, 2, 3)]
    uses += [use("GlobalLpPool", x, p=3, slack=5), use("SpaceToDepth", x, blocksize=2)]
    uses += [use("DepthToSpace", x, blocksize=2, mode=mode) for mode in ("DCR", "CRD")]
    uses.append(use("CenterCropPad", x, ints(3, 9), axes=[1, -1]))
    uses.append(
        use(
            "MaxUnpool",
            noise(1, 2, 2),
            ints(1, 2, 4, 7).reshape(1, 2, 2),
            kernel_shape=[2],
            strides=[2],
        )
    )
    check(uses, 19, by=models.reference)


def test_non_max_suppression(check):
    noise = Noise()
    boxes, scores = np.abs(noise(2, 60, 4)), noise(2, 3, 60)
    limits = [[ints(9), floats(0.2)], [ints(100), floats(0.5), floats(0.3)], []]
    uses = [
        use("NonMaxSuppression", boxes, scores, *each, center_point_box=centred)
        for each in limits
        for centred in (0, 1)
    ]
    check(uses, 11, by=models.reference)


X = np.ones((1, 2, 3, 3), np.float32)


@pytest.mark.parametrize(
    ("each", "words"),
    [
        (use("Resize", X), "exactly one of the inputs scales and sizes"),
        (use("Resize", X, None, floats(1, 1, 2)), "scales must have the shape [4]"),
        (use("Resize", X, None, floats(1, 1, 2, np.nan)), "must be positive"),
        (use("Resize", X, None, None, ints(1, 2, -3, 3)), "must be positive"),
        (use("Resize", X, None, floats(1, 1, 2, 2), mode="area"), "must be one of"),
        (use("ConvTranspose", X, np.ones((3, 1, 2, 2), np.float32)), "cannot take the filters"),
        (
            use("ConvTranspose", X, np.ones((2, 1, 2, 2), np.float32), pads=[3, 3, 3, 3]),
            "leave nothing",
        ),
        (use("Col2Im", X[0], ints(4, 4), ints(2, 2)), "must have the shape"),
        (use("GridSample", X, np.ones((1, 2, 2, 3), np.float32)), "grid must have the shape"),
        (use("RoiAlign", X, floats(0, 0, 1, 1)[None], ints(1)), "out of range"),
        (use("DepthToSpace", X, blocksize=2), "multiples of"),
        (use("MaxUnpool", X, np.full(X.shape, 99), kernel_shape=[1, 1]), "out of range"),
    ],
    ids=str,
)
def test_bad_input_is_refused(check, each, words):
    check.refuses(each, words, 20)


def test_a_tap_that_is_not_finite_reaches_only_its_own_outputs(agrees_everywhere):
    x = {"x": np.float32([[[1, 2, 3]]])}
    weights = {"w": np.float32([[[np.inf, 1, 1]]]), "v": np.float32([[[1, 1, 1, np.nan]]])}
    nodes = [models.node("ConvTranspose", "x w", "y")]
    nodes.append(models.node("ConvTranspose", "x v", "z", strides=[2]))
    agrees_everywhere(models.model(nodes, x, ["y", "z"], weights), x)
