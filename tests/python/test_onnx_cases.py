"""ONNX's own node cases, for every op that docs/forms.md lists."""

import re
import warnings

import numpy as np
import onnx
import pytest
import safetensors
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from command import ROOT, built

DTYPES = {
    "BOOL": TensorProto.BOOL,
    "F16": TensorProto.FLOAT16,
    "BF16": TensorProto.BFLOAT16,
    "F32": TensorProto.FLOAT,
    "F64": TensorProto.DOUBLE,
    **{f"I{bits}": getattr(TensorProto, f"INT{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(TensorProto, f"UINT{bits}") for bits in (8, 16, 32, 64)},
}

# Cases that must be refused, and what the message must name. One that starts to pass fails here.
REFUSED = {
    r"test_maxpool_with_argmax_.*": "2 outputs",
    r"test_training_dropout.*": "training_mode",
}

# These spell LogSoftmax as Log(ReduceSum(Exp)), whose sum rounds to 1, yet expect the exact result.
# No evaluation of their nodes can give that, so they are held to ONNX's evaluation of the nodes.
UNATTAINABLE = r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?"

PRIMITIVES = "Copy,Add,Sub,Div,Exp,Max,ReduceMax,ReduceSum,MatMul,Gather,MaxPool"


def supported_cases():
    tables = (ROOT / "docs/forms.md").read_text().split("## Forms")[1]
    cells = [line.split("|")[1] for line in tables.splitlines() if line.startswith("| ")]
    ops = set(re.findall(r"[A-Z]\w+", " ".join(cells)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)

    def is_supported(model):
        values = [*model.graph.input, *model.graph.output]
        return (
            all(node.op_type in ops and node.domain == "" for node in model.graph.node)
            and all(value.type.tensor_type.elem_type in DTYPES.values() for value in values)
            and all(opset.version >= 7 for opset in model.opset_import if opset.domain == "")
        )

    return [case for case in cases if is_supported(case.model)]


CASES = supported_cases()


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def test_the_suite_has_cases_for_the_documented_ops():
    assert len(CASES) > 700
    assert all(any(re.fullmatch(name, case.name) for case in CASES) for name in REFUSED)


@pytest.mark.parametrize("device", ["cpu", "queue", "toy"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_node_case_gives_its_expected_outputs(plugbay, tmp_path, c_device, case, device):
    """On the other devices, each case is a mix of their kernels, decompositions and fallback."""
    graph, (inputs, expected) = case.model.graph, case.data_sets[0]
    onnx.save(case.model, tmp_path / "model.onnx")
    args = ["run", "model.onnx", "--output", "out.safetensors", "--device", device]
    if device == "toy":
        args += ["--plugin", c_device]
    if device == "queue":
        args += ["--plugin", built("libplugbay_fixture_queue.so")]
        args += ["--option", f"queue.kernels={PRIMITIVES}", "--option", "queue.delay_us=20"]
    for index, (declared, value) in enumerate(zip(graph.input, inputs, strict=True)):
        onnx.save_tensor(numpy_helper.from_array(as_array(value)), tmp_path / f"{index}.pb")
        args += ["--input", f"{declared.name}={index}.pb"]

    for name, cause in REFUSED.items():
        if re.fullmatch(name, case.name):
            assert cause in plugbay.fails(*args)
            return
    if re.fullmatch(UNATTAINABLE, case.name):
        feeds = {declared.name: value for declared, value in zip(graph.input, inputs, strict=True)}
        stated, expected = expected, ReferenceEvaluator(case.model).run(None, feeds)
        assert not np.allclose(expected[0], stated[0], rtol=case.rtol, atol=case.atol)
    plugbay(*args)
    written = dict(safetensors.deserialize((tmp_path / "out.safetensors").read_bytes()))
    for declared, value in zip(graph.output, expected, strict=True):
        want, tensor = as_array(value), written[declared.name]
        dtype = helper.tensor_dtype_to_np_dtype(DTYPES[tensor["dtype"]])
        got = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
        else:
            # These are the tolerances of ONNX's own runner, which allows bfloat16 two steps.
            rtol = max(case.rtol, 2**-6) if tensor["dtype"] == "BF16" else case.rtol
            got, want = got.astype(np.float64), want.astype(np.float64)
            np.testing.assert_allclose(got, want, rtol=rtol, atol=case.atol)
