"""What the host gives a device's compiler, and what it does when that fails. The compiler is a
double."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import compiler_abi as abi
import onnx_models as models
import plugbay
from command import ROOT
from compiler_double import Refusal
from onnx_models import node, parse, reference

pytestmark = pytest.mark.filterwarnings("ignore::plugbay.FallbackWarning")

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def chain(*ops, shape=(None, 20), opset=21, weights=None):
    """Each op reads the one before. MatMul has a weight of its own."""
    names, nodes, made = ["x", *(f"v{index}" for index in range(len(ops)))], [], {}
    for op, source, target in zip(ops, names, names[1:], strict=False):
        if op == "MatMul":
            made[f"w{target}"] = floats(20, 20) if weights is None else weights
        nodes.append(node(op, f"{source} w{target}" if op == "MatMul" else source, target))
    return models.model(nodes, {"x": (np.float32, shape)}, names[-1:], made, opset)


def assert_right(loaded, model, **inputs):
    inputs = inputs or {"x": floats(3, 20)}
    expected = reference(model, inputs)
    for name, got in loaded.run(inputs).items():
        np.testing.assert_allclose(got, expected[name], 1e-5, 1e-5, strict=True)


def routes(loaded):
    return [node.route for node in loaded.explain()]


def only(*ops):
    return lambda node: node.op_type in ops


def without(*ops):
    return lambda node: node.op_type not in ops


def failing(step, message="the SDK ran out of tiles"):
    def before(now):
        if now == step:
            raise Refusal(abi.INTERNAL, message)

    return before


def test_a_model_that_is_accepted_is_one_part_and_one_call(compiler):
    double, model = compiler(), chain("MatMul", "Relu", "MatMul", "Softmax")
    loaded = double.load(model, strict=True)
    for rows in (3, 1, 0, 3, 3):
        assert_right(loaded, model, x=floats(rows, 20))
    assert [(part.ops, part.runs) for part in double.parts] == [
        (["MatMul", "Relu", "MatMul", "Softmax"], 5)
    ]
    assert {(it.route, *it.kernels) for it in loaded.explain()} == {("compiled", "part 1 (double)")}


def test_minilm_is_one_part_with_its_arithmetic_on_shapes(compiler, minilm):
    double, model = compiler(opset=17), minilm.model
    ids = RANDOM.integers(30000, size=(2, 7))
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    got = plugbay.load(model, double.device, strict=True).run(inputs)
    for name, expected in reference(model, inputs).items():
        np.testing.assert_allclose(got[name], expected, atol=1e-4)
    assert len(double.parts) == 1
    assert len(double.asked) < 100, "nodes that are alike are asked about once"


def test_a_path_that_leaves_the_compiler_and_comes_back_makes_two_parts(compiler):
    model = parse("""g (float[4, 4] x) => (float[4, 4] y) {
        a = MatMul(x, x)
        b = Sin(a)
        c = MatMul(a, a)
        y = MatMul(b, c)
    }""")
    double = compiler(accepts=only("MatMul"))
    loaded = double.load(model)
    assert_right(loaded, model, x=floats(4, 4))
    assert [part.ops for part in double.parts] == [["MatMul", "MatMul"], ["MatMul"]]
    assert routes(loaded) == ["compiled", "fallback", "compiled", "compiled"]
    reason = "the compiler for double:0 declined Sin (plugin double: it is not on the list), and "
    assert loaded.explain()[1].reason == reason + "double:0 has no Sin kernel"
    with pytest.raises(NotImplementedError, match=r"Sin node #1: .* it is not on the list"):
        double.load(model, strict=True)


def test_kernels_run_what_the_compiler_declines(compiler):
    double, model = compiler(accepts=only("MatMul", "Mul")), chain("MatMul", "Neg", "MatMul")
    loaded = double.load(model, strict=True)
    assert_right(loaded, model)
    assert routes(loaded) == ["compiled", "kernel", "compiled"]


def test_light_work_between_two_fallbacks_is_not_worth_its_transfers(compiler):
    double = compiler(accepts=without("Sin"))
    model = chain("Sin", "Relu", "Sin", "Relu", "Tanh", "Abs", "Sqrt", "Sin", "Tanh")
    loaded = double.load(model)
    assert_right(loaded, model)
    assert [part.ops for part in double.parts] == [["Relu", "Tanh", "Abs", "Sqrt"], ["Tanh"]]
    assert "too small to be worth the transfers" in loaded.explain()[1].reason


def test_light_work_joins_the_later_part_that_reads_it(compiler):
    model = parse("""g (float[4, 4] x, float[4, 4] mask) => (float[4, 4] y) {
        scaled = Exp(mask)
        a = Sin(x)
        b = MatMul(a, a)
        c = Sin(b)
        d = MatMul(c, c)
        y = Add(d, scaled)
    }""")
    double = compiler(accepts=without("Sin"))
    assert_right(double.load(model), model, x=floats(4, 4), mask=floats(4, 4))
    assert [part.ops for part in double.parts] == [["MatMul"], ["Exp", "MatMul", "Add"]]


@pytest.mark.parametrize(
    ("op", "opset", "accepts"),
    [
        ("Softmax", 21, without("Softmax")),
        ("HardSwish", 21, without("HardSwish")),
        ("Gelu", 17, without()),
        ("Mish", 13, without()),
    ],
)
def test_an_op_that_is_declined_or_too_new_is_written_as_others(compiler, op, opset, accepts):
    double, model = compiler(accepts=accepts, opset=opset), chain("MatMul", op, "MatMul")
    loaded = double.load(model, strict=True)
    assert_right(loaded, model)
    (part,) = double.parts
    assert op not in part.ops and routes(loaded) == ["compiled"] * 3


def test_an_op_is_not_decomposed_into_pieces_that_would_fall_back(compiler):
    double, model = compiler(accepts=without("Softmax", "Exp")), chain("MatMul", "Softmax")
    loaded = double.load(model)
    assert_right(loaded, model)
    assert [part.ops for part in double.parts] == [["MatMul"]]


QUANTISED = """g (float[n, 4] x) => (float[n, 4] y)
    <float s = {0.05}, uint8 z = {128}, int8 wz = {0},
     int8[4, 4] w = {3, -9, 20, 7, 1, 0, -30, 2, 11, 5, 4, -8, 6, -2, 9, 1}> {
    qx = QuantizeLinear(x, s, z)
    fx = DequantizeLinear(qx, s, z)
    fw = DequantizeLinear(w, s, wz)
    a = MatMul(fx, fw)
    qa = QuantizeLinear(a, s, z)
    fa = DequantizeLinear(qa, s, z)
    b = Sin(fa)
    qb = QuantizeLinear(b, s, z)
    fb = DequantizeLinear(qb, s, z)
    c = MatMul(fb, fw)
    d = Add(c, fa)
    qd = QuantizeLinear(d, s, z)
    y = DequantizeLinear(qd, s, z)
}"""


def test_only_quantised_values_cross_between_parts(compiler):
    double, model = compiler(accepts=without("Sin")), parse(QUANTISED)
    assert_right(double.load(model), model, x=floats(5, 4))
    first, second = (part.model.graph for part in double.parts)
    crossing = {it.type.tensor_type.elem_type for it in (*first.output, *second.input)}
    assert crossing == {models.onnx.TensorProto.UINT8}
    for graph in (first, second):
        assert models.onnx.TensorProto.INT8 in [it.data_type for it in graph.initializer if it.dims]


def test_a_chain_whose_conversions_are_declined_is_not_compiled_in_floats(compiler):
    double, model = compiler(accepts=only("MatMul")), parse(QUANTISED)
    loaded = double.load(model)
    assert_right(loaded, model, x=floats(5, 4))
    assert not double.parts
    assert "its quantise chain is not compiled" in loaded.explain()[3].reason


def test_quantised_weights_become_floats_for_a_compiler_that_has_only_those(compiler):
    model = parse("""g (float[n, 2] x) => (float[n, 2] y)
        <float s = {0.05}, int8[2, 2] w = {3, -9, 20, 7}> {
        fw = DequantizeLinear(w, s)
        y = MatMul(x, fw)
    }""")
    double = compiler(accepts=only("MatMul"))
    assert_right(double.load(model, strict=True), model, x=floats(5, 2))
    assert [part.ops for part in double.parts] == [["MatMul"]]


RESHAPING = parse("""g (float[n, m] x) => (float[k, l] y, int64[2] sizes)
    <int64[1] zero = {0}, int64[1] rest = {-1}> {
    a = Sin(x)
    b = Transpose(a)
    c = MatMul(b, a)
    sizes = Shape(c)
    whole = Shape(x)
    rows = Gather(whole, zero)
    target = Concat<axis = 0>(rest, rows)
    d = MatMul(a, c)
    y = Reshape(d, target)
}""")


def test_a_compiler_that_needs_sizes_gets_each_shape_once_with_its_arithmetic_folded(compiler):
    double = compiler(accepts=only("MatMul", "Transpose", "Reshape"), flags=abi.FIXED_SHAPES)
    loaded = double.load(RESHAPING)
    for shape in [(2, 3), (4, 3), (2, 3), (4, 3)]:
        assert_right(loaded, RESHAPING, x=floats(*shape))
    assert [(part.ops, part.runs) for part in double.parts] == [
        (["Transpose", "MatMul", "MatMul", "Reshape"], 2)
    ] * 2


def test_only_the_recent_shapes_of_a_part_are_kept(compiler):
    double, model = compiler(flags=abi.FIXED_SHAPES), chain("MatMul")
    gc.collect()
    loaded, before = double.load(model), double.destroyed()
    for rows in range(2, 22):
        loaded.run(floats(rows, 20))
        loaded.run(floats(1, 20))
    assert (len(double.parts), double.destroyed() - before) == (21, 21 - 8)
    del loaded
    gc.collect()
    assert double.destroyed() - before == 21


def test_threads_that_meet_a_new_shape_together_compile_it_once(compiler):
    double = compiler(flags=abi.FIXED_SHAPES, before=lambda *_: time.sleep(0.05))
    model = chain("MatMul", "Relu")
    loaded, inputs = double.load(model), [floats(2 + index % 2, 20) for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda x: assert_right(loaded, model, x=x), inputs))
    assert len(double.parts) == 2


def test_sizes_that_depend_on_data_are_kept_from_a_compiler_that_needs_them(compiler):
    model = parse("""g (float[n] x) => (float[1, k] y) {
        a = Relu(x)
        where = NonZero(a)
        b = Cast<to = 1>(where)
        y = Sqrt(b)
    }""")
    double = compiler(flags=abi.FIXED_SHAPES)
    loaded = double.load(model)
    for _ in range(5):
        assert_right(loaded, model, x=floats(30))
    assert [part.ops for part in double.parts] == [["Relu"]]


def test_shapes_that_do_not_fit_are_an_error_and_no_fallback(compiler):
    model = parse("g (float[a, b] x, float[c, d] z) => (float[a, d] y) { y = MatMul(x, z) }")
    loaded = compiler(flags=abi.FIXED_SHAPES).load(model)
    with pytest.raises(ValueError, match=r"part 1: MatMul: .*\[2, 3\].*\[4, 5\]"):
        loaded.run(floats(2, 3), floats(4, 5))
    assert_right(loaded, model, x=floats(2, 4), z=floats(4, 5))
    assert routes(loaded) == ["compiled"]


@pytest.mark.parametrize("flags", [0, abi.FIXED_SHAPES])
def test_a_part_that_fails_to_compile_falls_back_and_says_why(compiler, flags, caplog):
    double = compiler(flags=flags, before=failing("compile"))
    loaded = double.load(RESHAPING)
    for shape in [(2, 3), (4, 3), (2, 3)]:
        assert_right(loaded, RESHAPING, x=floats(*shape))
    said = "double:0 cannot compile part 1 (plugin double: the SDK ran out of tiles)"
    assert said in loaded.explain()[2].reason and routes(loaded)[2] == "fallback"
    assert caplog.text.count(said) == (2 if flags else 1)
    with pytest.raises(RuntimeError, match=r"strict mode forbids fallback.*ran out of tiles"):
        double.load(RESHAPING, strict=True).run(floats(2, 3))


def test_one_part_that_fails_leaves_the_others_compiled(compiler):
    def before(*_):
        calls.append(None)
        if len(calls) == 2:
            raise Refusal(abi.INTERNAL, "no")

    calls, model = [], chain("MatMul", "Neg", "MatMul", "Neg", "MatMul")
    loaded = compiler(accepts=only("MatMul"), before=before).load(model)
    assert_right(loaded, model)
    assert routes(loaded) == ["compiled", "kernel", "fallback", "kernel", "compiled"]


@pytest.mark.parametrize("flags", [0, abi.FIXED_SHAPES])
def test_ctrl_c_cancels_a_compile_which_is_then_tried_again(python, compiler_library, flags):
    script = f"""
