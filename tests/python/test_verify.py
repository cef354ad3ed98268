"""`plugbay run --verify` and `--sync`, the plugin author's debuggers."""

import re

import numpy as np
import pytest

import onnx_models as models
import out_of_tree
from command import built
from minilm import SENTENCES
from test_check_devices import STREAMS, flawed

X = {"x": np.random.default_rng(0).uniform(-1, 1, (4, 3)).astype(np.float32)}


@pytest.fixture
def verify(plugbay, tmp_path):
    """The command for a small model on the double of a device, with a planted fault."""
    nodes = [
        models.node("Add", "x x", "doubled", name="double"),
        models.node("MatMul", "doubled w", "product", name="project"),
        models.node("Exp", "product", "y", name="grow"),
    ]
    weights = {"w": np.linspace(0.5, 1, 15, dtype=np.float32).reshape(3, 5)}
    models.save(models.model(nodes, X, ["y"], weights), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **X)
    return lambda fault: (
        *("run", "m.onnx", "--input", "in.npz", "--output", "out.npz"),
        *("--plugin", flawed(tmp_path, fault, STREAMS), "--device", "flawed"),
    )


def test_a_sound_device_is_verified_and_then_runs(plugbay, verify, tmp_path):
    lines = plugbay(*verify(""), "--verify", "-v").stderr.splitlines()
    assert lines[-1] == "plugbay: verified: 3 ops match the CPU"
    assert lines[-2].endswith('"grow": Exp(float32[4, 5]) -> float32[4, 5]: matches the CPU')
    assert (tmp_path / "out.npz").exists()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("skips-the-tail", ['Exp node "grow"', "on flawed:0 differs", "Exp (flawed)"]),
        # This one shows only when the weights are a constant, which the kernel repacks.
        ("packs-too-few-weights", ['MatMul node "project"', "4 of 20 elements", "at [0, 4]"]),
    ],
)
def test_the_first_op_that_differs_is_named(plugbay, verify, tmp_path, fault, words):
    message = plugbay.fails(*verify(fault), "--verify")
    assert all(word in message for word in words), message
    assert not (tmp_path / "out.npz").exists()


def test_the_tolerance_can_be_set(plugbay, verify):
    command = verify("imprecise")
    plugbay(*command, "--verify")
    assert '"grow"' in plugbay.fails(*command, "--verify=1e-6")
    assert "tolerance" in plugbay.fails(*command, "--verify=2")


def test_minilm_is_verified_on_the_c_device(plugbay, minilm, c_device):
    args = ("--plugin", c_device, "--device", "toy", "--verify")
    stderr = plugbay.run(minilm.model, minilm.inputs(SENTENCES[:1]), *args).stderr
    assert int(re.fullmatch(r"plugbay: verified: (\d+) ops match the CPU\n", stderr)[1]) > 200


def test_sync_lays_the_loss_of_a_device_to_the_op_that_lost_it(plugbay, verify):
    command = (
        *verify("")[:6],
        "--plugin",
        built("libplugbay_fixture_queue.so"),
        "--device",
        "queue",
    )
    options = ["kernels=all", "lose_on=MatMul", "delay_us=20000"]
    message = plugbay.fails(*command, "--sync", *(f"--option=queue.{option}" for option in options))
    assert 'MatMul node "project"' in message and "fell off the bus" in message


def test_a_plugins_own_op_on_the_cpu_is_not_its_own_reference(plugbay, tmp_path):
    plugbay("new", "op", "mine", "--lang", "c")
    library = out_of_tree.make(tmp_path / "mine")
    nodes = [
        models.node("ScaledAdd", "x x", "sum", domain="com.example.mine"),
        models.node("Exp", "sum", "y"),
    ]
    path = models.save(models.model(nodes, X, ["y"]), tmp_path / "m.onnx")
    stderr = plugbay.run(path, X, "--plugin", library, "--verify").stderr
    assert "verified: 1 ops match the CPU; 1 could not be checked" in stderr


