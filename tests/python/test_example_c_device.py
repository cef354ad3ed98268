"""examples/c-device is short, runs a transformer, and has the kernels of docs/primitives.md."""

import re
import shutil

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import out_of_tree
from command import ROOT
from minilm import SENTENCES
from onnx_models import model, node, reference, save

EXAMPLE = ROOT / "examples/c-device"
DIGITS = ROOT / "examples/digits"


def table(heading):
    """Each kernel under a heading of docs/primitives.md, with the ops that it completes."""
    section = (ROOT / "docs/primitives.md").read_text().split(f"## {heading}")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `([\w.]+)` \|.*?\|(.*)\|$", section, re.MULTILINE)
    return {kernel: re.findall(r"`(\w+)`", ops) for kernel, ops in rows}


TWELVE = table("The twelve")
PRIMITIVES = TWELVE | table("Eight")


def on(plugin):
    return "--plugin", plugin, "--device", "toy:0"


def kernels_used(outcome):
    """Copies are made as layouts need them, so a plan does not list them all."""
    launched = (kernel.split() for entry in outcome.report["nodes"] for kernel in entry["kernels"])
    return {op for op, plugin in launched if plugin == "(toy)"} | {"plugbay.Copy"}


@pytest.fixture(scope="module")
def minimal(c_device):
    return c_device.parent / "minimal" / c_device.name


def test_it_is_short_without_long_or_crowded_lines():
    sources = {file.name: file.read_text().splitlines() for file in EXAMPLE.glob("*.[ch]")}
    assert len(sources["device.c"]) <= 80
    assert sum(map(len, sources.values())) <= 500
    for line in (line for lines in sources.values() for line in lines):
        assert len(line) <= 100, line
        assert line.split("//")[0].count(";") <= (2 if "for (" in line else 1), line


def test_it_is_standard_c_with_no_warning(tmp_path):
    project = out_of_tree.copy("c-device", tmp_path)
    include = f"PLUGBAY_INCLUDE={out_of_tree.API / 'include'}"
    assert out_of_tree.make(project, include, "CFLAGS=-O3 -pedantic -Werror").exists()


@pytest.mark.parametrize("strict", [False, True], ids=["by fallback", "strict"])
def test_minilm_gives_onnx_runtimes_answer(plugbay, minilm, c_device, minimal, strict):
    inputs = minilm.inputs(SENTENCES)
    args = (*on(c_device), "--strict") if strict else on(minimal)
    outcome = plugbay.run(minilm.model, inputs, *args)
    assert (outcome.report["fallback_nodes"] == 0) == strict
    ((name, expected),) = reference(minilm.model, inputs).items()
    np.testing.assert_allclose(outcome.outputs[name], expected, 0, 1e-4, False, strict=True)
    print("largest error:", np.abs(outcome.outputs[name] - expected).max())


@pytest.mark.parametrize("build", ["minimal", "c_device"])
def test_it_passes_the_check(plugbay, request, build):
    done = plugbay.attempt("check", request.getfixturevalue(build))
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_listed_primitives_are_its_kernels(plugbay, c_device, minimal):
    def registered(plugin):
        (toy,) = (
            one for one in plugbay.json("plugins", "--plugin", plugin) if one["name"] == "toy"
        )
        return {f"{kernel['domain']}.{kernel['op']}".lstrip(".") for kernel in toy["kernels"]}

    assert (len(TWELVE), len(PRIMITIVES)) == (12, 20)
    assert registered(c_device) == PRIMITIVES.keys()
    assert registered(minimal) == set()


def test_minilm_uses_the_twelve(plugbay, minilm, c_device):
    outcome = plugbay.run(minilm.model, minilm.inputs(SENTENCES[:1]), *on(c_device), "--explain")
    assert kernels_used(outcome) == TWELVE.keys()


X = np.float32([[-2.5, -0.0, 0.0, 0.75], [np.inf, -np.inf, 3, 3], [1, np.nan, -1e-3, -7]])
FINITE = np.nan_to_num(X, nan=2, posinf=5, neginf=-5)
ROW = np.float32([0.75, 0.0, 3, -np.inf])
IMAGE = FINITE.reshape(1, 3, 4)
TRUTHS = [np.array([[False], [True]]), np.array([False, True])]

