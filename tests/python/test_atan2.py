"""A spelled-out atan2 is taken as atan2, so a speech model's phase has no NaN."""

import itertools

import numpy as np
import onnx
import pytest

import kokoro
import onnx_models as models
import plugbay as pb
from ort import onnxruntime

VALUES = [0.0, -0.0, 1, -1, 1e-3, -250, 1e-40, np.inf, -np.inf, np.nan]
POINTS = dict(zip("yx", np.array([*itertools.product(VALUES, VALUES)], "f4").T, strict=True))


def spelled(dtype="f4", shape=(None,), turn=np.pi, above="Greater"):
    """As PyTorch exports `atan2` and `angle`."""
    steps = ["Div y x slope", "Atan slope a", f"{above} y zero above", "Less x zero left"]
    steps += ["Add a pi raised", "Sub a pi lowered", "Where above raised lowered turned"]
    steps += ["Where left turned a angle"]
    nodes = [models.node(op, " ".join(ins), out) for op, *ins, out in map(str.split, steps)]
    for name, number in {"zero": 0, "pi": turn}.items():
        value = onnx.numpy_helper.from_array(np.array(number, dtype))
        nodes.insert(0, models.node("Constant", "", name, value=value))
    return models.model(nodes, dict.fromkeys("yx", (dtype, shape)), ["angle"])


@pytest.mark.parametrize(("dtype", "shape"), [("f4", [None]), ("f4", None), ("f2", [None])])
def test_zeros_and_infinities_give_numpys_angles(agrees_everywhere, dtype, shape):
    points = {name: values.astype(dtype) for name, values in POINTS.items()}
    expected = {"angle": np.arctan2(points["y"], points["x"])}
    agrees_everywhere(spelled(dtype, shape), points, expected, np.finfo(dtype).eps * 2)


def test_a_spelling_that_takes_either_zero_as_above_keeps_doing_so(agrees_everywhere):
    expected = {"angle": np.arctan2(POINTS["y"] + 0, POINTS["x"])}
    agrees_everywhere(spelled(above="GreaterOrEqual"), POINTS, expected)


def test_what_only_resembles_it_is_left_alone(agrees_everywhere):
    agrees_everywhere(spelled(turn=3), POINTS)


def test_a_tape_gives_its_gradient_and_zeros_at_the_origin(tmp_path):
    function = pb.load(models.save(spelled(), tmp_path / "model.onnx"))
    values = np.array(
        [[1, -2, 3, -1, 0.5, 0, 0, 0, 2, -1], [1, 2, -3, -4, 2, 0, 2, -2, 0, 0]], "f4"
    )
    y, x = map(pb.tensor, values)
    with pb.Tape([y, x]) as tape:
        total = function(y, x).sum()
    wanted = np.array([values[1], -values[0]]) / (values**2).sum(0).clip(1)
    np.testing.assert_allclose([it.numpy() for it in tape.gradient(total, [y, x])], wanted, 1e-5)


@pytest.fixture(scope="module")
def voice(unavailable):
    try:
        return kokoro.fetch()
    except Exception as error:  # The hub's client has no one base class for its failures.
        unavailable(f"{kokoro.REPOSITORY} could not be downloaded from huggingface.co: {error}")


@pytest.mark.slow
def test_kokoros_waveform_is_finite_for_any_style(voice):
    model = pb.load(voice)
    waveforms = (model.run(kokoro.inputs(seed))["waveform"] for seed in range(60))
    assert [seed for seed, it in enumerate(waveforms) if not np.isfinite(it).all()] == []


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.slow
def test_kokoro_parts_from_onnx_runtime_only_in_the_phase_of_rounding_noise(voice, tmp_path):
    """Its decoder reads the phase of every bin of an STFT, even of those that hold only noise."""
    graph = onnx.load(voice)
    (stft,) = (node for node in graph.graph.node if node.op_type == "STFT")
    signal, hop, window, _ = stft.input
    weights = {it.name: it for it in graph.graph.initializer}
    hop, window = (onnx.numpy_helper.to_array(weights[name]) for name in (hop, window))

    # The model gives the STFT's input and result, and goes on from a spectrum that it is given.
    graph.graph.input.append(models.value(stft.output[0], ("f4", [1, None, None, 2])))
    given, stft.output[0] = stft.output[0], "spectrum"
    graph.graph.output.extend(models.value(name, None) for name in (signal, "spectrum"))
    path = models.save(graph, tmp_path / "cut.onnx")
    ours, optimised = pb.load(path), onnxruntime.InferenceSession(path)

    for seed in range(3):
        inputs = kokoro.inputs(seed)
        frames = models.reference(voice, inputs)["waveform"].size // hop + 1
        inputs[given] = np.ones((1, frames, 11, 2), "f4")
        inputs[given] = models.reference(path, inputs)["spectrum"]
        # Its noise is now and then exactly 0, where the spelling gives -π and atan2 gives π.
        inputs[given][inputs[given] == 0] = 1e-30
        plain, got = models.reference(path, inputs), ours.run(inputs)
        peer = dict(zip(plain, optimised.run(list(plain), inputs), strict=True))
        assert distance(got[signal], plain[signal]) < 3 * distance(peer[signal], plain[signal])
        assert distance(got["waveform"], plain["waveform"]) < 1e-4

        def error(outputs):
            windows = np.lib.stride_tricks.sliding_window_view(outputs[signal][0], len(window))
            exact = np.fft.rfft(windows[::hop].astype(float) * window)
            return distance(outputs["spectrum"][0] @ [1, 1j], exact)

        assert error(got) <= error(plain)
        # These parts of a real signal's transform are exactly 0, so its phase there is 0 or π.
        assert not got["spectrum"][..., [0, -1], 1].any()
        assert not np.signbit(got["spectrum"][..., [0, -1], 1]).any()
