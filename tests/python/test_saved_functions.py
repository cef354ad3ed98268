"""What a function saves passes ONNX's checker, and gives the same results in other runtimes."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from safetensors.numpy import load_file

import differentiate
import node_cases
import onnx_models as models
from minilm import SENTENCES


def checked(path):
    onnx.checker.check_model(path, full_check=True)
    return path


def test_each_computation_and_its_gradient_runs_in_onnx_runtime(tmp_path):
    assert differentiate.run("export", tmp_path) == ["done"]
    paths = sorted(tmp_path.glob("*.onnx"))
    assert len(paths) > 130
    for path in paths:
        values = load_file(path.with_suffix(".safetensors"))
        assert [(o.domain, o.version) for o in onnx.load(path).opset_import] == [("", 23)], (
            path.name
        )
        inputs = {name: array for name, array in values.items() if name.startswith("x")}
        for name, got in models.reference(checked(path), inputs).items():
            np.testing.assert_allclose(
                got, values[name], 1e-4, 1e-4, err_msg=path.name, strict=True
            )


def test_minilm_is_saved_again_and_traced(tmp_path, minilm):
    (tmp_path / "model.onnx").symlink_to(minilm.model)
    assert differentiate.run("retrace", tmp_path) == ["done"]
    inputs = minilm.inputs(SENTENCES)
    (want,) = models.reference(minilm.model, inputs).values()
    for name in ["copy.onnx", "traced.onnx"]:
        (got,) = models.reference(checked(tmp_path / name), inputs).values()
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5, strict=True)


def test_a_models_own_functions_are_saved(tmp_path):
    text = """graph (float[2] x) => (float[2] y) { y = local.Leak<slope = 0.5>(x) }
    function Leak<slope, top: float = 9.0>(a) => (b) {
        c = LeakyRelu<alpha: float = @slope>(a)
        d = Constant<value_float: float = @top>()
        b = Min(c, d)
    }"""
    assert differentiate.run(
        "retrace", differentiate.prepare(tmp_path, models.parse(text), {})
    ) == ["done"]
    for name in ["copy.onnx", "traced.onnx"]:
        (got,) = models.reference(checked(tmp_path / name), {"x": np.float32([-4, 20])}).values()
        assert got.tolist() == [-2, 9]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_trace_of_each_node_case_is_a_valid_model_with_its_outputs(tmp_path):
    entries, cases, wrong = node_cases.entries(), {}, {}
    for case in node_cases.collect():
        inputs, outputs = case.data_sets[0]
        plain = all(
            isinstance(a, np.ndarray | np.generic) and a.dtype.kind in "biuf"
            for a in [*inputs, *outputs]
        )
        # ONNX's checker cannot expand its own function for that op with the default axes.
        if (
            plain
            and "expanded" not in case.name
            and case.name != "test_mvn"
            and not node_cases.listed(case, entries)
        ):
            cases[differentiate.prepare(tmp_path / case.name, case.model, {})] = case
    for (folder, case), outcome in zip(
        cases.items(), differentiate.run("retrace", *cases), strict=True
    ):
        inputs, outputs = case.data_sets[0]
        feeds = {
            declared.name: np.asarray(a)
            for declared, a in zip(case.model.graph.input, inputs, strict=True)
        }
        try:
            assert outcome == "done", outcome
            checked(folder / "copy.onnx")
            evaluator = ReferenceEvaluator(str(checked(folder / "traced.onnx")))
            for got, want in zip(evaluator.run(None, feeds), outputs, strict=True):
                np.testing.assert_allclose(got, want, rtol=case.rtol, atol=case.atol)
        except Exception as error:
            wrong[case.name] = str(error)[:200]
    print(f"{len(cases) - len(wrong)} of {len(cases)} cases")
    assert not wrong, "\n".join(f"{name}: {cause}" for name, cause in wrong.items())