def notes(plugbay, text, x):
    """What `--verify` says of a model on the cpu device, after its count of ops."""
    path = models.save(models.parse(text), plugbay.folder / "m.onnx")
    return plugbay.run(path, {"x": np.array(x, np.float32)}, "--verify").stderr.splitlines()[1:]


def test_the_first_ops_to_make_an_infinity_and_a_nan_are_named(plugbay):
    text = """g (float[2] x) => (float[2] y) {
        [fine] a = Relu(x)  [grow] b = Exp(a)  [again] c = Exp(x)
        [cancel] d = Sub(b, c)  [spread] y = Sqrt(d) }"""
    assert notes(plugbay, text, [1, 2]) == []
    assert notes(plugbay, text, [1, 100]) == [
        'plugbay: Exp node "grow": Exp(float32[2]) -> float32[2] '
        "makes an infinity from finite inputs",
        'plugbay: Sub node "cancel": Sub(float32[2], float32[2]) -> float32[2] '
        "makes a NaN from an infinity",
    ]
    (line,) = notes(plugbay, text, [1, np.nan])
    assert '"fine"' in line and "a NaN that no op made" in line


def test_a_mask_is_not_blamed_nor_is_a_step_inside_an_op(plugbay):
    # Acos divides by zero on its way to the right answer.
    text = """g (float[2] x) => (float[2] y) <bool[2] seen = {1, 0}, float never = {-inf}> {
        a = Acos(x)  b = Where(seen, a, never)  c = Softmax(b)  d = Add(c, x)
        [root] y = Sqrt(d) }"""
    assert notes(plugbay, text, [-1, 1]) == []
    (line,) = notes(plugbay, text, [-1, -1])
    assert '"root"' in line and line.endswith("makes a NaN from finite inputs")


def test_the_inspector_names_the_eager_op_that_made_a_nan():
    import plugbay as pb

    inspector = pb.Inspector(verify=True)
    x = pb.tensor([-1.0, 4.0], device=inspector.wrap("cpu:0"))
    x.exp()
    assert inspector.non_finite == []
    x.sqrt().exp()
    assert inspector.non_finite == ["Sqrt(float32[2]) -> float32[2] makes a NaN from finite inputs"]


def test_a_float16_overflow_is_laid_to_the_op_that_left_the_range(plugbay):
    text = """g (float[2] x) => (float16[2] y) { h = Cast<to = 10>(x)
        [square] a = Mul(h, h)  b = Add(a, h)  y = Relu(b) }"""
    (line,) = notes(plugbay, text, [300, 1])
    assert '"square"' in line and "leaves float16's range" in line
    text = "g (float[2] x) => (float16[2] y) { a = Relu(x)  [narrow] y = Cast<to = 10>(a) }"
    (line,) = notes(plugbay, text, [-1e9, 1e9])
    assert '"narrow"' in line


def test_a_mask_or_a_nan_that_was_given_hides_no_op_that_makes_one(plugbay):
    text = """g (float[2] x) => (float[2] b, float[2] y) {
        a = Neg(x)  [square] b = Mul(a, a)  [root] y = Sqrt(a) }"""
    (line,) = notes(plugbay, text, [-np.inf, -1e30])
    assert '"square"' in line and "makes an infinity" in line
    (line,) = notes(plugbay, "g (float[2] x) => (float[2] y) { y = Exp(x) }", [-np.inf, 100])
    assert "Exp" in line and "makes an infinity" in line
    given, made = notes(plugbay, text, [np.nan, 1])
    assert "no op made" in given and '"root"' in made


def test_a_node_is_judged_by_all_its_inputs_and_outputs(plugbay):
    text = "g (float[2] x) => (float[1] y) { y = ReduceLogSumExp(x) }"
    assert notes(plugbay, text, [-np.inf, -np.inf]) == []
    text = """g (float[2, 1] x) => (float[2, 1] y, float[1] m, float[1] v) <float[1] k = {3e38}> {
        [norm] y, m, v = BatchNormalization<training_mode = 1>(x, k, k, k, k) }"""
    (line,) = notes(plugbay, text, [[1], [2]])
    assert '"norm"' in line and "makes an infinity" in line
