"""Reductions, scans, sorting and copies on sizes that cross the cpu kernels' blocks and tiles."""

import numpy as np

from op_checks import Noise, differences, ints, use


def check_on_cpu(check, uses):
    found = check.run(uses)
    assert not [flaw for each in uses for flaw in differences(each, each.answers, found)]


def test_norms_hold_values_whose_squares_float32_cannot(check):
    noise, uses = Noise(), []
    for shape in [(3, 9000, 1), (2100, 3, 1), (2, 7, 2100), (1, 8200, 2)]:
        x = noise(*shape)
        wide = x.astype(float)
        uses += [
            use("ReduceL1", x, ints(1)).gives(np.float32(abs(wide).sum(1, keepdims=True))),
            use("ReduceSumSquare", x, ints(1)).gives(np.float32((wide**2).sum(1, keepdims=True))),
        ]
        norm = np.float32(np.linalg.norm(wide, axis=1, keepdims=True))
        for scale in np.float32([1, 2**100, 2**-80]):
            uses += [use("ReduceL2", x * scale, ints(1)).gives(norm * scale)]
    check_on_cpu(check, uses)


def test_a_statistic_for_each_channel_is_that_of_all_its_elements(check):
    noise, uses = Noise(), []
    ops = {"ReduceSum": np.sum, "ReduceMean": np.mean, "ReduceMax": np.max, "ReduceMin": np.min}
    for shape, axes in [((3, 2100, 2), (0, 2)), ((2, 3, 4, 5, 6, 7), (1, 0, -1, 4))]:
        x = noise(*shape, dtype=np.int8).astype(np.float32)
        for (op, f), keep in zip([*ops.items()] * 2, [0] * 4 + [1] * 4, strict=True):
            uses += [use(op, x, ints(*axes), keepdims=keep).gives(f(x, axes, keepdims=bool(keep)))]
    uses += [use("ReduceSum", noise(2, 3, 0), ints(0, 2), keepdims=0).gives(np.zeros(3, "f"))]
    check(uses)

    # No image's own sum is rounded, or overflows.
    x = np.float32([[[1e8, 1], [3e38, 3e38]], [[-1e8, 0], [-3e38, -3e38]]])
    check_on_cpu(check, [use("ReduceSum", x, ints(0, 2), keepdims=0).gives(np.float32([1, 0]))])


def test_unique_ranks_labels_with_gaps_and_either_sign(check):
    uses = []
    for x in [Noise().indices(-40, 40, 500) * 3, Noise().indices(-(2**62), 2**62, 500)]:
        found = np.unique(x, return_index=True, return_inverse=True, return_counts=True)
        uses += [use("Unique", x).gives(*found)]
    check_on_cpu(check, uses)


def test_top_k_gives_ties_to_the_lower_index_for_any_k(check):
    noise, uses = Noise(), []
    for shape in [(3, 1000, 1), (2, 300, 3)]:
        rising = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        ends = noise.indices(0, 2, *shape, dtype=np.uint64) * np.uint64(2**64 - 1)
        for x in [noise(*shape), noise(*shape, dtype=np.int8), rising, ends]:
            for k, largest in [(k, largest) for k in (1, 2, 8, 9, 100, 300) for largest in (0, 1)]:
                order = np.argsort((-1) ** largest * x.astype(float), 1, kind="stable")[:, :k]
                each = use("TopK", x, ints(k), axis=1, largest=largest)
                uses += [each.gives(np.take_along_axis(x, order, 1), order)]
    check_on_cpu(check, uses)


def test_a_running_sum_of_a_row_goes_either_way_and_may_leave_each_element_out(check):
    x, uses = Noise()(3, 700, dtype=np.int64), []
    for reverse, exclusive in np.ndindex(2, 2):
        way = slice(None, None, -1 if reverse else 1)
        sums = x[:, way].cumsum(1)[:, way] - exclusive * x
        uses += [use("CumSum", x, 1, reverse=reverse, exclusive=exclusive).gives(sums)]
    check_on_cpu(check, uses)


def test_every_order_of_axes_moves_each_element(check):
    noise, uses = Noise(), []
    for dtype in [np.float32, np.uint8, np.float64]:
        for x in [noise(2, 131, 137, dtype=dtype), noise(3, 5, 1100, dtype=dtype)]:
            for order in [(0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)]:
                uses += [use("Transpose", x, perm=order).gives(x.transpose(order))]
    check_on_cpu(check, uses)
