"""RNN, GRU and LSTM match ONNX Runtime with the options that ONNX's own cases leave out."""

import numpy as np
import pytest

from onnx_models import model, node, reference, save

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 2


def recurrence(op, steps, lengths=None, **attributes):
    """A model of a batch of 3 with any number of steps, and its inputs."""
    ways, rows = 2 if attributes.get("direction") == "bidirectional" else 1, GATES[op] * 5
    weights = {"W": floats(ways, rows, 4), "R": floats(ways, rows, 5), "B": floats(ways, 2 * rows)}
    inputs = {"X": floats(steps, 3, 4), "H": floats(ways, 3, 5)}
    names, outputs = f"X W R B {'L' if lengths else '_'} H", "Y Y_h"
    if lengths:
        inputs["L"] = np.array(lengths, np.int32)
    if op == "LSTM":
        inputs["C"], weights["P"] = inputs["H"][:, ::-1] * 3, floats(ways, 15)
        names, outputs = f"{names} C P", f"{outputs} Y_c"
    declared = {name: (array.dtype, [None] * array.ndim) for name, array in inputs.items()}
    step = node(op, names, outputs, hidden_size=5, **attributes)
    return model([step], declared, outputs.split(), weights), inputs


@pytest.mark.parametrize("lengths", [None, [6, 1, 4]])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op", GATES)
def test_each_sequence_of_a_batch_ends_at_its_own_length(agrees_everywhere, op, direction, lengths):
    agrees_everywhere(*recurrence(op, 6, lengths, direction=direction))


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("GRU", {"linear_before_reset": 1, "direction": "bidirectional"}),
        ("GRU", {"clip": 0.4}),
        ("LSTM", {"clip": 0.4}),
        ("RNN", {"clip": -1.0}),
        ("LSTM", {"lengths": [3, 0, 2], "direction": "bidirectional"}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu", "Softsign"], "direction": "bidirectional"}),
        ("GRU", {"activations": ["Softplus", "Elu"], "activation_alpha": [0.7]}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "LeakyRelu", "ScaledTanh"],
                "activation_alpha": [0.3, 0.1, 0.8],
                "activation_beta": [0.4, 1.5],
            },
        ),
    ],
    ids=str,
)
def test_an_option_of_the_cell_is_followed(agrees_everywhere, op, attributes):
    agrees_everywhere(*recurrence(op, 3, **attributes))


@pytest.mark.parametrize("lengths", [None, [6, 0, 4]])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LSTM", {}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
    ],
    ids=str,
)
def test_a_device_gets_the_whole_op_or_its_loop(takes_whole, op, attributes, direction, lengths):
    takes_whole(op, *recurrence(op, 6, lengths, direction=direction, **attributes))


def test_the_usual_activations_may_be_named_and_outputs_left_out(takes_whole):
    graph, inputs = recurrence("LSTM", 4, activations=["Sigmoid", "Tanh", "Tanh"])
    graph.graph.node[0].output[:] = ["", "Y_h"]
    del graph.graph.output[::2]
    takes_whole("LSTM", graph, inputs)


def test_a_batch_may_come_first(takes_whole):
    wanted = reference(*recurrence("LSTM", 4, [4, 2, 3], direction="bidirectional"))
    graph, inputs = recurrence("LSTM", 4, [4, 2, 3], direction="bidirectional", layout=1)
    inputs |= {name: inputs[name].swapaxes(0, 1).copy() for name in "XHC"}
    wanted = {name: np.moveaxis(y, -2, 0) for name, y in wanted.items()}
    takes_whole("LSTM", graph, inputs, wanted, beside="Copy")


def test_a_loop_that_a_device_cannot_finish_gives_way_to_the_cpus_kernel(plugbay, devices):
    graph, inputs = recurrence("LSTM", 3)
    path = save(graph, plugbay.folder / "model.onnx")
    for device, route in [("cpu", "kernel"), ("toy", "decomposed"), ("queue", "fallback")]:
        report = plugbay.run(path, inputs, "--explain", *devices[device]).report
        assert [each["route"] for each in report["nodes"]] == [route]


def test_a_long_sequence_runs(agrees_everywhere):
    agrees_everywhere(*recurrence("GRU", 1100), tolerance=1e-4)


def test_a_sequence_of_no_steps_keeps_its_initial_state(agrees_everywhere):
    graph, inputs = recurrence("LSTM", 0, direction="bidirectional")
    expected = {"Y": floats(0, 2, 3, 5), "Y_h": inputs["H"], "Y_c": inputs["C"]}
    agrees_everywhere(graph, inputs, expected)


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"activations": ["Sigmoid", "Wibble"]}, 'activations has "Wibble"'),
        ({"activations": ["Tanh"]}, "has 1 names, but needs 2"),
        ({"layout": 2}, "layout is 2, but must be 0 or 1"),
        ({"direction": "up"}, 'direction is "up"'),
        ({}, "W must have the shape [1, 15, 1], but has [1, 15, 4]"),
    ],
)
def test_a_wrong_recurrence_is_refused_with_its_cause(plugbay, attributes, words):
    path = save(recurrence("GRU", 2, **attributes)[0], plugbay.folder / "model.onnx")
    assert words in plugbay.fails("run", path, "--random-inputs")


@pytest.mark.parametrize(
    ("op", "clip"), [("RNN", 0.0), ("GRU", 0.0), ("LSTM", 0.0), ("LSTM", -1.0)]
)
def test_a_clip_that_would_erase_every_gate_is_refused(plugbay, op, clip):
    path = save(recurrence(op, 2, clip=clip)[0], plugbay.folder / "model.onnx")
    assert "must be positive; leave it out" in plugbay.fails("run", path, "--random-inputs")


@pytest.mark.parametrize("length", [-1, 3])
def test_a_length_outside_the_sequence_is_refused(plugbay, length):
    graph, inputs = recurrence("GRU", 2, [2, length, 1])
    np.savez(plugbay.folder / "inputs.npz", **inputs)
    path = save(graph, plugbay.folder / "model.onnx")
    assert "out of range" in plugbay.fails("run", path, "--input", "inputs.npz")
