"""`plugbay check` on devices in a child process and on a server."""

import pytest

import store_double
from command import built
from out_of_tree import passed_cases
from servers import serving

# Of the cpu's kernels, those whose nodes differ most from their forms.
SOME = ["plugbay.Copy", "Add", "Gather", "NonZero", "QuantizeLinear", "ReduceMax", "Resize"]


@pytest.mark.parametrize("transport", ["child", "grpc"])
@pytest.mark.parametrize(
    ("device", "ops"), [("toy", []), ("cpu", SOME), pytest.param("cpu", [], marks=pytest.mark.slow)]
)
def test_a_device_passes_through_both_transports(plugbay, c_device, transport, device, ops):
    library = c_device if device == "toy" else built("libplugbay_plugin_cpu.so")
    kind = device if transport == "child" else "grpc"
    cases = [f"--case=kernel/{kind}/{op}" for op in ops] + ["--case=device"] * bool(ops)
    with serving(plugbay, "--plugin", c_device) as server:
        child, address = f"--isolated-plugin={library}", f"{server.address}/{device}:0"
        passed = passed_cases(plugbay, child if transport == "child" else address, *cases)
    print(len(passed), "passed")
    assert {f"device/{kind}/whole-model", f"kernel/{kind}/Gather/bad-data"} <= set(passed)


def test_a_report_has_no_token(plugbay):
    with serving(plugbay) as server:
        report = store_double.check(plugbay, f"{server.address}/absent:0", "--junit", "junit.xml")
    (failure,) = store_double.failures(report).values()
    assert "no device absent:0" in failure["happened"] and '"${DEVICE:?}"' in failure["rerun"]
    assert server.token not in str(report) + (plugbay.folder / "junit.xml").read_text()