# An op's inputs, if they are not just X. Those that are lists are constants of the model.
OPERANDS = {
    **dict.fromkeys(["Sum", "Sub", "Mean", "Min"], (X, ROW)),
    **dict.fromkeys(["Greater", "LessOrEqual", "GreaterOrEqual"], (X, ROW)),
    **dict.fromkeys(["And", "Or", "Xor"], TRUTHS),
    **dict.fromkeys(["Softmax", "LogSoftmax", "Gelu"], (FINITE,)),
    **dict.fromkeys(["MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"], (IMAGE,)),
    "Conv": (IMAGE, FINITE.reshape(2, 3, 2)),
    "BatchNormalization": (IMAGE, *np.abs(FINITE.T)),
    **dict.fromkeys(["Swish", "Mish", "Hardmax"], (FINITE,)),
    **dict.fromkeys(["SwiGLU", "GeGLU", "PRelu"], (FINITE, FINITE)),
    **dict.fromkeys(["InstanceNormalization", "GroupNormalization"], (IMAGE, *FINITE.T[:2])),
    **dict.fromkeys(["MeanVarianceNormalization", "LRN"], (IMAGE[..., None],)),
    **dict.fromkeys(["ReduceL2", "ReduceLogSumExp", "LpNormalization"], (FINITE,)),
    "Tile": (X, [2, 1]),
    "Pad": (X, [0, 1, 2, 0]),
    "ReverseSequence": (X, [1, 3, 2, 3]),
    "Einsum": (FINITE, FINITE),
    "Not": TRUTHS[:1],
    "Slice": (X, [2], [0], [1], [-1]),
    "Expand": (ROW, [3, 4]),
    "Concat": (X, FINITE),
    "CastLike": (np.int64([-3, 0, 2**40 + 1]), X),
    "Pow": (X, [3.0]),
    "LayerNormalization": (FINITE, FINITE[0], FINITE[1]),
    "ReduceMean": (X, [1]),
    "ReduceMin": (X, [1]),
    "Gemm": (FINITE, FINITE.T.copy()),
    "Clip": (X, np.array(-1, np.float32), np.array(1, np.float32)),
}
ATTRIBUTES = {"Concat": {"axis": 1}, "Split": {"num_outputs": 1}, "ArgMin": {"axis": 1}}
ATTRIBUTES |= {op: {"kernel_shape": [2]} for op in ["MaxPool", "AveragePool"]}
ATTRIBUTES |= {"Einsum": {"equation": "ij,kj"}, "LRN": {"size": 3}}
ATTRIBUTES |= {"GroupNormalization": {"num_groups": 1}}


def one_node(op):
    """A model of one op, and its inputs."""
    operands = {f"x{index}": value for index, value in enumerate(OPERANDS.get(op, [X]))}
    inputs = {name: value for name, value in operands.items() if not isinstance(value, list)}
    dtype = np.float32 if op == "Pow" else np.int64
    constants = {name: np.array(x, dtype) for name, x in operands.items() if name not in inputs}
    nodes = [node(op, " ".join(operands), "y", **ATTRIBUTES.get(op, {}))]
    return model(nodes, inputs, ["y"], constants, opset=29), inputs


@pytest.mark.parametrize(
    ("kernel", "op"), [(kernel, op) for kernel, ops in PRIMITIVES.items() for op in ops]
)
def test_a_kernel_completes_the_ops_listed_with_it(plugbay, tmp_path, c_device, kernel, op):
    graph, inputs = one_node(op)
    file = save(graph, tmp_path / "op.onnx")
    outcome = plugbay.run(file, inputs, *on(c_device), "--strict", "--explain")
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(graph).run(None, inputs)
    np.testing.assert_allclose(outcome.outputs["y"], expected, rtol=1e-5, atol=1e-6, strict=True)

    so_far = list(PRIMITIVES)[: list(PRIMITIVES).index(kernel) + 1]
    used = kernels_used(outcome)
    assert kernel in used and used <= set(so_far)


def test_the_tutorials_steps_end_with_no_fallback(plugbay, tmp_path):
    run = ("run", DIGITS / "model.onnx", "--input", DIGITS / "images.npy", "--device", "toy:0")
    plugbay("new", "device", "toy", "--lang", "c")
    plugbay("install", "toy")
    assert "toy:0" in plugbay.fails(*run, "--strict")

    shutil.copy(EXAMPLE / "kernels.c", tmp_path / "toy")
    assert "warning" not in plugbay("install", "toy").stderr
    plugbay(*run, "--strict", "--output", "out")
    assert np.load(tmp_path / "out/digit.npy").tolist() == list(range(10))
