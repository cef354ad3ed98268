"""`plugbay check` on devices and kernels: sound ones pass, and each planted fault is caught."""

import json
import subprocess

import pytest

from command import ROOT, built

SOURCES = sorted((ROOT / "tests/fixtures/flawed_device").glob("*.c"))
SYNCHRONOUS, STREAMS = 0, 1

# The fault, the device that has it, the case that is meant to catch it, and words of its failure.
DEVICE_FAULTS = [
    ("lists-nothing", SYNCHRONOUS, "list", "added no device"),
    ("opens-once", SYNCHRONOUS, "open-twice", "open flawed:0"),
    ("extension-by-prefix", SYNCHRONOUS, "unknown-extension", "host.v1000"),
    ("misaligned", SYNCHRONOUS, "host-memory-alignment", "64-byte alignment"),
    ("adopt-writes", SYNCHRONOUS, "host-memory-adopt", "adopted"),
    ("exhaustion-is-internal", SYNCHRONOUS, "exhaustion-impossible-size", "INTERNAL"),
    ("size-cut-to-32-bits", SYNCHRONOUS, "exhaustion-impossible-size", "allocate succeeded"),
    ("stays-exhausted", SYNCHRONOUS, "exhaustion-and-recovery", "room for 0"),
    ("write-rounds-its-offset", SYNCHRONOUS, "write-odd-offsets", "at offset 1"),
    ("read-rounds-its-length", STREAMS, "read-odd-offsets", "a read of 1 bytes"),
    ("length-cut-to-20-bits", SYNCHRONOUS, "large-transfers", "bytes differ"),
    ("copy-ignores-source-offset", STREAMS, "copy-odd-offsets", "from offset 1"),
    ("peer-copy-does-nothing", SYNCHRONOUS, "copy-from-another-instance", "a copy of"),
    ("shared-bounce-buffer", SYNCHRONOUS, "concurrent-transfers", "other threads"),
    ("short-writes-jump-the-queue", STREAMS, "stream-order", "queued before it"),
    ("poll-is-always-complete", STREAMS, "event-poll", "before a complete event"),
    ("stream-wait-does-nothing", STREAMS, "stream-wait", "another stream wrote"),
    ("timer-in-milliseconds", STREAMS, "event-timers", "read as nanoseconds"),
    ("deallocate-leaks", SYNCHRONOUS, "leaks-memory", "more bytes"),
    ("close-leaks-a-file", SYNCHRONOUS, "leaks-instances", "more open files"),
    ("pinned-memory-leaks", STREAMS, "leaks-pinned-memory", "more bytes"),
    ("stream-leaks-its-thread", STREAMS, "leaks-streams", "more threads"),
    ("events-leak", STREAMS, "leaks-events", "more bytes"),
    ("bad-index-is-silent", STREAMS, "late-failure", "read with no error"),
]
KERNEL_FAULTS = [
    ("misspelt-op", SYNCHRONOUS, "SoftMax/is-used", "there is no op SoftMax"),
    ("unknown-form", SYNCHRONOUS, "Add/is-used", "[7]"),
    ("supports-nothing", SYNCHRONOUS, "Add/is-used", "too many axes"),
    ("supports-fails", SYNCHRONOUS, "Add/is-used", "UNIMPLEMENTED"),
    ("copy-is-not-strided", SYNCHRONOUS, "plugbay.Copy/is-used", "follow strides"),
    ("writes-whole-vectors", SYNCHRONOUS, "Exp/shapes", "past its end"),
    ("skips-the-tail", STREAMS, "Exp/shapes", "it was not written"),
    ("grid-too-small", SYNCHRONOUS, "Exp/shapes", "it was not written"),
    ("imprecise", SYNCHRONOUS, "Exp/shapes", "±"),
    ("overwrites-its-input", STREAMS, "Exp/shapes", "input 0 to be left as it was"),
    ("ignores-the-stream", STREAMS, "Exp/shapes", "output 0 at"),
    ("keeps-a-lent-shape", STREAMS, "Exp/shapes", "it was not written"),
    ("bfloat16-truncates", SYNCHRONOUS, "Cast/shapes", "bfloat16"),
    ("adds-to-its-output", SYNCHRONOUS, "MatMul/shapes", "it is NaN"),
    ("overruns-its-scratch", STREAMS, "ReduceSum/shapes", "got from allocate"),
    ("assumes-aligned-offsets", SYNCHRONOUS, "Add/offsets", "before its offset"),
    ("drops-negative-strides", SYNCHRONOUS, "Add/strides", "-1]"),
    ("copy-writes-densely", SYNCHRONOUS, "plugbay.Copy/strides", "with strides"),
    ("writes-channels-first", SYNCHRONOUS, "Add/channels-last", "output 0 at"),
    ("no-zero-strides", SYNCHRONOUS, "Add/broadcasts", "with strides [0]"),
    ("nothing-for-empty-input", SYNCHRONOUS, "ReduceSum/empty-inputs", "it was not written"),
    ("max-drops-nan", SYNCHRONOUS, "Max/edge-values", "to be NaN"),
    ("softmax-overflows", SYNCHRONOUS, "Softmax/edge-values", "it is NaN"),
    ("divides-as-doubles", SYNCHRONOUS, "Div/edge-values", "int64"),
    ("no-negative-indices", SYNCHRONOUS, "Gather/edge-values", "fault word to stay 0"),
    ("unguarded-winograd", SYNCHRONOUS, "Conv/uneven-values", "constant input 1"),
    ("product-in-pairs", SYNCHRONOUS, "MatMul/uneven-values", "±"),
    ("sums-in-float16s-range", SYNCHRONOUS, "ReduceSum/uneven-values", "it is inf"),
    ("softmax-cuts-its-tail", SYNCHRONOUS, "Softmax/uneven-values", "it is 0.0"),
    ("sigmoid-by-tanh", SYNCHRONOUS, "Sigmoid/uneven-values", "±"),
    ("sine-with-a-short-pi", SYNCHRONOUS, "Sin/uneven-values", "±"),
    ("index-cut-to-32-bits", STREAMS, "Gather/bad-data", "4294967297"),
    ("division-by-zero-is-silent", STREAMS, "Div/bad-data", "nothing was reported"),
    ("unsafe-in-place", SYNCHRONOUS, "Add/in-place", "input 1 in place"),
    ("packs-too-few-weights", STREAMS, "MatMul/constants", "constant input 1"),
    ("static-scratch", SYNCHRONOUS, "ReduceSum/concurrent-calls", "output 0 at"),
    ("ignores-an-attribute", SYNCHRONOUS, "com.example.Scale/examples", "factor = 0.1"),
]
OP_FAULTS = [
    ("no-examples", SYNCHRONOUS, "examples", "OpSpec::examples"),
    ("examples-are-not-json", SYNCHRONOUS, "examples", "line 1 column 3"),
    ("infers-a-scalar", SYNCHRONOUS, "examples", "the shape function gave float32[]"),
]
FAULTS = [
    pytest.param(fault, streams, f"{group}/{case}", words, id=fault)
    for group, faults in [
        ("device/flawed", DEVICE_FAULTS),
        ("kernel/flawed", KERNEL_FAULTS),
        ("kernel/com.example.Scale", OP_FAULTS),
    ]
    for fault, streams, case, words in faults
]


