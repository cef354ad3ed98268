"""`--precision`: a float32 model in 16 bits, on doubles of devices that have such kernels."""

import functools
import pickle

import numpy as np
import pytest

import onnx_models as models
import out_of_tree
import plugbay as pb
import precision_cases as cases
import small_models
from exported import export
from minilm import SENTENCES
from precision_cases import given, layer, normal
from small_models import Graph
from typed_double import Typed, build_typed

HALVES = ["float16", "bfloat16"]
# Ten roundings, as a share of the largest result.
TOLERANCES = {
    "float16": small_models.TOLERANCES["f16"],
    "bfloat16": small_models.TOLERANCES["bf16"],
}
ALL = "float16,bfloat16,float32"
ON_CUDA = ("--device", "cuda:0")

falls_back = pytest.mark.filterwarnings("ignore::plugbay.FallbackWarning")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_typed(tmp_path_factory.mktemp("typed"))


@pytest.fixture
def typed(library, tmp_path):
    return functools.partial(Typed, library, tmp_path / "launches")


def assert_close(outputs, expected, tolerance):
    assert outputs.keys() == expected.keys()
    for name, want in expected.items():
        bound = tolerance * abs(want).max()
        np.testing.assert_allclose(outputs[name], want, 0, bound, False, name, strict=True)


def built(body):
    g = Graph("f4", "f4")
    return g.model(body(g)), g.inputs


def check(double, model, inputs, precision="float16", **options):
    """Holds a model to ONNX Runtime's answer in float32, and gives what the double launched."""
    loaded = pb.load(model.SerializeToString(), double.device(), precision=precision, **options)
    double.launches()
    outputs = loaded.run(inputs)
    assert_close(outputs, models.reference(model, inputs), TOLERANCES[precision])
    return double.launches()


@falls_back
@pytest.mark.parametrize("precision", HALVES)
@pytest.mark.parametrize("name", cases.CASES)
def test_what_16_bits_would_spoil_is_right(typed, name, precision):
    model, inputs = cases.build([name])
    for double in (typed(ALL), typed(precision), typed(ALL, without="Cast")):
        assert check(double, model, inputs, precision)[f"MatMul {precision}"]


