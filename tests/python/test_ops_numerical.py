"""Scans, contractions, statistics, losses, transforms and packing, against independent answers."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto

import onnx_models as models
from op_checks import Noise, ints, use

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

REDUCTIONS = ["ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp"]


def test_running_totals_go_either_way(check):
    noise, uses = Noise(), []
    for op, dtype in itertools.product(["CumSum", "CumProd"], [np.float32, np.int32, np.uint64]):
        x = noise(3, 4, 5, dtype=dtype)
        for (exclusive, reverse), axis in zip(np.ndindex(2, 2), [0, 1, -1, -2], strict=True):
            uses += [use(op, x, np.int32(axis), exclusive=exclusive, reverse=reverse, slack=1)]
        uses += [use(op, x[:, :0], 1).gives(x[:, :0])]
    x = np.float32([[-np.inf, -np.inf, 1, 2], [1e30, 1e30, -1e30, 0], [np.inf, np.inf, np.nan, 0]])
    uses += [
        use("LogCumSumExp", x, axis=axis).gives(np.logaddexp.accumulate(x, axis))
        for axis in (0, -1)
    ]
    ones = np.ones(4000, np.float16)
    check([*uses, use("CumSum", ones, 0).gives(np.arange(1, 4001).astype(np.float16))])


EQUATIONS = [
    ("ij,jk", (3, 4), (4, 5)),
    ("bhqd, bhkd -> bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
    ("...ij,...jk->...ki", (2, 1, 3, 4), (5, 4, 2)),
    ("abc,cbd->da", (2, 3, 4), (4, 3, 5)),
    ("ij,j->i", (3, 1), (4,)),
    ("i,j", (3,), (4,)),
    ("ij,ij->ij", (3, 4), (1, 4)),
    ("i,i", (7,), (7,)),
    (",ab->ba", (), (2, 3)),
    ("ii", (4, 4)),
    ("iji->ji", (3, 2, 3)),
    ("i...ii->...i", (3, 2, 3, 3)),
    ("bA", (2, 3)),
    ("ab,cd,bc,e->ad", (2, 3), (4, 5), (3, 4), (2,)),
    ("ab,ab,ab->a", (2, 3), (2, 3), (2, 3)),
    ("ij,jk", (3, 0), (0, 5)),
    ("bij,bjk->bik", (0, 2, 3), (0, 3, 4)),
]


def test_einsum_matches_numpy(check):
    noise, uses = Noise(), []
    for (equation, *shapes), dtype in itertools.product(EQUATIONS, [np.float32, np.int64, np.int8]):
        xs = [noise(*shape, dtype=dtype) for shape in shapes]
        uses += [use("Einsum", *xs, equation=equation, slack=4).gives(np.einsum(equation, *xs))]
    check(uses)


def test_composite_reductions_take_any_axes(check):
    noise, uses = Noise(), []
    for op, dtype in itertools.product(REDUCTIONS, [np.float16, np.float32, np.float64]):
        x = abs(noise(3, 4, 5, dtype=dtype))
        uses += [
            use(op, x, ints(-1, 0), keepdims=0, slack=1),
            use(op, x, ints(1), slack=1),
            use(op, x, keepdims=0, slack=1),
            use(op, x, ints(), noop_with_empty_axes=1, slack=1),
        ]
    two = np.float32(2)
    scalars = zip(REDUCTIONS, [two, two, two * two, np.log(two), two], strict=True)
    uses += [use(op, two).gives(y) for op, y in scalars]
    whole = np.int32([[3, -4], [5, 12], [1, 1]])
    uses += [
        use(op, whole, ints(1), keepdims=0).gives(np.int32(y))
        for op, y in zip(REDUCTIONS, [[7, 17, 2], [5, 13, 1], [25, 169, 2]], strict=False)
    ]
    check(uses)
    check(
        [use(op, abs(noise(3, 4, 5)), axes=[0, 2], slack=1) for op in REDUCTIONS],
        opset=7,
        by=models.reference,
    )


def test_norms_and_log_sums_do_not_overflow(check):
    big, row = np.float32([[3e30, -4e30], [3e-30, 4e-30], [0, 0], [np.inf, 1]]), ints(1)
    logs = np.float32([[1e30, 1e30], [-200, -200], [-np.inf, -np.inf], [np.inf, 1], [np.nan, 1]])
    none, unit = np.float32([[], []]), np.float32([[0.6, -0.8], [0.6, 0.8], [0, 0]])
    check(
        [
            use("ReduceL2", big, row, keepdims=0).gives(np.hypot(*big.T)),
            use("ReduceL2", none, row, keepdims=0).gives(np.float32([0, 0])),
            use("ReduceLogSumExp", logs, row, keepdims=0).gives(np.logaddexp(*logs.T)),
            use("ReduceLogSumExp", none, row, keepdims=0).gives(np.float32([-np.inf] * 2)),
            use("LpNormalization", big[:3]).gives(unit),
        ]
    )


def test_normalisations_match_onnx(check):
    noise, uses = Noise(), []
    for shape, dtype in [
        ((2, 6, 5), np.float32),
        ((1, 6, 3, 4), np.float32),
        ((2, 6, 2, 3, 2), np.float64),
    ]:
        x, scale, bias = noise(*shape, dtype=dtype), noise(6, dtype=dtype), noise(6, dtype=dtype)
        uses += [
            use("InstanceNormalization", x, scale, bias, epsilon=0.25, slack=4),
            use("LpNormalization", x, p=1, axis=1),
            use("LpNormalization", x),
            use("MeanVarianceNormalization", x + 3, axes=[0, -1], epsilon=0.5, slack=4),
            use("LRN", x, size=4, alpha=0.5, beta=0.5, bias=2.0).gives(response(x, 4, 0.5, 0.5, 2)),
            use("LRN", x, size=9, alpha=2.0).gives(response(x, 9, 2, 0.75, 1)),
        ]
        x, scale, bias = (array.astype(np.float32) for array in (x, scale, bias))
        uses += [
            use("GroupNormalization", x, scale, bias, num_groups=n, slack=8) for n in (1, 3, 6)
        ]
        uses += [use("GroupNormalization", x[:0], scale, bias, num_groups=2).gives(x[:0])]
    check(uses)
    x, scale, bias = noise(2, 6, 5), noise(3), noise(3)
    groups = x.reshape(2, 3, 10)
    normal = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    y = (normal * scale[:, None] + bias[:, None]).reshape(x.shape)
    check([use("GroupNormalization", x, scale, bias, num_groups=3, slack=4).gives(y)], opset=18)


def response(x, size, alpha, beta, bias):
    near = [x[:, max(0, c - (size - 1) // 2) : c + size // 2 + 1] for c in range(x.shape[1])]
    return x / (bias + alpha / size * np.stack([(part**2).sum(1) for part in near], 1)) ** beta


def test_losses_match_onnx_runtime(check):
    noise, uses = Noise(), []
    for rest, how in itertools.product([(), (3, 2)], ["none", "sum", "mean"]):
        x, weights, labels = noise(6, 5, *rest), abs(noise(5)), noise.indices(0, 5, 6, *rest)
        some = np.where(labels == 2, -100, labels)
        for op, outputs in [("NegativeLogLikelihoodLoss", 1), ("SoftmaxCrossEntropyLoss", 2)]:
            shared = {"reduction": how, "outputs": outputs, "slack": 4}
            uses += [
                use(op, x, labels, **shared),
                use(op, x, labels, weights, **shared),
                use(op, x, some, ignore_index=-100, **shared),
                use(op, x, labels, weights, ignore_index=1, **shared),
            ]
    check(uses, opset=13, by=models.reference)


def parts(z):
    return np.stack([z.real, z.imag], -1)


def test_fourier_transforms_match_numpy(check):
    noise, uses = Noise(), []
    x = noise(3, 17, 8, 2, dtype=np.float64)
    z, real = x[..., 0] + 1j * x[..., 1], x[..., :1]
    for axis, n in itertools.product([0, 1, -2], [None, 1, 6, 101]):
        at = axis % 4
        uses += [
            use("DFT", x, n, axis, slack=9).gives(parts(np.fft.fft(z, n, at))),
            use("DFT", x, n, axis, inverse=1, slack=9).gives(parts(np.fft.ifft(z, n, at))),
            use("DFT", real, n, axis, onesided=1, slack=9).gives(parts(np.fft.rfft(z.real, n, at))),
            use("DFT", x, n, axis, onesided=1, inverse=1, slack=9).gives(
                np.fft.irfft(z, n, at)[..., None]
            ),
        ]
    signal, window = noise(2, 50, 1), noise(12)
    frames = np.lib.stride_tricks.sliding_window_view(signal[..., 0], 12, 1)
    uses += [
        use("STFT", signal, 5, window, slack=4).gives(parts(np.fft.rfft(frames[:, ::5] * window))),
        use("STFT", signal[..., 0], 99, window, slack=4).gives(
            parts(np.fft.rfft(frames[:, :1] * window))
        ),
        use("STFT", signal, 2**62, None, 12, onesided=0, slack=4).gives(
            parts(np.fft.fft(frames[:, :1]))
        ),
        use("STFT", x[0], 3, onesided=0, slack=9).gives(parts(np.fft.fft(z[0]))[:, None]),
    ]
    check(uses)
    check([use("DFT", x, slack=9).gives(parts(np.fft.fft(z, axis=1)))], opset=17)


def test_windows_and_mel_filters_match_onnx_runtime(check):
    windows = itertools.product(["HannWindow", "HammingWindow", "BlackmanWindow"], [2, 33], [0, 1])
    uses = [use(op, size, periodic=periodic, slack=1) for op, size, periodic in windows]
    for bins, length, rate, low, high in [(80, 400, 16000, 0, 8000), (13, 255, 8000, 60, 3700)]:
        uses += [use("MelWeightMatrix", bins, length, rate, np.float32(low), np.float32(high))]
    check(uses, opset=17, by=models.reference)
    double = {"periodic": 0, "output_datatype": TensorProto.DOUBLE, "slack": 1}
    check([use("HammingWindow", 9, alpha=0.5, beta=0.5, **double).gives(np.hanning(9))])


def test_determinants_and_grouped_products_match_numpy(check):
    noise = Noise()
    matrices = [
        noise(*shape, dtype=np.float64) for shape in [(1, 1), (2, 3, 5, 5), (0, 2, 2), (2, 0, 0)]
    ]
    matrices += [np.diag([1e200, 1e200, 1e-200, -1e-200]), np.zeros((3, 3)), np.eye(3)[[1, 2, 0]]]
    uses = [use("Det", x, slack=9).gives(np.linalg.det(x)) for x in matrices]
    for m, k in [(7, 5), (0, 5), (3, 0)]:
        x, w, bias, groups = noise(m, k), noise(4, k, 3), noise(4, 3), noise.indices(0, 4, m, 2)
        y = np.einsum("mk,mskn->msn", x, w[groups])
        uses += [
            use("GroupedMatMul", x, w, groups, slack=2).gives(y),
            use("GroupedMatMul", x, w.mT, np.int32(groups), bias, transB=1, slack=2).gives(
                y + bias[groups]
            ),
        ]
    check(uses)


def test_packing_matches_onnx(check):
    noise, uses = Noise(), []
    codes = [{"bits": bits} for bits in (1, 3, 8)] + [
        {"radix": 3, "group_size": size} for size in (5, 39)
    ]
    for code, (dtype, number), axis in itertools.product(
        codes, [(np.uint8, 2), (np.uint32, 12)], [0, -1]
    ):
        radix, size = code.get("radix") or 2 ** code["bits"], code.get("group_size", 1)
        x = noise.indices(0, radix, 41, 2, 7, dtype=np.uint8)
        uses += [use("Pack", x, axis=axis, output_type=number, **code)]
        groups = -(-x.shape[axis] // size)
        words = np.moveaxis(x, axis, -1).astype(object)
        width, bits = (radix**size - 1).bit_length(), 8 * np.dtype(dtype).itemsize
        places = [radix ** (at % size) << (at // size * width) for at in range(x.shape[axis])]
        whole = (words * np.array(places, object)).sum(-1)
        packed = [(whole >> at) % 2**bits for at in range(0, groups * width, bits)]
        uses += [
            use(
                "Unpack", np.stack(packed, axis).astype(dtype), x.shape[axis], axis=axis, **code
            ).gives(x)
        ]
    check(uses)


BLOCKS = {
    32: {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36}
    | {"iq4_nl": 18, "mxfp4": 17},
    64: {"q2_0": 18, "nvfp4": 36},
    128: {"q1_0": 18},
    256: {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210, "q8_k": 292}
    | {"iq4_xs": 136, "tq1_0": 54, "tq2_0": 66},
}


def test_quantised_blocks_of_any_bits_decode_as_in_onnx(check):
    noise, uses = Noise(), []
    for size, formats in BLOCKS.items():
        for name, length in formats.items():
            x = noise.indices(0, 256, 40 * length, dtype=np.uint8)
            uses += [use("DequantizePacked", x, format=f"gguf:{name}", shape=[20, 2 * size])]
    check(uses)


X, CUBE, BYTES = Noise()(2, 3), Noise()(2, 6, 1), np.uint8([1, 2, 3])


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (use("CumSum", X, 2), "axis 2 is out of range"),
        (use("CumSum", X, ints(0, 1)), "axis must be a single int64"),
        (use("Einsum", X, equation="ij,jk"), "2 terms for 1 inputs"),
        (use("Einsum", X, equation="ijk"), "2 dimensions"),
        (use("Einsum", X, equation="ié"), "where a letter belongs"),
        (use("Einsum", X, equation="ij->ik"), "'k'"),
        (use("Einsum", X, equation="ii"), "sizes 2 and 3"),
        (use("Einsum", X, X.T, equation="ij,ij"), "one label"),
        (use("LpNormalization", X, p=3), "p must be 1 or 2"),
        (use("GroupNormalization", X, X[0], X[0], num_groups=2), "3 channels do not make 2"),
        (use("GroupNormalization", X, X[0], X[0], num_groups=0), "num_groups must be positive"),
        (use("InstanceNormalization", CUBE, X[0], X[0]), "scale must have the shape [6]"),
        (use("LRN", X[0], size=3), "takes [N, C, ..]"),
        (use("NegativeLogLikelihoodLoss", X, ints(0, -1)), "index -1 is out of range"),
        (use("SoftmaxCrossEntropyLoss", X, ints(0)), "labels must have the shape [2]"),
        (use("DFT", X), "last axis of size 1 or 2"),
        (use("DFT", CUBE, 0), "dft_length must be at least 1"),
        (use("DFT", CUBE, None, -1), "real and imaginary"),
        (use("STFT", CUBE, 0), "frame_step must be at least 1"),
        (use("STFT", CUBE, 1, None, 7), "longer than the signal"),
        (use("HannWindow", -1), "size must be at least 0"),
        (
            use("MelWeightMatrix", 8, 16, 100, np.float32(0), np.float32(99)),
            "half of the sample rate",
        ),
        (use("Det", X), "square"),
        (use("GroupedMatMul", X, Noise()(2, 3, 4), [[0], [-1]]), "index -1 is out of range"),
        (use("DequantizePacked", BYTES, format="gguf:q4_0", shape=[32]), "the shape [18]"),
        (use("DequantizePacked", BYTES, format="gguf:q4_0", shape=[33]), "a multiple of 32"),
        (use("DequantizePacked", BYTES, format="gguf:iq1_s", shape=[256]), "gguf:iq1_s"),
        (use("Pack", BYTES, bits=9), "bits from 1 to 8"),
        (use("Unpack", BYTES, 9, bits=3), "takes 4 words"),
    ],
    ids=lambda value: getattr(value, "op", ""),
)
def test_a_bad_use_is_refused_by_name(check, bad, words):
    check.refuses(bad, words)
