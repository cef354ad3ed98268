"""Every one of ONNX's own node cases passes through `plugbay run`, or is refused as listed."""

import copy
import dataclasses
import re

import numpy as np
import onnx
import pytest
import safetensors
from onnx import TensorProto, helper, numpy_helper

import node_cases
import onnx_models as models
import ops_page

DTYPES = {
    "BOOL": TensorProto.BOOL,
    "F16": TensorProto.FLOAT16,
    "BF16": TensorProto.BFLOAT16,
    "F32": TensorProto.FLOAT,
    "F64": TensorProto.DOUBLE,
    **{f"I{bits}": getattr(TensorProto, f"INT{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(TensorProto, f"UINT{bits}") for bits in (8, 16, 32, 64)},
}

CASES = node_cases.collect()
ENTRIES = node_cases.entries()
LISTED = {case.name: node_cases.listed(case, ENTRIES) for case in CASES}
PASSING = [case for case in CASES if not LISTED[case.name]]

# These spell LogSoftmax with a sum that rounds to 1, yet state the exact result. They give it only
# where the planner fuses them into a LogSoftmax.
ONLY_FUSED = r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?"
# This float16 graph is near enough only where the planner knows its types, and so rounds it once.
ONLY_WIDENED = "test_attention_4d_causal_fp16_expanded"
PORTABLE = [case for case in PASSING if not re.fullmatch(f"{ONLY_FUSED}|{ONLY_WIDENED}", case.name)]
PORTABLE_NAMES = {case.name for case in PORTABLE}


def sampled(cases):
    """Every third case, and the others under `--full`."""
    marks = [(), pytest.mark.slow, pytest.mark.slow]
    return [pytest.param(case, marks=marks[index % 3]) for index, case in enumerate(cases)]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def prepare(case, inputs, folder):
    """Writes a case's files, and gives the command that runs it."""
    onnx.save(case.model, folder / "model.onnx")
    args = ["run", "model.onnx", "--output", "out.safetensors"]
    for index, (declared, value) in enumerate(zip(case.model.graph.input, inputs, strict=True)):
        if declared.type.HasField("tensor_type"):
            onnx.save_tensor(numpy_helper.from_array(as_array(value)), folder / f"{index}.pb")
            args += ["--input", f"{declared.name}={index}.pb"]
    return args


def results(case, expected, folder):
    """Each output that was written, with the expected one, whose dtype and shape it has."""
    written = dict(safetensors.deserialize((folder / "out.safetensors").read_bytes()))
    for declared, value in zip(case.model.graph.output, expected, strict=True):
        want, tensor = as_array(value), written[declared.name]
        dtype = helper.tensor_dtype_to_np_dtype(DTYPES[tensor["dtype"]])
        got = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        yield got, want


def assert_outputs(case, expected, folder):
    assert_close(case, results(case, expected, folder))


def assert_close(case, pairs):
    for got, want in pairs:
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
        else:
            # These are the tolerances of ONNX's own runner, which allows bfloat16 two steps.
            rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
            got, want = got.astype(np.float64), want.astype(np.float64)
            np.testing.assert_allclose(got, want, rtol=rtol, atol=case.atol)


def test_enough_cases_are_held_to_their_stated_outputs():
    assert len(CASES) == len(LISTED) == 2228
    assert len(PASSING) >= 1966


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_node_case_passes_on_the_cpu_or_is_refused_as_listed(plugbay, tmp_path, case):
    kinds = {entry.kind for entry in LISTED[case.name]}
    for inputs, expected in case.data_sets:
        args = prepare(case, inputs, tmp_path)
        if kinds - {"random", "near"}:
            message = plugbay.fails(*args)
            assert any(entry.named in message for entry in LISTED[case.name]), message
            continue
        plugbay(*args)
        if "random" in kinds:
            assert list(results(case, expected, tmp_path))
        elif "near" in kinds:
            with pytest.raises(AssertionError, match="Not equal to tolerance"):
                assert_outputs(case, expected, tmp_path)
            doubled = dataclasses.replace(case, rtol=2 * case.rtol, atol=2 * case.atol)
            assert_outputs(doubled, expected, tmp_path)
        else:
            assert_outputs(case, expected, tmp_path)


@pytest.mark.filterwarnings("ignore::plugbay.FallbackWarning")
@pytest.mark.parametrize("case", PASSING, ids=lambda case: case.name)
def test_a_node_case_passes_in_warm_runs_and_replays(reruns, case):
    graph = case.model.graph
    devices = ["cpu", "deferred", *(["queue"] if case.name in PORTABLE_NAMES else [])]
    for inputs, expected in case.data_sets:
        given = {it.name: as_array(value) for it, value in zip(graph.input, inputs, strict=True)}
        for _, outputs in reruns(case.model, given, *devices):
            assert_close(case, zip(outputs.values(), map(as_array, expected), strict=True))


@pytest.mark.parametrize("device", ["queue", "toy"])
@pytest.mark.parametrize("case", sampled(PORTABLE), ids=lambda case: case.name)
def test_a_node_case_passes_by_decomposition_and_fallback(plugbay, tmp_path, devices, case, device):
    for inputs, expected in case.data_sets:
        plugbay(*prepare(case, inputs, tmp_path), *devices[device])
        assert_outputs(case, expected, tmp_path)


@pytest.mark.parametrize("ranks", [True, False], ids=["no sizes", "no ranks"])
@pytest.mark.parametrize("case", sampled(PORTABLE), ids=lambda case: case.name)
def test_a_node_case_passes_with_less_declared(plugbay, tmp_path, case, ranks):
    """Ops are then lowered for any sizes, or routed in the run as eager calls are."""
    case = copy.deepcopy(case)
    for declared in case.model.graph.input:
        for dim in declared.type.tensor_type.shape.dim:
            dim.Clear()
        if not ranks:
            declared.type.tensor_type.ClearField("shape")
    first = case.model.graph.node[0]
    for inputs, expected in case.data_sets:
        args = prepare(case, inputs, tmp_path)
        if (
            not ranks
            and first.op_type == "FlexAttention"
            and any(a.g.node for a in first.attribute)
        ):
            assert "needs to know the rank" in plugbay.fails(*args)
            continue
        plugbay(*args)
        assert_outputs(case, expected, tmp_path)


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.subject)
def test_an_entry_of_the_list_still_applies(plugbay, tmp_path, entry):
    assert entry.reason
    assert any(entry in entries for entries in LISTED.values())
    if entry.kind == "op":
        domain, _, op = entry.subject.rpartition(".")
        model = models.model([models.node(op, "", "y", domain=domain)], {}, ["y"])
        message = plugbay.fails("run", models.save(model, tmp_path / "model.onnx"))
        assert f"nor a loaded plugin has: {entry.subject};" in message


def test_the_page_of_ops_is_current(plugbay):
    committed = ops_page.PAGE.read_text().split(ops_page.MARKER)[1]
    assert committed == ops_page.generated(plugbay), "its marker gives the command"
