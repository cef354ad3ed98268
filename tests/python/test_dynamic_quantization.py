"""The dynamically quantised ops of com.microsoft give ONNX Runtime's answers.

Signed weights have 7 bits here, since without VNNI its own sums saturate.
"""

import numpy as np
import pytest

from onnx_models import model, node, reference, save
from op_checks import Noise, build, use

F32, U8, I8 = np.float32, np.uint8, np.int8
noise = Noise()


def microsoft(op, *inputs, **attributes):
    return use(op, *inputs, domain="com.microsoft", **attributes)


def codes(dtype, *shape):
    return noise.indices(*((0, 256) if dtype == U8 else (-64, 64)), *shape, dtype=dtype)


def zeros(dtype, *shape):
    return noise.indices(*((120, 136) if dtype == U8 else (-3, 4)), *shape, dtype=dtype)


def scales(*shape, size=0.002):
    return np.asarray(noise.random.uniform(size / 2, size, shape), F32)


def test_the_products_agree(check):
    uses = []
    for dtype, each, a, b in [
        (I8, (), (2, 5, 33), (33, 20)),
        (U8, (20,), (7, 33), (33, 20)),
        (I8, (20,), (33,), (33, 20)),
        (U8, (1,), (2, 5, 8), (2, 8, 6)),
        (U8, (2, 1, 6), (2, 5, 8), (2, 8, 6)),
    ]:
        w, scale, x = codes(dtype, *b), scales(*each), codes(U8, *a)
        for zero, bias in [(None, None), (zeros(dtype, *each), noise(b[-1]))]:
            own = None if zero is None else U8(99)
            uses += [
                microsoft("DynamicQuantizeMatMul", noise(*a), w, scale, zero, bias, slack=4),
                microsoft("MatMulIntegerToFloat", x, w, F32(0.01), scale, own, zero, bias, slack=4),
            ]
    signed = codes(I8, 4, 9), codes(I8, 9, 3), F32([0.01]), scales(3), I8([5])
    check([*uses, microsoft("MatMulIntegerToFloat", *signed)], 21, by=reference)


def test_a_product_with_float16_scales_rounds_once(check):
    a, b, scale = codes(U8, 4, 300), codes(U8, 300, 5), scales(5).astype("e")
    wanted = (a.astype(float) @ b) * scale.astype(float) * 2.0**-7
    check(
        [
            microsoft("MatMulIntegerToFloat", a, b, np.float16(2**-7), scale).gives(
                wanted.astype("e")
            )
        ]
    )


def attention(dtype=I8, each=(), mask=None, past=None, **attributes):
    x, w = codes(U8, 2, 5, 12), codes(dtype, 12, 48)
    inputs = x, w, noise(48), F32(0.02), scales(*each, size=0.005), mask, U8(128)
    outputs = 1 if past is None else 2
    attributes = {"num_heads": 2, "outputs": outputs, "slack": 10} | attributes
    return microsoft("QAttention", *inputs, zeros(dtype, *each), past, **attributes)


def test_attention_agrees(check):
    raw = np.int32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
    uses = [
        attention(),
        attention(U8, (48,), np.int32([3, 5]), num_heads=4),
        attention(mask=np.int32([4, 5, 1, 0]), scale=0.7),
        attention(mask=raw, mask_filter_value=-2.0),
        attention(unidirectional=1),
        attention(past=noise(2, 2, 2, 3, 8), unidirectional=1),
    ]
    check(uses, 21, by=reference)