import sys
sys.path.append({str(ROOT / "tests/python")!r})
import compiler_double, test_compilers
double = compiler_double.Double({str(compiler_library)!r}, flags={flags}, stalls=True)
model = double.load(test_compilers.chain("MatMul"))
for _ in range(2):
    try:
        model.run(test_compilers.floats(3, 20))
    except KeyboardInterrupt:
        print("stopped")
"""
    done = python("-c", script)
    assert (done.stdout, done.stderr) == ("stopped\n" * 2, "")


def test_an_error_in_a_run_names_the_part_and_the_plugin(compiler):
    model = parse("g (float[n] x, int64[m] i) => (float[m] y) { y = Gather(x, i) }")
    with pytest.raises(ValueError, match=r"part 1: plugin double: .*out of data bounds"):
        compiler().load(model).run(floats(3), np.array([7]))


def test_explaining_a_model_compiles_nothing(compiler):
    double = compiler()
    assert routes(double.load(chain("MatMul", "Relu"))) == ["compiled"] * 2
    assert not double.parts


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_the_compiler_is_told_the_precision(compiler, precision, recwarn, caplog):
    double, model = compiler(), chain("MatMul", "Relu")
    loaded = double.load(model, precision=precision)
    assert_right(loaded, model)
    assert [part.precision for part in double.parts] == [precision]
    assert {node.precision for node in loaded.explain()} == {precision}
    assert not recwarn and not caplog.text


def test_weights_last_for_a_compiler_that_keeps_them(compiler):
    weights = floats(20, 200_000).T
    model = parse("g (float[n, 200000] x) => (float[n, 20] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(models.numpy_helper.from_array(weights, "w"))
    double = compiler(flags=abi.KEEPS_WEIGHTS)
    loaded = double.load(model, strict=True)
    gc.collect()
    (lent,) = double.parts[0].weights.values()
    assert np.array_equal(lent, weights)
    double.parts[0].weights.clear()
    del loaded


def test_weights_are_in_the_model_for_a_compiler_that_asks(compiler):
    double, model = compiler(flags=abi.INLINE_WEIGHTS), chain("MatMul")
    assert_right(double.load(model, strict=True), model)


def test_a_traced_function_is_compiled_and_still_has_its_gradient(compiler):
    double, x = compiler(), floats(3, 3)
    there = plugbay.tensor(x, device=double.device)
    function = plugbay.trace(lambda x: (x @ x).tanh().sum(), {"x": there}, device=double.device)
    np.testing.assert_allclose(function(there).numpy(), np.tanh(x @ x).sum(), 1e-5)
    assert [part.ops for part in double.parts] == [["MatMul", "Tanh", "ReduceSum"]]
    slope = 1 - np.tanh(x @ x) ** 2
    with plugbay.Tape() as tape:
        tape.watch(there)
        y = function(there)
    np.testing.assert_allclose(
        tape.gradient(y, there).numpy(), slope @ x.T + x.T @ slope, 1e-4, 1e-5
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"omitted": ("run",)}, "its compiler lacks the required slot run"),
        ({"opset": 11}, "its compiler names opset 11, but must take 13 or later"),
    ],
)
def test_a_device_with_an_unusable_compiler_does_not_open(compiler, settings, message):
    with pytest.raises(ValueError, match=f"plugin double: {message}"):
        compiler(**settings)


BODIES = {
    "a weight that folds late": """g (float[n] x) => (float[2, 2] y)
        <int8[2, 2] w = {1, 2, 3, 4}, float s = {0.5}, float[2, 2] k = {1, 0, 0, 1},
         int64 two = {2}> {
        fw = DequantizeLinear(w, s)
        size = Size(x)
        c = Greater(size, two)
        y = If(c) <then_branch = a () => (float[2, 2] p) { p = MatMul(fw, k) },
                   else_branch = b () => (float[2, 2] q) { q = MatMul(k, fw) }>
    }""",
    "a body that becomes pure": """g (float[n] x) => (float[2, 2] y)
        <float[2, 2] w = {1, 2, 3, 4}, int64 n = {2}, bool go = {1}> {
        y = Loop(n, go, w) <body = b (int64 i, bool c, float[2, 2] s) => (bool d, float[2, 2] t) {
            d = Identity(c)
            p = MatMul(s, w)
            t = Dropout(p)
        }>
    }""",
}


@pytest.mark.parametrize("flags", [0, abi.FIXED_SHAPES])
@pytest.mark.parametrize("accepts", [without(), only("MatMul")])
@pytest.mark.parametrize("text", BODIES.values(), ids=BODIES)
def test_a_body_that_reads_only_constants_gives_its_result(compiler, text, accepts, flags):
    model = parse(text)
    assert_right(compiler(accepts=accepts, flags=flags).load(model), model, x=floats(3))


def test_a_quantised_weight_stays_so_in_a_body_and_beside_an_output(compiler):
    model = parse("""g (uint8[2, 2] q, bool c) => (float[2, 2] x, float[2, 2] y, float[2, 2] z)
        <int8[2, 2] w = {1, 2, 3, 4}, float s = {0.5}> {
        fw = DequantizeLinear(w, s)
        x = DequantizeLinear(q, s)
        a = MatMul(x, x)
        y = If(c) <then_branch = t () => (float[2, 2] p) { p = MatMul(a, fw) },
                   else_branch = e () => (float[2, 2] r) { r = Neg(a) }>
        z = MatMul(y, x)
    }""")
    double = compiler(accepts=without("Neg"))
    assert_right(double.load(model), model, q=np.eye(2, dtype=np.uint8), c=np.array(True))
    assert [part.ops for part in double.parts[1:]] == [["DequantizeLinear", "MatMul"]] * 2


@pytest.mark.parametrize("flags", [0, abi.FIXED_SHAPES])
@pytest.mark.parametrize(
    ("op", "shapes"),
    [("PRelu", [(1, 4), (3, 4)]), ("Attention", [(1, 2, 3, 4), (2, 2, 3, 4), (2, 2, 3, 4)])],
)
def test_an_op_that_is_written_as_others_still_checks_its_inputs(compiler, op, shapes, flags):
    inputs = {f"x{index}": floats(*shape) for index, shape in enumerate(shapes)}
    declared = {name: (np.float32, (None, *it.shape[1:])) for name, it in inputs.items()}
    model = models.model([node(op, " ".join(inputs), "y")], declared, ["y"], opset=23)
    with pytest.raises(ValueError, match=r"shape|broadcast|batch"):
        compiler(accepts=without(op), flags=flags).load(model).run(inputs)


def test_a_pool_that_drops_its_last_window_is_not_given_to_an_opset_that_kept_it(compiler):
    model = parse(
        """g (float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) {
            y = MaxPool<kernel_shape = [1, 1], strides = [2, 2], ceil_mode = 1>(x)
        }""",
        opset=22,
    )
    for opset, is_offered in [(21, False), (22, True)]:
        double = compiler(opset=opset)
        assert_right(double.load(model), model, x=floats(1, 1, 2, 2))
        assert ("MaxPool" in double.asked) == is_offered


def test_a_state_that_grows_is_not_compiled_at_every_turn(compiler):
    model = parse("""g (float[n, 2] x) => (float[m, 2] y)
        <float[2, 2] w = {1, 0, 0, -1}, int64 n = {12}, bool go = {1}> {
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[k, 2] s) => (bool d, float[l, 2] t) {
            d = Identity(c)
            p = MatMul(s, w)
            r = MatMul(x, w)
            t = Concat<axis = 0>(p, r)
        }>
    }""")
    double = compiler(flags=abi.FIXED_SHAPES)
    assert_right(double.load(model), model, x=floats(1, 2))
    assert [(part.ops, part.runs) for part in double.parts] == [(["MatMul"], 12)]


def test_a_seed_does_not_keep_later_work_from_a_compiler_that_needs_sizes(compiler):
    model = parse("""g (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 0, 0, 1}> {
        r = RandomUniformLike<seed = 1.0>(x)
        y = MatMul(r, w)
    }""")
    loaded, x = compiler(flags=abi.FIXED_SHAPES).load(model), floats(3, 2)
    on_cpu = plugbay.load(model.SerializeToString())
    for _ in range(2):
        np.testing.assert_allclose(loaded.run(x)["y"], on_cpu.run(x)["y"], 1e-6)
    assert routes(loaded)[1] == "compiled"


@pytest.mark.parametrize("flags", [0, abi.FIXED_SHAPES])
def test_the_copies_of_arithmetic_on_shapes_grow_as_the_graph_does(compiler, flags):
    nodes = [node("Shape", "v0", "s0")]
    for i in range(60):
        nodes += [
            node("Mul", f"s{i} one", f"s{i + 1}"),
            node("Reshape", f"v{i} s{i + 1}", f"r{i}"),
            node("MatMul", f"r{i} w", f"p{i}"),
            node("Sin", f"p{i}", f"v{i + 1}"),
        ]
    weights = {"one": np.array(1), "w": np.eye(2, dtype=np.float32)}
    model = models.model(nodes, {"v0": (np.float32, (None, 2))}, ["v60"], weights)
    double = compiler(accepts=without("Sin"), flags=flags)
    assert_right(double.load(model), model, v0=floats(3, 2))
    assert len(double.parts) == 60
    assert sum(len(part.ops) for part in double.parts) < 5 * len(nodes)
