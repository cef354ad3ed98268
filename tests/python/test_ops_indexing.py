"""Ops that move or choose elements, against NumPy, ONNX's evaluator and ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto

import onnx_models as models
from op_checks import Noise, build, ints, use

WIDTHS = [np.bool_, np.float16, np.float32, np.int64]
MODES = ["constant", "reflect", "edge", "wrap"]


def test_pad_extends_and_crops_in_every_mode(check):
    noise, uses = Noise(), []
    for mode, dtype in itertools.product(MODES, WIDTHS):
        x, one = noise(4, 5, 6, dtype=dtype), np.ones((), dtype)
        uses += [use("Pad", x, noise.indices(-1, 2, 6), one, mode=mode) for _ in range(3)]
        uses += [use("Pad", x, ints(3, 0, 1, 2), None, np.int32([-1, 0]), mode=mode)]
        wide = np.pad(x, [(0, 9), (0, 0), (14, 1)], mode)
        uses += [use("Pad", x, ints(0, 0, 14, 9, 0, 1), mode=mode).gives(wide)]
        uses += [
            use("Pad", x[:0], ints(0, 1, 1, 0, 1, 1), mode=mode).gives(np.empty((0, 7, 8), dtype))
        ]
    uses += [use("Pad", noise(3), pads, np.float32([7])) for pads in ([-5, 4], [4, -5], [-1, -2])]
    uses += [use("Pad", noise(2, 0), ints(0, 1, 1, 2)), use("Pad", 3.0, ints()).gives(3.0)]
    check(uses)


def test_constant_padding_and_tiling_need_only_copy(plugbay, devices):
    x = Noise()(3, 4)
    uses = [use("Pad", x, ints(1, -1, 2, 3), np.float32(5)), use("Tile", x, ints(2, 3))]
    model, feeds = build(uses, 19, "dynamic")
    args = [*devices["queue"][:-1], "queue.kernels=Copy", "--strict"]
    found = plugbay.run(models.save(model, plugbay.folder / "m.onnx"), feeds, *args).outputs
    np.testing.assert_array_equal(
        found["y0_0"], np.pad(x[:, 1:], [(1, 2), (0, 3)], constant_values=5)
    )
    np.testing.assert_array_equal(found["y1_0"], np.tile(x, (2, 3)))


def test_old_spellings_match_onnx_runtime(check):
    noise = Noise()
    x = noise(3, 4, 5)
    uses = [use("Pad", x, pads=[0, 1, 2, 1, 0, 2], mode=mode) for mode in MODES[:3]]
    uses += [
        use("Pad", x, pads=[0, -1, 2, 1, 0, 2], value=1.5),
        use("TopK", x, k=2, axis=1, outputs=2),
        use("Hardmax", x),
        use("Hardmax", x, axis=0),
        use("Scatter", x, noise.indices(0, 4, 3, 1, 5), noise(3, 1, 5), axis=1),
        use("OneHot", noise.indices(0, 4, 2, 3), ints(4), np.float32([2, 5])),
        use("Compress", x, noise(4, dtype=bool), axis=1),
    ]
    check(uses, opset=9, by=models.reference)


def test_tiles_and_masks_match_numpy(check):
    noise, uses = Noise(), []
    for dtype in WIDTHS:
        x = noise(2, 3, 5, dtype=dtype)
        uses += [use("Tile", x, r).gives(np.tile(x, r)) for r in ([2, 1, 3], [1, 0, 2], [1, 1, 1])]
        uses += [use("Tile", x[0, 0, 0], ints()).gives(x[0, 0, 0])]
        for k, y in itertools.product([-9, -1, 0, 2], [x, x[:, :0]]):
            uses += [
                use("Trilu", y, k).gives(np.triu(y, k)),
                use("Trilu", y, k, upper=0).gives(np.tril(y, k)),
            ]
        uses += [use("Trilu", x, -(2**63)).gives(x), use("Trilu", x).gives(np.triu(x))]
        uses += [use("EyeLike", x[0], k=k).gives(np.eye(3, 5, k, dtype)) for k in (-1, 0, 7)]
    uses += [use("EyeLike", noise(0, 2), dtype=TensorProto.UINT8).gives(np.eye(0, 2, 0, np.uint8))]
    ties = noise(3, 4, 5).round()
    uses += [use("Hardmax", ties, axis=axis) for axis in (0, -2, 2)]
    uses += [use("Hardmax", noise(2, 0)).gives(noise(2, 0))]
    check(uses)


def test_one_hot_matches_onnx_runtime(check):
    noise, values = Noise(), np.float32([-1, 3])
    uses = [
        use("OneHot", noise.indices(-6, 6, 3, 5), 4, values, axis=axis) for axis in (0, 1, -1, -3)
    ]
    uses += [use("OneHot", np.float32([0, 2, -1]), np.float32(3), values)]
    uses += [use("OneHot", -1, ints(3), ints(0, 1)).gives(ints(0, 0, 1))]
    check(uses, opset=11, by=models.reference)


def test_gathers_match_numpy(check):
    noise, uses = Noise(), []
    for dtype, index in zip(WIDTHS, itertools.cycle([np.int32, np.int64]), strict=False):
        x = noise(3, 4, 5, dtype=dtype)
        for axis, shape in [(0, (7, 4, 5)), (1, (2, 6, 3)), (-1, (3, 1, 9)), (1, (3, 0, 5))]:
            at = noise.indices(-x.shape[axis], x.shape[axis], *shape, dtype=index)
            place = list(np.indices(shape))
            place[axis] = at
            uses += [use("GatherElements", x, at, axis=axis).gives(x[tuple(place)])]
        for k, lead in itertools.product([1, 2, 3], [(), (6,), (2, 3), (0,)]):
            at = noise.indices(-3, 3, *lead, k, dtype=index)
            uses += [use("GatherND", x, at).gives(x[tuple(np.moveaxis(at, -1, 0))])]
        uses += [use("GatherND", x, noise.indices(-4, 4, 3, 7, k), batch_dims=1) for k in (1, 2)]
        uses += [use("GatherND", x, noise.indices(-5, 5, 3, 4, 1), batch_dims=2)]
        uses += [
            use("Compress", x, noise(50, dtype=bool)),
            use("Compress", x, [False] * 5, axis=-1),
        ]
        uses += [use("ReverseSequence", x, ints(3, 1, 2, 2))]
        uses += [use("ReverseSequence", x, ints(4, 1, 2), batch_axis=0, time_axis=1)]
    check(uses)


def test_scatters_reduce_repeated_indices(check):
    noise, uses = Noise(), []
    for how, dtype in itertools.product(
        ["add", "mul", "max", "min", "mean"], [np.float32, np.int8, np.uint64]
    ):
        x = noise(3, 4, 5, dtype=dtype)
        for axis, shape in [(0, (5, 4, 5)), (-2, (2, 6, 3)), (2, (3, 0, 2))]:
            at = noise.indices(-3, 3, *shape, dtype=np.int32)
            updates = noise(*shape, dtype=dtype)
            uses += [use("ScatterElements", x, at, updates, axis=axis, reduction=how, slack=1)]
        for k in range(4):
            at, updates = noise.indices(-3, 3, 2, 3, k), noise(2, 3, *x.shape[k:], dtype=dtype)
            uses += [use("ScatterND", x, at, updates, reduction=how, slack=1)]
    truths, at = noise(9, dtype=bool), noise.indices(0, 9, 12, 1)
    uses += [
        use("ScatterND", truths, at, noise(12, dtype=bool), reduction=how) for how in ("add", "mul")
    ]
    uses += [
        use(
            "ScatterND",
            noise(9, dtype=np.float16),
            at,
            noise(12, dtype=np.float16),
            reduction="add",
            slack=1,
        )
    ]
    for top in [np.int64([2**63 - 1]), np.int64([-(2**63)]), np.float64([1.7e308])]:
        uses += [
            use("ScatterElements", top, ints(0, 0), top.repeat(2), reduction="mean").gives(top)
        ]
    check(uses)


def test_scatters_replace_elements_of_any_width(check):
    noise, uses = Noise(), []
    for dtype in WIDTHS:
        x = noise(2, 3, 6, 4, dtype=dtype)
        update = noise(2, 3, 2, 4, dtype=dtype)
        uses += [
            use("ScatterND", x, [[1, -1], [0, 0]], noise(2, 6, 4, dtype=dtype)),
            use("ScatterElements", x[0, 0], [[3, -4], [1, 2]], noise(2, 2, dtype=dtype), axis=1),
            use("TensorScatter", x, update),
            use("TensorScatter", x, update, ints(4, 1)),
            use("TensorScatter", x, update, ints(5, 14), mode="circular"),
            use("TensorScatter", x, x[:, :1], ints(2, 1), axis=1),
        ]
    check(uses)


def test_top_k_is_a_stable_sort_cut_short(check):
    noise, uses = Noise(), []
    for dtype in [np.float16, np.float32, np.float64, np.int8, np.int64, np.uint32]:
        x = noise(3, 200, 2, dtype=dtype)
        for (axis, k), largest in itertools.product([(1, 5), (-2, 200), (0, 2), (2, 0)], [0, 1]):
            order = np.argsort(x.astype(float) * (1 - 2 * largest), axis, stable=True).take(
                range(k), axis
            )
            uses += [
                use("TopK", x, ints(k), axis=axis, largest=largest).gives(
                    np.take_along_axis(x, order, axis), order
                )
            ]
    x, order = np.float32([0.0, np.inf, -np.nan, -0.0, -np.inf, np.nan]), ints(2, 5, 1, 0, 3, 4)
    check([*uses, use("TopK", x, ints(6)).gives(x[order], order)])


def test_unique_finds_elements_and_slices(check):
    noise, uses = Noise(), []
    for dtype, ordered in itertools.product([*WIDTHS, np.int8], [0, 1]):
        x = noise.indices(-1, 1, 9, 2, 2).astype(dtype)
        uses += [use("Unique", noise(5, 8, dtype=np.int8).astype(dtype), sorted=ordered, outputs=4)]
        uses += [use("Unique", x, axis=0, sorted=ordered, outputs=4)]
        uses += [use("Unique", x.T, axis=-1, sorted=ordered, outputs=3)]
    uses += [
        use("Unique", x, outputs=4)
        for x in (noise(0), noise(), np.float32([np.nan, 0, -0.0, np.nan]))
    ]
    check(uses)


X = Noise()(2, 3)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (use("Pad", X, ints(1, 1)), "pads must have the shape [4]"),
        (use("Pad", X, ints(0, -2, 0, -2)), "cannot pad axis 1, of size 3"),
        (use("Pad", X, ints(0, 2**63 - 1, 0, 2**63 - 1)), "cannot pad axis 1"),
        (use("Pad", X, ints(0, 2**50, 0, 0), mode="edge"), "out of memory"),
        (use("Pad", X[:0], ints(1, 0, 0, 0), mode="wrap"), "no elements"),
        (use("Pad", X, ints(0, 0, 0, 0), mode="mirror"), "mode"),
        (use("Tile", X, ints(2, -1)), "negative"),
        (use("Tile", X, ints(2)), "repeats must have the shape [2]"),
        (use("Trilu", X[0]), "takes a matrix"),
        (use("OneHot", ints(0), 0, X[0, :2]), "depth must be positive"),
        (use("OneHot", ints(0), 2, X[0]), "values must have the shape [2]"),
        (use("GatherElements", X, [[0, 2]]), "index 2 is out of range for an axis of size 2"),
        (use("GatherElements", X, [[0] * 4]), "no larger"),
        (use("GatherElements", X, X), "must be int64 or int32"),
        (use("GatherND", X, [[0, 3]]), "index 3 is out of range for an axis of size 3"),
        (use("GatherND", X, [[0, 0, 0]]), "must hold coordinates"),
        (use("GatherND", X, [[0]], batch_dims=1), "batch axes"),
        (use("ScatterND", X, [[-(2**63)]], X[:1]), "out of range"),
        (use("ScatterND", X, [[0]], X[:1].T), "updates must have the shape [1, 3]"),
        (use("ScatterND", X, [[0]], X[:1], reduction="sum"), "reduction"),
        (use("ScatterElements", X, [[3]], X[:1, :1], axis=1), "index 3 is out of range"),
        (use("ScatterElements", X, [[0]], X), "updates must have the shape [1, 1]"),
        (use("TensorScatter", X, X[:, :2], ints(0, 2), axis=1), "does not fit"),
        (use("ReverseSequence", X, ints(1, 3, 1)), "length is 3"),
        (use("Compress", X, [False, False, True], axis=0), "out of range"),
        (use("TopK", X, ints(4), outputs=2), "cannot take 4 elements"),
        (use("Unique", X, axis=2), "axis 2 is out of range"),
    ],
    ids=lambda value: getattr(value, "op", ""),
)
def test_a_bad_use_is_refused_by_name(check, bad, words):
    check.refuses(bad, words)
