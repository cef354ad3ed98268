"""The cuda plugin runs whole models on the doubles, which prove nothing about hardware."""

import numpy as np
import pytest

import large_tensors
import onnx_models as models
import small_models
from cuda_double import complaints, take_report
from exported import export
from minilm import SENTENCES

ON_CUDA = ("--device", "cuda:0", "--strict")


def error_of(plugbay, case, *args):
    model = models.save(case.model, plugbay.folder / "model.onnx")
    return case.error(plugbay.run(model, case.inputs, *(args or ON_CUDA)).outputs)


def calls(plugbay):
    """What the doubles counted since this was last called."""
    counts = take_report(plugbay.folder / "cuda-report")
    assert not complaints(counts)
    return counts


@pytest.mark.parametrize("dtype", small_models.DTYPES)
@pytest.mark.parametrize("kind", small_models.KINDS)
def test_a_small_model_gives_onnx_runtimes_answer(on_doubles, kind, dtype):
    case = small_models.case(kind, dtype)
    assert error_of(on_doubles, case) <= case.tolerance
    counts = calls(on_doubles)
    assert counts["launches"] and counts["cublasLtMatmul"]


def test_the_second_device_runs_kernels_for_its_own_architecture(on_doubles):
    case = small_models.case("encoder", "f32")
    assert error_of(on_doubles, case, "--device", "cuda:1", "--strict") <= case.tolerance


def test_a_gpu_with_many_processors_gives_the_same_answer(on_doubles):
    for kind in small_models.KINDS:
        case = small_models.case(kind, "f32")
        assert error_of(on_doubles.using(CUDA_DOUBLE_PROCESSORS="132"), case) <= case.tolerance


@pytest.mark.parametrize("kind", small_models.KINDS)
def test_a_steady_run_neither_allocates_nor_waits_between_ops(on_doubles, kind):
    def one_more_run(layers):
        case = small_models.case(kind, "f32", layers)
        totals = []
        for repeat in (3, 4):
            error_of(on_doubles, case, *ON_CUDA, "--repeat", repeat)
            totals.append(calls(on_doubles))
        return totals[1] - totals[0]

    shallow, deep = one_more_run(1), one_more_run(3)
    assert deep["launches"] > shallow["launches"]
    # It waits for its output, and to learn whether an index was out of range.
    assert 1 <= deep["waits"] == shallow["waits"] <= 2
    costly = ["cuMemAlloc_v2", "cuMemFree_v2", "cuMemHostAlloc", "cuMemFreeHost"]
    costly += ["cuModuleLoadData", "cuStreamCreate", "cublasLtMatmulAlgoGetHeuristic"]
    costly += ["pageable uploads", "pageable downloads"]
    assert {name: deep[name] for name in costly if deep[name]} == {}


@pytest.mark.parametrize("kind", ["encoder", "cnn"])
def test_tf32_is_off_unless_asked_for(on_doubles, kind):
    case = small_models.case(kind, "f32")
    assert error_of(on_doubles, case) <= case.tolerance
    assert not calls(on_doubles)["TF32 products"]
    rounded = error_of(on_doubles, case, *ON_CUDA, "--option", "cuda.tf32=true")
    assert case.tolerance < rounded <= small_models.TOLERANCES["f16"]


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("kind", ["decoder", "cnn"])
def test_products_that_cublas_declines_are_still_right(on_doubles, kind, dtype):
    case = small_models.case(kind, dtype)
    declining = on_doubles.using(CUDA_DOUBLE_FAIL="cublasLtMatmulAlgoGetHeuristic:*")
    assert error_of(declining, case) <= case.tolerance
    assert not calls(on_doubles)["cublasLtMatmul"]


def assert_as_onnx_runtime(plugbay, model, inputs):
    outputs = plugbay.run(model, inputs, *ON_CUDA).outputs
    expected = models.reference(model, inputs)
    assert outputs.keys() == expected.keys()
    for name, output in outputs.items():
        bound = 2e-5 * abs(expected[name]).max()
        np.testing.assert_allclose(output, expected[name], 0, bound, False, strict=True)


@pytest.mark.slow
def test_minilm_runs_with_no_fallback(on_doubles, minilm):
    assert_as_onnx_runtime(on_doubles, minilm.model, minilm.inputs(SENTENCES))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "distilgpt2"])
def test_a_model_from_pytorch_runs_with_no_fallback(on_doubles, name):
    exported = export(name)
    for inputs in exported.samples():
        assert_as_onnx_runtime(on_doubles, exported.model, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("op", large_tensors.OPS)
def test_indexing_is_right_past_2_to_the_31(on_doubles, monkeypatch, op):
    # Each takes minutes on the doubles.
    monkeypatch.setattr("command.HANG", 3600)
    case = large_tensors.case(op, 1 << 31)
    roomy = on_doubles.using(CUDA_DOUBLE_MEMORY_MIB="16384")
    assert error_of(roomy, case) <= case.tolerance
