"""The cuda plugin avoids what cuBLAS's release notes say is wrong, which the double refuses."""

import numpy as np
import pytest

from cuda_double import complaints, take_report
from onnx_models import model, node, save


@pytest.fixture
def multiply(on_doubles):
    """Checks `a @ b + bias + residual` on a card and a version of cuBLASLt. Gives the counts."""

    def run(card, version, a, b, bias=None, residual=None, **settings):
        shapes = {"a": a, "b": b, "bias": bias, "residual": residual}
        random = np.random.default_rng(0)
        inputs = {k: random.integers(-3, 4, v).astype("f4") for k, v in shapes.items() if v}
        weights = {"bias": inputs.pop("bias")} if bias else {}
        nodes, expected = [node("MatMul", "a b", "0")], inputs["a"] @ inputs["b"]
        for name, addend in (weights | inputs).items():
            if name in ("bias", "residual"):
                nodes.append(node("Add", f"{len(nodes) - 1} {name}", str(len(nodes))))
                expected += addend
        output = str(len(nodes) - 1)
        path = save(model(nodes, inputs, [output], weights), on_doubles.folder / "model.onnx")
        settings |= {"DEVICES": card, "BLAS_VERSION": version}
        plugbay = on_doubles.using({f"CUDA_DOUBLE_{k}": str(v) for k, v in settings.items()})
        got = plugbay.run(path, inputs, "--device=cuda:0", "--strict").outputs[output]
        np.testing.assert_array_equal(got, expected)
        counts = take_report(on_doubles.folder / "cuda-report")
        assert not complaints(counts)
        return counts

    return run


@pytest.mark.parametrize(
    ("version", "k", "is_split"),
    [(130100, 193, False), (130100, 192, True), (120600, 193, True), (130800, 193, True)],
)
def test_a_split_that_does_not_divide_k_is_passed_over(multiply, version, k, is_split):
    counts = multiply(90, version, (4, k), (k, 8))
    assert counts["products by algorithm 66"] == 1 and counts["split products"] == is_split


@pytest.mark.parametrize(("version", "is_sound"), [(130100, False), (130300, True)])
def test_when_all_that_is_offered_is_faulty_another_kind_is_asked_for(multiply, version, is_sound):
    counts = multiply(100, version, (4, 8), (8, 8))
    assert counts["cublasLtMatmul"] == 1 and counts["products by algorithm 66"] == is_sound


@pytest.mark.parametrize("m", [1, 2])
@pytest.mark.parametrize("version", [120803, 120804])
def test_an_old_version_adds_no_bias_to_a_vector(multiply, version, m):
    counts = multiply(90, version, (m, 5), (5, 8), bias=(8,))
    assert counts["cublasLtMatmul"] == 1
    assert counts["products with a bias"] == (version == 120804 or m > 1)


@pytest.mark.parametrize(
    ("card", "version", "a", "calls"),
    [
        (120, 130100, (4, 5), 3),
        (120, 130100, (3, 4, 5), 1),
        (120, 130000, (4, 5), 1),
        (90, 130100, (4, 5), 1),
    ],
)
def test_a_batch_that_shares_a_matrix_goes_one_by_one(multiply, card, version, a, calls):
    assert multiply(card, version, a, (3, 5, 6))["cublasLtMatmul"] == calls


@pytest.mark.parametrize("call", ["Create", "MatmulAlgoGetHeuristic", "Matmul"])
def test_a_library_that_is_not_built_for_the_card_leaves_the_plain_kernel(multiply, call):
    arch_mismatch = 8
    counts = multiply(90, 130100, (4, 5), (5, 6), FAIL=f"cublasLt{call}:*", STATUS=arch_mismatch)
    assert counts[f"failed cublasLt{call}"] == counts["cuLaunchKernelEx"] == 1