@pytest.mark.parametrize("precision", ["float16", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_so_it_is_on_cuda(on_doubles, precision):
    model, inputs = cases.build(list(cases.CASES))
    path = models.save(model, on_doubles.folder / "model.onnx")
    run = on_doubles.run(path, inputs, *ON_CUDA, "--precision", precision, "--repeat", 2)
    assert_close(run.outputs, models.reference(model, inputs), TOLERANCES[precision])
    assert run.report["narrowed_nodes"] >= len(cases.CASES)


@pytest.mark.parametrize("precision", HALVES)
@pytest.mark.parametrize("kind", small_models.KINDS)
def test_a_small_model_keeps_its_fusions_in_16_bits(on_doubles, kind, precision):
    case = small_models.case(kind, "f32")
    args = (models.save(case.model, on_doubles.folder / "model.onnx"), case.inputs, *ON_CUDA)
    wide = on_doubles.run(*args, "--explain").report["nodes"]
    run = on_doubles.run(*args, "--explain", "--strict", "--precision", precision)
    assert case.tolerance < case.error(run.outputs) <= TOLERANCES[precision]
    assert run.outputs["y"].dtype == np.float32
    nodes = run.report["nodes"]
    # cuda leaves a 16-bit product's GELU to a kernel of its own.
    split, whole = (
        ["MatMul (cuda)", "plugbay.FusedElementwise (cuda)"],
        ["plugbay.FusedMatMul (cuda)"],
    )
    gelus = [n["kernels"] for n in nodes if n["op"] in ("Erf", "Tanh", "Gelu")]
    assert all(kernels == split for kernels in gelus)
    routes = [(n["route"], whole if n["kernels"] == split else n["kernels"]) for n in nodes]
    assert routes == [(n["route"], n["kernels"]) for n in wide]
    heavy = {"MatMul", "Gemm", "Conv", "Softmax", "LayerNormalization", "Erf", "Gelu", "MaxPool"}
    assert {node["precision"] for node in nodes if node["op"] in heavy and node["kernels"]} <= {
        precision,
        "float32",
    }
    assert {
        node["precision"] for node in nodes if node["op"] in heavy - {"LayerNormalization"}
    } == {precision}


@pytest.mark.parametrize("only", ["", "MatMul"])
def test_minilm_goes_to_a_device_with_only_float16_if_asked_and_never_otherwise(
    plugbay, typed, minilm, only
):
    double, inputs = typed("float16", only=only), minilm.inputs(SENTENCES[:2])
    expected = models.reference(minilm.model, inputs)

    unasked = plugbay.run(minilm.model, inputs, *double.arguments())
    assert not double.launches() and unasked.report["fallback_nodes"] > 200
    assert_close(unasked.outputs, expected, 1e-5)

    strict = [] if only else ["--strict"]
    asked = plugbay.run(
        minilm.model, inputs, *double.arguments(), "--precision", "float16", *strict
    )
    launches = double.launches()
    # Each of six layers has six products with weights, and two in its attention.
    assert launches["MatMul float16"] == 48
    assert only or (launches["LayerNormalization float16"], launches["Softmax float16"]) == (13, 6)
    assert_close(asked.outputs, expected, TOLERANCES["float16"])


def test_attention_is_fused_in_16_bits_with_a_mask_that_stays_finite(plugbay, typed, minilm):
    double = typed("float16", only="Attention,MatMul,Copy")
    inputs = minilm.inputs(SENTENCES[:3], length=8)
    inputs["attention_mask"][2] = 0
    run = plugbay.run(minilm.model, inputs, *double.arguments(), "--precision", "float16")
    launches = double.launches()
    assert (launches["Attention float16"], launches["MatMul float16"]) == (6, 36)
    ((name, want),) = models.reference(minilm.model, inputs).items()
    assert_close({name: run.outputs[name][:2]}, {name: want[:2]}, TOLERANCES["float16"])
    assert np.isfinite(run.outputs[name]).all()


@pytest.mark.slow
@pytest.mark.parametrize("precision", HALVES)
@pytest.mark.parametrize("name", ["minilm", "resnet18", "distilgpt2"])
def test_a_real_model_runs_in_16_bits_on_cuda(on_doubles, request, name, precision):
    if name == "minilm":
        minilm = request.getfixturevalue("minilm")
        model, inputs = minilm.model, minilm.inputs(SENTENCES[:2])
    else:
        model, inputs = export(name).model, export(name).samples()[-1]
    run = on_doubles.run(model, inputs, *ON_CUDA, "--strict", "--explain", "--precision", precision)
    ((output, want),) = models.reference(model, inputs).items()
    got = run.outputs[output]
    if name == "minilm":
        # PyTorch in float16 is off by 15 roundings at the padding, and by 2 at the tokens.
        assert_close({output: got}, {output: want}, 3 * TOLERANCES[precision])
        got, want = (it[inputs["attention_mask"] == 1] for it in (got, want))
    assert_close({output: got}, {output: want}, TOLERANCES[precision] / 2)
    products = [node for node in run.report["nodes"] if node["op"] in ("MatMul", "Gemm", "Conv")]
    assert {node["precision"] for node in products} == {precision}


def layers(g):
    x = g("Transpose", g("Reshape", normal(g, 16, 2, 3), g.exactly([16, 6])))
    y = g("Tanh", g("Add", layer(g, x), g.weight(16)))
    halves = (g("Slice", y, g.exactly([a]), g.exactly([a + 3])) for a in (3, 0))
    return g("Add", layer(g, g("Concat", *halves, axis=0)), x)


def test_only_the_input_and_the_output_are_cast(typed):
    launches = check(typed(ALL), *built(layers), strict=True)
    assert (launches["Cast float16"], launches.pop("Cast float32")) == (1, 1)
    assert all(launch.endswith(" float16") for launch in launches)


@pytest.mark.parametrize("floats", [ALL, "float16"])
def test_a_device_that_cannot_cast_them_is_still_strict(typed, floats):
    assert check(typed(floats, without="Cast"), *built(layers), strict=True)["MatMul float16"] == 2


def test_a_model_with_no_product_is_narrowed_too(typed):
    model, inputs = built(lambda g: g("Tanh", g("Add", normal(g), normal(g))))
    assert {"Add float16", "Tanh float16"} < check(typed(ALL), model, inputs).keys()


@pytest.mark.parametrize("lack", [{"floats": "float16"}, {"floats": ALL, "without": "Cast"}])
def test_a_sensitive_part_that_the_device_cannot_keep_is_fallback(typed, lack):
    model, inputs = cases.build(["spelled_softmax"])
    with pytest.warns(pb.FallbackWarning):
        check(typed(**lack), model, inputs)
    with pytest.raises(NotImplementedError, match=r"Exp node.*would fall back"):
        check(typed(**lack), model, inputs, strict=True)


def test_a_sensitive_part_stays_on_a_device_that_has_float32(typed):
    launches = check(typed(ALL), *cases.build(["spelled_softmax"]), strict=True)
    assert launches == {
        **dict.fromkeys(["MatMul float16", "Cast float16", "Cast float32"], 2),
        **dict.fromkeys(["Exp float32", "ReduceSum float32", "Div float32"], 1),
    }


def test_what_leads_to_a_negative_power_is_kept_as_a_divisor_is(typed):
    def body(g):
        small = g("Mul", cases.whole_numbers(g, 1, 9), given(g, 1e-4))
        return g("Pow", g("Mul", small, given(g, 1e-4)), g.floats(-1))

    assert check(typed(ALL), *built(body), strict=True)["MatMul float16"] == 1


def test_a_loop_casts_only_what_it_carries(typed):
    launches = check(typed(ALL), *cases.build(["recurrence"]), strict=True)
    assert launches["MatMul float16"] == 2 + 2 * 4 and not launches["MatMul float32"]
    # Each turn casts the state down and up. So are the input and the output cast.
    assert launches["Cast float16"] <= 1 + 2 * 4 and launches["Cast float32"] <= 2 + 4


def test_a_scan_and_a_branch_pass_16_bits_in_and_out(typed):
    def body(g):
        x = layer(g)
        step = cases.subgraph(g, lambda: [layer(g, "row")], {"row": ("f4", [16])})
        rows = g("Scan", x, body=step, num_scan_inputs=1)
        branches = {
            key: cases.subgraph(g, lambda: [layer(g, rows)], {})
            for key in ("then_branch", "else_branch")
        }
        return layer(g, g("If", given(g, False, bool), **branches))

    launches = check(typed(ALL), *built(body), strict=True)
    assert launches["MatMul float16"] == 3 + cases.ROWS
    assert launches["Cast float16"] == launches["Cast float32"] == 1


@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_op_and_what_follows_it_multiply_in_16_bits(typed, op, gates):
    def body(g):
        weights = [g.weight(1, gates * 16, 16, scale=0.25) for _ in range(2)]
        return layer(g, g(op, normal(g, 30, 2, 16), *weights, hidden_size=16))

    launches = check(typed(ALL), *built(body))
    assert launches["MatMul float16"] > 30 and not launches["MatMul float32"]


@falls_back
def test_a_layer_after_a_short_sum_is_narrowed_whatever_the_other_sizes(typed):
    g = Graph("f4", "f4")
    y = layer(g, g("ReduceSum", g("Reshape", layer(g), g.exactly([-1, 2, 16])), g.exactly([1])))
    model = models.model(g.nodes, dict.fromkeys(g.inputs, ("f4", ["n", 16])), [y], g.weights)
    assert check(typed(ALL), model, g.inputs)["MatMul float16"] == 2


@pytest.mark.slow
def test_a_plugins_own_op_gets_float32(plugbay, typed, tmp_path):
    g, double = Graph("f4", "f4"), typed(ALL)
    far = g("Add", given(g, 100 + np.eye(2, 16) / 128), given(g, np.zeros(16)))
    distances = g("Distance", far, far, domain="com.example")
    path = models.save(g.model(cases.beside_a_layer(g, distances)), tmp_path / "model.onnx")
    args = ("--plugin", out_of_tree.build("custom-op", tmp_path), "--precision", "float16")
    y = plugbay.run(path, g.inputs, *double.arguments(), *args).outputs["y"]
    np.testing.assert_allclose(y, (1 - np.eye(2)) * 2**0.5 / 128, TOLERANCES["float16"])
    assert double.launches()["MatMul float16"] == 1


@falls_back
def test_the_models_own_casts_are_kept(typed):
    def body(g):
        rounded = g.cast(g.cast(layer(g, g.cast(given(g, np.ones((2, 16)), "f2"))), np.dtype("f2")))
        return g.cast(g.cast(layer(g, rounded), np.dtype("f8")))

    for precision in HALVES:
        assert check(typed(ALL), *built(body), precision)[f"MatMul {precision}"] == 2


def test_a_cache_that_passes_through_keeps_its_digits(typed):
    g = Graph("f4", "f4")
    past = normal(g)
    present = g("Concat", past, layer(g), axis=0)
    outputs = [present, layer(g, present)]
    model = models.model(g.nodes, g.inputs, outputs, g.weights)
    loaded = pb.load(model.SerializeToString(), typed(ALL).device(), precision="bfloat16")
    np.testing.assert_array_equal(loaded.run(g.inputs)[present][: cases.ROWS], g.inputs[past])


@falls_back
def test_a_seed_gives_the_same_draws(typed):
    def body(g):
        draws = g("RandomUniform", shape=[4096], seed=1.0)
        noise = g("RandomNormalLike", draws, seed=2.0)
        return cases.beside_a_layer(g, g("Where", g("Less", draws, g.floats(0.3)), noise, draws))

    model, inputs = built(body)
    wide, narrow = (
        pb.load(model.SerializeToString(), typed(ALL).device(), precision=it).run(inputs)["y"]
        for it in ("float32", "float16")
    )
    np.testing.assert_allclose(narrow, wide, 2**-11, 1e-7)


def test_weights_are_held_once_in_16_bits(typed):
    def body(g):
        table = g.weight(2000, 256)
        x = g("Gather", table, given(g, [1, 5], "i8"))
        return g("Add", g("MatMul", x, g.weight(256, 2000)), g("MatMul", x, g.weight(256, 2000)))

    (model, inputs), sizes = built(body), {}
    for precision in ("float32", "float16"):
        device = typed(ALL).device()
        loaded = pb.load(model.SerializeToString(), device, precision=precision)
        loaded.run(inputs)
        sizes[precision] = device.memory().in_use
    assert sizes["float32"] >= 3 * 2000 * 256 * 4
    assert sizes["float16"] == pytest.approx(sizes["float32"] / 2, rel=0.02)


@pytest.mark.parametrize("precision", HALVES)
def test_on_the_cpu_it_changes_nothing_and_says_so(plugbay, precision):
    case = small_models.case("encoder", "f32")
    path = models.save(case.model, plugbay.folder / "model.onnx")
    plain = plugbay.run(path, case.inputs, "--explain")
    asked = plugbay.run(path, case.inputs, "--explain", "--strict", "--precision", precision)
    np.testing.assert_array_equal(asked.outputs["y"], plain.outputs["y"])
    assert asked.report["nodes"] == plain.report["nodes"] and not plain.stderr
    assert (asked.report["precision"], asked.report["narrowed_nodes"]) == (precision, 0)
    assert asked.stderr.startswith(
        f"plugbay: warning: the precision {precision} has no effect: cpu:0"
    )
    with pytest.warns(RuntimeWarning, match="has no effect"):
        pb.load(path, precision=precision).run(case.inputs)


def test_explain_and_inspect_say_which_nodes_are_narrowed(plugbay, typed):
    model, _ = cases.build(["spelled_softmax"])
    args = (
        models.save(model, plugbay.folder / "model.onnx"),
        *typed(ALL).arguments(),
        "--precision=float16",
    )
    explained = plugbay("run", *args, "--random-inputs", "--explain").stdout
    inspected = plugbay("inspect", *args).stdout
    for text in (explained, inspected):
        assert "MatMul (typed) in float16\n" in text and "Exp (typed)\n" in text
    assert inspected.endswith("0 of 6 nodes fall back to the CPU.\n2 of 6 nodes run in float16.\n")


def test_a_profile_lists_the_added_casts(plugbay, typed):
    model, inputs = built(layers)
    args = (*typed(ALL).arguments(), "--precision", "float16", "--profile")
    run = plugbay.run(models.save(model, plugbay.folder / "model.onnx"), inputs, *args)
    launches = {row["op"]: row["launches"] for row in run.report["profile"]["ops"]}
    assert (launches["Cast"], launches["Tanh"]) == (2, 1)


def test_verify_checks_the_16_bit_kernels_and_names_an_overflow(plugbay, typed):
    double = typed(ALL)
    model, inputs = built(
        lambda g: g("MatMul", given(g, np.full((2, 16), 3e4)), g.floats(np.ones((16, 8))))
    )
    path = models.save(model, plugbay.folder / "model.onnx")
    run = plugbay.run(path, inputs, *double.arguments(), "--precision", "float16", "--verify")
    assert double.launches() == {"Cast float16": 2, "MatMul float16": 2, "Cast float32": 2}
    assert "verified: 3 ops match" in run.stderr
    assert any("infinity" in line and "MatMul" in line for line in run.stderr.splitlines())


def test_a_bad_precision_is_refused(plugbay):
    for command in ("run", "inspect"):
        done = plugbay.attempt(command, "model.onnx", "--precision", "int8")
        assert done.returncode == 2 and "float32, float16, bfloat16" in done.stderr
    with pytest.raises(ValueError, match=r"'fp16', but must be \"float16\", \"bfloat16\""):
        pb.load("model.onnx", precision="fp16")
    with pytest.raises(TypeError, match="must be"):
        pb.load("model.onnx", precision=np.float16)


def test_a_function_keeps_its_precision(typed):
    double, (model, inputs) = typed(ALL), built(layers)
    loaded = pb.load(model.SerializeToString(), double.device(), precision="bfloat16")
    assert {node.precision for node in loaded.explain() if node.op == "MatMul"} == {"bfloat16"}
    others = [pickle.loads(pickle.dumps(loaded)), loaded.to("typed:0"), loaded.with_outputs("y")]
    others += [loaded.with_weights(loaded.weights()), loaded.to(pb.parallel([loaded.device]))]
    for other in others:
        other(inputs)
        assert other.precision == "bfloat16" and double.launches()["MatMul bfloat16"] == 2
    loaded.to(loaded.device, precision="float32").run(inputs)
    assert double.launches()["MatMul float32"] == 2


def test_a_traced_function_takes_one_and_a_tape_ignores_it(typed):
    double, x = typed(ALL), np.full((8, 8), 1 + 2**-12, "f4")
    device = double.device()
    traced = pb.trace(lambda x: x @ pb.ones((8, 8), device=device), {"x": x}, device=device)
    narrow = traced.to(device, precision="float16")
    np.testing.assert_array_equal(narrow.run(x)["output"], 8)
    watched = pb.tensor(x, device=device)
    with pb.Tape() as tape:
        tape.watch(watched)
        y = narrow(watched)
    np.testing.assert_array_equal(y.numpy(), 8 + 2**-9)