def lstm(dtype=I8, each=(), given="", **attributes):
    """Six steps of three sequences. `given` has the initials of the optional inputs."""
    ways = 2 if attributes.get("direction") == "bidirectional" else 1
    optional = {
        "b": noise(ways, 160) / 2,
        "l": np.int32([6, 2, 4]),
        "h": noise(ways, 3, 20) / 2,
        "c": noise(ways, 3, 20),
        "p": noise(ways, 60) / 2,
    }
    inputs = [noise(6, 3, 11), codes(dtype, ways, 11, 80), codes(dtype, ways, 20, 80)]
    inputs += [x if initial in given else None for initial, x in optional.items()]
    for _ in "WR":
        # With one for each gate, ONNX Runtime takes only these zero points.
        zero = np.full((ways, *each), 128 * (dtype == U8), dtype) if each else zeros(dtype, ways)
        inputs += [scales(ways, *each, size=0.004), zero]
    return microsoft("DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=20, **attributes)


def in_floats(each):
    """ONNX's LSTM with the weights that the bytes stand for."""
    inputs = each.inputs[:8]
    for at in (1, 2):
        scale, zero = (x.reshape(len(x), 1, -1) for x in each.inputs[6 + 2 * at : 8 + 2 * at])
        inputs[at] = ((inputs[at].astype(F32) - zero) * scale).transpose(0, 2, 1).copy()
    attributes = {name: value for name, value in each.attributes.items() if name != "domain"}
    return use("LSTM", *inputs, outputs=3, **attributes)


@pytest.mark.parametrize(
    ("style", "device"), [("static", "cpu"), ("constant", "cpu"), ("dynamic", "toy")]
)
def test_an_lstm_is_no_further_from_the_floats_than_onnx_runtimes(check, style, device):
    uses = [
        lstm(),
        lstm(U8, given="bhc", direction="reverse"),
        lstm(I8, (80,), "blhcp", direction="bidirectional"),
        lstm(U8, (80,), "l"),
        lstm(given="b", clip=0.5),
        lstm(given="b", input_forget=1),
        lstm(
            activations=["HardSigmoid", "Tanh", "Softsign"],
            activation_alpha=[0.3],
            activation_beta=[0.4],
        ),
    ]
    found, peer = check.run(uses, 21, style, device), reference(*build(uses, 21, "static"))
    exact = reference(*build([in_floats(each) for each in uses], 21, "static"))
    for name, want in peer.items():
        assert found[name].shape == want.shape
        ours, theirs = (np.linalg.norm(y - exact[name]) for y in (found[name], want))
        assert ours <= 1.2 * theirs < 0.02 * np.linalg.norm(want), name


def test_a_sequence_does_not_depend_on_its_batch(plugbay):
    each = lstm(direction="bidirectional")
    x, names = (
        each.inputs[0],
        [f"w{at}" if w is not None else "_" for at, w in enumerate(each.inputs)],
    )
    weights = {name: w for name, w in zip(names[1:], each.inputs[1:], strict=True) if w is not None}
    step = node(each.op, " ".join(names), "y", **each.attributes)
    path = save(
        model([step], {"w0": (F32, [None, None, 11])}, ["y"], weights), plugbay.folder / "m.onnx"
    )
    x[:, 1] *= 1000
    x[2, 2, 0] = np.nan
    together, alone = (plugbay.run(path, {"w0": given}).outputs["y"] for given in (x, x[:, :1]))
    np.testing.assert_array_equal(together[:, :, :1], alone)
    assert np.isfinite(together[:, :, :2]).all() and np.isnan(together[2:, 0, 2]).all()


def changed(each, index, value):
    each.inputs[index] = value
    return each


def product(*rest):
    return microsoft("MatMulIntegerToFloat", codes(U8, 4, 9), codes(I8, 9, 3), *rest)


@pytest.mark.parametrize(
    ("each", "words"),
    [
        (attention(do_rotary=1), "do_rotary is not supported"),
        (attention(past_present_share_buffer=1), "past_present_share_buffer is not supported"),
        (attention(num_heads=5), "does not divide"),
        (product(scales(9), scales()), "a_scale"),
        (changed(lstm(), 8, scales(1, 7)), "W_scale"),
        (changed(lstm(), 2, codes(I8, 1, 80, 20)), "R must have the shape"),
        (changed(lstm(), 4, np.int32([6, 7, 1])), "out of range"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_is_wrong_or_not_honoured_is_refused_by_name(plugbay, each, words):
    graph, inputs = build([each], 21, "static")
    np.savez(plugbay.folder / "inputs.npz", **inputs)
    path = save(graph, plugbay.folder / "model.onnx")
    assert words in plugbay.fails("run", path, "--input", "inputs.npz")
