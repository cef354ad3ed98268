"""When the doubles of NVIDIA's libraries fail, the cuda plugin gives an error and leaks nothing."""

import re

import numpy as np
import pytest

import onnx_models as models
from command import built
from cuda_double import complaints, take_report, wheel
from small_models import Graph

# If one of these fails there is nothing more to try, so what it was for stays.
RELEASES = re.compile("Destroy|Free|Release|Unload|PushCurrent|PopCurrent")


@pytest.fixture
def run(on_doubles, tmp_path):
    """Runs a kernel that can meet bad data and a product, with settings for the doubles.

    Gives the error, or None after a right answer, and the doubles' counts.
    """
    g = Graph(np.float32, np.float32)
    rows = g("Gather", g.weight(9, 8), g.input("ids", np.array([3, 0, 8])))
    model = g.model(g("Add", g("MatMul", rows, g.weight(8, 6)), g.weight(6)))
    expected = models.reference(model, g.inputs)["y"]
    models.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **g.inputs)
    output = tmp_path / "out.npz"

    def attempt(**settings):
        output.unlink(missing_ok=True)
        plugbay = on_doubles.using({f"CUDA_DOUBLE_{key}": v for key, v in settings.items()})
        files = ("m.onnx", "--input", "in.npz", "--output", output)
        done = plugbay.attempt("run", *files, "--device", "cuda:0", "--strict")
        assert done.returncode in (0, 1) and "panicked" not in done.stderr, (settings, done.stderr)
        counts = take_report(tmp_path / "cuda-report")
        assert not counts["misuses"], (settings, done.stderr)
        if done.returncode:
            assert not output.exists()
            return done.stderr.splitlines()[-1], counts
        np.testing.assert_allclose(np.load(output)["y"], expected, 0, 1e-6, err_msg=str(settings))
        return None, counts

    return attempt


def every_call(run):
    error, counts = run()
    assert error is None and not complaints(counts)
    return [
        (function, f"{function}:{number}")
        for function, total in counts.items()
        if function.startswith("cu")
        for number in range(1, total + 1)
    ]


def test_a_failure_at_any_call_is_an_error_that_names_it_or_is_overcome(run):
    errors = set()
    calls = every_call(run)
    # A stream that cannot be waited for as it closes keeps whatever its work may be using.
    closing = [dict(calls)[f"cuEvent{step}"] for step in ("Create", "Record", "Synchronize")]
    for function, call in calls:
        error, counts = run(FAIL=call)
        assert counts[f"failed {function}"] == 1, call
        assert RELEASES.search(function) or call in closing or not complaints(counts), call
        if error:
            assert function in error or "out of memory" in error, (call, error)
            errors.add(function)
    assert errors >= {"cuInit", "cuLaunchKernelEx", "cublasLtMatmul", "cuMemcpyDtoHAsync_v2"}


def test_losing_the_device_at_any_call_is_an_error_unless_the_result_has_arrived(run):
    errors = set()
    for function, call in every_call(run):
        error, counts = run(LOSE=call)
        assert not complaints(counts), call
        if error:
            assert re.search("ECC_UNCORRECTABLE|CUBLAS_STATUS", error), (call, error)
            errors.add(function)
    assert errors >= {"cuMemAlloc_v2", "cuLaunchKernelEx", "cublasLtMatmul", "cuEventSynchronize"}


@pytest.mark.parametrize(
    "name", ["CONTAINED", "TENSOR_MEMORY_LEAK", "MPS_CLIENT_TERMINATED", "EXTERNAL_DEVICE"]
)
def test_an_error_that_outlasts_its_call_makes_the_device_lost(run, name):
    header = (wheel("nvidia-cuda-runtime", "include") / "cuda.h").read_text()
    status = re.search(rf"CUDA_ERROR_{name} += (\d+)", header)[1]
    assert "cuda:0 is lost" in run(LOSE="cuLaunchKernelEx:1", STATUS=status)[0]


def test_a_forked_child_is_told_to_use_spawn(on_doubles, python):
    code = f"""
import os, plugbay as pb
plugin = {str(built("libplugbay_plugin_cuda.so"))!r}
def gpu():
    return pb.Runtime(plugins=[plugin], discover=False).device("cuda")
x = pb.tensor([1.0], device=gpu())
if os.fork() == 0:
    for use in (x.tolist, gpu):
        try:
            use()
        except Exception as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
print(x.tolist())
del x
"""
    inherited, opened, parent = python.using(on_doubles.variables)("-c", code).stdout.splitlines()
    assert "`spawn`" in inherited and "`spawn`" in opened and parent == "[1.0]"


def test_running_out_of_memory_is_an_error_with_the_size(on_doubles, tmp_path):
    inputs = {"column": ("f4", [8192, 1]), "row": ("f4", [8192])}
    model = models.model([models.node("Mul", "column row", "y")], inputs, ["y"])
    models.save(model, tmp_path / "m.onnx")
    small = on_doubles.using(CUDA_DOUBLE_MEMORY_MIB="128")
    error = small.fails("run", "m.onnx", "--random-inputs", "--device", "cuda:0")
    assert "cuda:0" in error and "out of memory" in error and "256" in error


def test_an_index_out_of_range_is_an_error_and_no_access(on_doubles, tmp_path):
    g = Graph(np.float32, np.float32)
    rows = g("Gather", g.weight(9, 8), g.input("ids", np.array([3, 9, 1 << 40])))
    models.save(g.model(g("Relu", rows)), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **g.inputs)
    error = on_doubles.fails("run", "m.onnx", "--input", "in.npz", "--device", "cuda:0", "--strict")
    assert "Gather" in error and "range" in error
