"""A model with ONNX Runtime's ops can be saved, traced, differentiated, narrowed and compiled."""

import subprocess

import numpy as np
import pytest

import compiler_abi as abi
import plugbay
from command import ROOT
from microsoft_ops import int32
from onnx_models import model, node, reference
from op_checks import Noise
from typed_double import Typed, build_typed

pytestmark = pytest.mark.filterwarnings("ignore::plugbay.FallbackWarning")


def own(*words, **attributes):
    return node(*words, domain="com.microsoft", **attributes)


def assemble(nodes, inputs, outputs, shapes):
    """A model whose batch is of any size, and its inputs."""
    noise = Noise(1)
    weights = {name: noise(*shape) / 2 for name, shape in shapes.items()}
    declared = {name: (x.dtype, ["b", *x.shape[1:]][: x.ndim]) for name, x in inputs.items()}
    return model(nodes, declared, outputs, weights, 21), inputs


def decoder():
    """A token for each of two uneven sequences."""
    noise, heads = Noise(), {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1}
    nodes = [
        node("SimplifiedLayerNormalization", "x gain", "normal"),
        node("MatMul", "normal qkv", "packed"),
        own(
            "GroupQueryAttention", "packed _ _ k v last total cos sin", "heads keys values", **heads
        ),
        own("SkipSimplifiedLayerNormalization", "heads x gain", "mixed"),
        own("RotaryEmbedding", "mixed positions cos sin", "turned"),
        own("QuickGelu", "turned", "y"),
    ]
    inputs = {"x": noise(2, 1, 32), "k": noise(2, 1, 3, 16), "v": noise(2, 1, 3, 16)}
    inputs |= {"last": int32(3, 1), "total": np.array(4, np.int32)}
    inputs["positions"] = np.array([[3], [1]])
    shapes = {"gain": (32,), "qkv": (32, 64), "cos": (6, 8), "sin": (6, 8)}
    return assemble(nodes, inputs, ["y", "keys", "values"], shapes)


def encoder():
    nodes = [
        own("EmbedLayerNormalization", "ids _ words places _ gain gain mask", "tokens ends"),
        own("SkipLayerNormalization", "x tokens gain gain gain", "normal"),
        own("Attention", "normal qkv bias ends", "heads", num_heads=2),
        own("MultiHeadAttention", "heads x x bias mask", "crossed", num_heads=2),
        own("FusedMatMul", "crossed square", "product", alpha=0.5, transB=1),
        own("BiasGelu", "product gain", "y"),
    ]
    inputs = {"x": Noise()(2, 3, 8), "ids": int32(4, 0, 2, 1, 1, 3).reshape(2, 3)}
    inputs["mask"] = int32(1, 1, 1, 1, 1, 0).reshape(2, 3)
    shapes = {"words": (5, 8), "places": (4, 8), "gain": (8,), "qkv": (8, 24), "bias": (24,)}
    return assemble(nodes, inputs, ["y"], shapes | {"square": (8, 8)})


@pytest.fixture(params=[decoder, encoder])
def case(request):
    graph, inputs = request.param()
    return graph, inputs, reference(graph, inputs)


def assert_close(found, wanted, tolerance=1e-5):
    for ours, (name, theirs) in zip(found.values(), wanted.items(), strict=True):
        bound = tolerance * abs(theirs).max()
        np.testing.assert_allclose(ours, theirs, 0, bound, False, name, strict=True)


def test_what_is_saved_or_traced_runs_in_onnx_runtime(case, tmp_path):
    graph, inputs, wanted = case
    loaded = plugbay.load(graph.SerializeToString())
    declared = {name: (str(x.dtype), ["b", *x.shape[1:]][: x.ndim]) for name, x in inputs.items()}
    for function in [loaded, plugbay.trace(loaded, declared, list(wanted))]:
        function.save(tmp_path / "saved.onnx")
        assert_close(reference(tmp_path / "saved.onnx", inputs), wanted)
        assert_close(plugbay.load(tmp_path / "saved.onnx").run(inputs), wanted)


def test_gradients_match_differences_of_onnx_runtimes_results(case):
    graph, inputs, wanted = case
    noise, loaded = Noise(2), plugbay.load(graph.SerializeToString())
    factors = [noise(*y.shape) for y in wanted.values()]
    tensors = {name: plugbay.tensor(x) for name, x in inputs.items()}
    floats = [name for name, x in inputs.items() if x.dtype == np.float32]
    with plugbay.Tape([tensors[name] for name in floats]) as tape:
        outputs = loaded(*tensors.values())
        outputs = outputs if len(wanted) > 1 else [outputs]
        total = sum((y * plugbay.tensor(it)).sum() for y, it in zip(outputs, factors, strict=True))
    gradients = tape.gradient(total, [tensors[name] for name in floats])
    for name, gradient in zip(floats, gradients, strict=True):
        step = noise(*inputs[name].shape) / 500
        ends = [reference(graph, inputs | {name: inputs[name] + way * step}) for way in (1, -1)]
        rise = sum(
            ((ends[0][y] - ends[1][y]) * it).sum() for y, it in zip(wanted, factors, strict=True)
        )
        assert (gradient.numpy() * step).sum() == pytest.approx(rise / 2, rel=0.01), name


def test_it_runs_in_16_bits(case, tmp_path):
    graph, inputs, wanted = case
    double = Typed(build_typed(tmp_path), tmp_path / "launches", "float16,bfloat16,float32")
    loaded = plugbay.load(graph.SerializeToString(), double.device(), precision="float16")
    assert_close(loaded.run(inputs), wanted, 1e-2)
    assert "float16" in str(double.launches())


@pytest.mark.parametrize("flags", [0, abi.FIXED_SHAPES])
def test_a_compiler_gets_standard_ops(case, compiler, flags):
    graph, inputs, wanted = case
    double = compiler(flags=flags)
    assert_close(double.load(graph).run(inputs), wanted)
    nodes = [each for part in double.parts for each in part.model.graph.node]
    assert {each.domain for each in nodes} == {""}
    # How many keys a decoder sees depends on its data, so that attention has no fixed shapes.
    is_compiled = not flags or "keys" not in wanted
    assert ("Softmax" in {each.op_type for each in nodes}) == is_compiled


def test_a_plugin_that_registers_an_op_keeps_it(tmp_path):
    """The double's op has one input, and gives its attribute."""
    library, source = tmp_path / "libown.so", ROOT / "tests/fixtures/c/resized.c"
    flags = ['-DOP_DOMAIN="com.microsoft"', '-DOP_NAME="GroupQueryAttention"', "-shared", "-fPIC"]
    include = ["-I", ROOT / "plugin-api/include"]
    subprocess.run(["gcc", *flags, *include, source, "-o", library], check=True)
    inputs = {"x": np.zeros(1, np.int64)}
    graph = model([own("GroupQueryAttention", "x", "y", value=5)], inputs, ["y"])
    runtime = plugbay.Runtime(plugins=[library], discover=False)
    assert plugbay.load(graph.SerializeToString(), runtime=runtime).run(inputs)["y"] == 5
