"""examples/cuda-op, whose kernel reaches the cuda plugin's device through `cuda.v1`."""

import numpy as np
import pytest

import out_of_tree
from command import built
from onnx_models import model, node, save


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return out_of_tree.build("cuda-op", tmp_path_factory.mktemp("cuda-op"))


def gated(folder, inputs):
    nodes = [
        node("Neg", "x", "gate"),
        node("SwiGLU", "gate up", "gated", domain="com.example"),
        node("Add", "gated x", "y"),
    ]
    return save(model(nodes, inputs, ["y"]), folder / "gated.onnx")


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_its_kernel_runs_in_order_between_the_devices_own(on_doubles, library, device):
    x, up = np.random.default_rng(0).standard_normal((2, 7, 301), dtype=np.float32)
    inputs = {"x": x, "up": up}
    path = gated(on_doubles.folder, inputs)
    done = on_doubles.run(path, inputs, "--plugin", library, "--device", device, "--strict")
    np.testing.assert_allclose(done.outputs["y"], -x / (1 + np.exp(x)) * up + x, atol=2e-6)


def test_it_passes_plugbay_check(on_doubles, library):
    cuda = built("libplugbay_plugin_cuda.so")
    passed = out_of_tree.passed_cases(on_doubles, library, "--plugin", cuda)
    assert {"kernel/cuda/com.example.SwiGLU/examples"} <= set(passed), passed


def test_source_that_does_not_compile_gives_the_compilers_words(on_doubles, tmp_path):
    project = out_of_tree.copy("cuda-op", tmp_path)
    source = project / "src/swiglu.cu"
    source.write_text(source.read_text().replace("p.up[i]", "p.upp[i]"))
    library = out_of_tree.cargo_build(project, "--locked")
    path = gated(tmp_path, dict.fromkeys(["x", "up"], (np.float32, [3])))
    done = on_doubles.attempt("run", path, "--random-inputs", "--plugin", library, "--device=cuda")
    assert done.returncode == 1
    assert 'has no member "upp"' in done.stderr