def compiled(folder, *args):
    library, include = folder / "libdouble.so", f"-I{ROOT / 'plugin-api/include'}"
    flags = ["-std=gnu2x", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread", include]
    subprocess.run(["gcc", *flags, *args, "-o", library, "-lm"], check=True)
    return library


def flawed(folder, fault, streams, *args):
    return compiled(folder, *SOURCES, f'-DFAULT="{fault}"', f"-DSTREAMS={streams}", *args)


def check(plugbay, *args):
    done = plugbay.attempt("check", *args, "--json")
    report = json.loads(done.stdout)
    assert done.returncode == (1 if report["failed"] or not report["passed"] else 0), done.stderr
    return report


def having(report, status):
    return {case["name"]: case for case in report["cases"] if case["status"] == status}


@pytest.mark.parametrize(("fault", "streams", "case", "words"), FAULTS)
def test_a_planted_fault_is_caught_by_the_case_meant_for_it(
    plugbay, tmp_path, fault, streams, case, words
):
    report = check(plugbay, flawed(tmp_path, fault, streams), "--case", case)
    failure = having(report, "failed")[case]
    assert words in f"{failure['expected']}\n{failure['happened']}", failure


@pytest.mark.parametrize("streams", [SYNCHRONOUS, STREAMS], ids=["synchronous", "streams"])
def test_the_same_source_with_no_fault_passes_those_cases_and_the_rest(plugbay, tmp_path, streams):
    report = check(plugbay, flawed(tmp_path, "", streams))
    assert having(report, "failed") == {}
    meant = {fault.values[2] for fault in FAULTS if fault.values[1] <= streams}
    assert meant - having(report, "passed").keys() == {"kernel/flawed/SoftMax/is-used"}

    unchecked, falling, heading, *kernels = report["advice"]
    assert "com.example.Scale kernel for flawed was not checked on bfloat16" in unchecked
    ops = falling.rstrip(".").split(": ")[1].split(", ")
    # Relu has no kernel, but is written with Max. Div has one, but not for float32.
    assert {"Div", "Mul", "Tanh"} <= set(ops)
    assert not {"Add", "Relu", "Softmax", "Transpose"} & set(ops)
    assert heading == "The kernels that would help most:"
    first, needing = kernels[0].split(", needed by ")
    assert first.strip() == "Mul"
    assert {"Gelu", "Mul", "Neg"} <= set(needing.split(", "))


def test_a_kind_with_no_device_is_skipped_with_its_reason(plugbay, tmp_path):
    library = flawed(tmp_path, "no-driver", SYNCHRONOUS)
    report = check(plugbay, library, "--case", "device", "--case", "kernel/flawed/Exp")
    assert report["skipped"] == len(report["cases"]) > 20
    assert all("the driver is not installed" in case["reason"] for case in report["cases"])


def test_kernels_that_name_host_v1_run_once_their_stream_is_idle(plugbay, tmp_path):
    library = flawed(tmp_path, "", STREAMS, '-DNATIVE="host.v1"')
    report = check(plugbay, library, "--case", "kernel")
    assert having(report, "failed") == having(report, "skipped") == {}


def test_a_native_interface_that_the_device_lacks_is_reported(plugbay, tmp_path):
    library = flawed(tmp_path, "", SYNCHRONOUS, '-DNATIVE="cuda.v1"')
    (case,) = check(plugbay, library, "--case", "kernel/flawed/Exp/is-used")["cases"]
    assert "to publish the native interface cuda.v1" in case["expected"]


@pytest.mark.parametrize(("error", "status"), [(0, "passed"), (1, "failed")])
def test_kernels_for_other_plugins_devices_are_checked_there(plugbay, tmp_path, error, status):
    source = ROOT / "tests/fixtures/c/negate.c"
    library = compiled(tmp_path, source, '-DNAME="negate"', f"-DMARK={error}")
    alone = check(plugbay, library)
    assert "kernel/cpu/Neg/shapes" in having(alone, status)
    assert "--plugin" in having(alone, "skipped")["kernel/queue/Neg/shapes"]["reason"]
    both = check(plugbay, library, "--plugin", built("libplugbay_fixture_queue.so"))
    # Its first kernel for that device names an interface that is not there, and its second works.
    assert "host.v1" in having(both, "skipped")["kernel/queue/Neg/shapes"]["reason"]
    assert "kernel/queue/Neg.2/shapes" in having(both, status)


def test_a_plugin_that_takes_the_cpus_place_is_not_its_own_reference(plugbay, tmp_path):
    library = flawed(tmp_path, "imprecise", SYNCHRONOUS, '-DKIND="cpu"')
    report = check(plugbay, library, "--case", "kernel/cpu/Exp/shapes")
    assert "±" in having(report, "failed")["kernel/cpu/Exp/shapes"]["expected"]


def test_the_cpu_plugin_passes_with_every_kernel_checked(plugbay):
    report = check(plugbay, built("libplugbay_plugin_cpu.so"))
    assert having(report, "failed") == {}
    # An ordering's bool output cannot take the place of its numbers.
    assert {name for name in having(report, "skipped") if name.startswith("kernel/")} == {
        f"kernel/cpu/{op}/in-place" for op in ["Less", "Greater", "LessOrEqual", "GreaterOrEqual"]
    }
    assert len([name for name in having(report, "passed") if name.endswith("/shapes")]) > 50
    assert "with no fallback" in report["advice"][0]


def test_the_queue_double_passes_and_sees_the_checker_break_no_rule(plugbay, tmp_path):
    journal = tmp_path / "journal"
    options = ["kernels=all", f"memory={64 << 20}", "delay_us=20", f"journal={journal}"]
    options = [word for option in options for word in ("--option", f"queue.{option}")]
    report = check(plugbay, built("libplugbay_fixture_queue.so"), *options)
    assert having(report, "failed") == {}
    passed = having(report, "passed")
    for case in ["exhaustion-and-recovery", "copy-from-another-device", "late-failure"]:
        assert f"device/queue/{case}" in passed
    assert "kernel/queue/MaxPool/shapes" in passed
    assert [line for line in journal.read_text().splitlines() if "violation" in line] == []


def deferring(deferred, flaw=""):
    options = {"cpu": built("libplugbay_plugin_cpu.so"), "flaw": flaw}
    return [deferred, *(f"--option=deferred.{key}={value}" for key, value in options.items())]


RECORDING = [
    "device/{}/record-beside-other-work",
    "device/{}/record-from-threads",
    "device/{}/replay-a-model",
    "kernel/{}/Add/replays",
    "kernel/{}/Gather/replays",
]


@pytest.mark.parametrize("kind", ["deferred", "queue"])
def test_a_device_that_records_soundly_passes_those_cases(plugbay, deferred, kind):
    queue = ["--option=queue.kernels=all", "--option=queue.record=on", "--option=queue.delay_us=0"]
    args = (
        [built("libplugbay_fixture_queue.so"), *queue] if kind == "queue" else deferring(deferred)
    )
    cases = {case.format(kind) for case in RECORDING}
    report = check(plugbay, *args, *(f"--case={case}" for case in cases))
    assert having(report, "passed").keys() == cases


@pytest.mark.parametrize(
    ("flaw", "case", "words"),
    [
        ("lacks-destroy", RECORDING[0], "to have destroy"),
        ("replays-out-of-turn", RECORDING[2], "the result of its own input"),
        ("replays-out-of-turn", RECORDING[3], "on a replay"),
        ("runs-while-recording", RECORDING[3], "to have no effect"),
        ("keeps-values", RECORDING[3], "on a replay"),
    ],
)
def test_a_planted_fault_of_recording_is_caught(plugbay, deferred, flaw, case, words):
    case = case.format("deferred")
    failure = having(check(plugbay, *deferring(deferred, flaw), "--case", case), "failed")[case]
    assert words in f"{failure['expected']}\n{failure['happened']}", failure
