"""libplugbay, from the programs of tests/capi and from its example, under valgrind."""

import re
import socketserver
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import onnx_models as models
import out_of_tree
from cloud_servers import AWS_KEY_ID, AWS_SECRET, HOST
from command import ROOT, Plugbay, built
from embedding import PROGRAMS, declared, symbols, template
from typed_double import build_typed

DIGITS = ROOT / "examples/digits"
GROUPS = ["runtime", "files", "tensors", "models", "dlpack"]


@pytest.fixture(scope="module")
def programs(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    return {group: release.compile(PROGRAMS / f"{group}.c", folder) for group in GROUPS}


@pytest.fixture
def run(valgrind):
    return valgrind.using(QUEUE=str(built("libplugbay_fixture_queue.so")))


@pytest.mark.parametrize("group", ["runtime", "tensors", "dlpack"])
def test_a_group_of_functions(programs, run, group):
    run(programs[group])


def test_files(programs, run, plugbay):
    run.using(STORE=str(template(plugbay, "filesystem", "store")))(programs["files"])


def test_models(programs, run, tmp_path):
    inputs = {"x": ("f4", ["n", 2]), "scale": ("f4", [])}
    product = [models.node("Mul", "x scale", "y")]
    model = models.model(product, inputs, ["y"], {"scale": np.float32(3)})
    model.metadata_props.add(key="unit", value="metre\0s")
    models.save(model, tmp_path / "model.onnx")
    x = np.array([[1, 2], [3, 4]], "f4")
    np.savez(tmp_path / "inputs.npz", x=x)
    run.using(TYPED=str(build_typed(tmp_path)))(programs["models"])
    np.testing.assert_array_equal(np.load(tmp_path / "outputs.npz")["y"], 10 * x, strict=True)


def test_those_programs_call_every_function(programs):
    called = set().union(*(symbols(program, "undefined") for program in programs.values()))
    assert {function.name for function in declared()} - called == set()


@pytest.fixture(scope="module")
def process(release, tmp_path_factory):
    return release.compile(PROGRAMS / "process.c", tmp_path_factory.mktemp("process"))


def test_an_exit_handler_runs_a_model_and_writes_to_a_bucket(process, gcs, tmp_path):
    negation = models.model([models.node("Neg", "x", "y")], {"x": ("f4", [2])}, ["y"])
    path = models.save(negation, tmp_path / "model.onnx")
    assert Plugbay(process, tmp_path, gcs.variables())("exit", gcs / "log", path).stderr == ""
    assert gcs.get("log") == b"last"


class HangsUp(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.recv(4096)


def test_a_server_that_hangs_up_on_an_upload_does_not_kill_the_program(process, tmp_path):
    with socketserver.TCPServer((HOST, 0), HangsUp) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        program = Plugbay(process, tmp_path).using(
            AWS_ENDPOINT_URL=f"http://{HOST}:{server.server_address[1]}",
            AWS_ACCESS_KEY_ID=AWS_KEY_ID,
            AWS_SECRET_ACCESS_KEY=AWS_SECRET,
            AWS_REGION="us-east-1",
        )
        done = program.attempt("hangup", "s3://bucket/large")
        server.shutdown()
    assert (done.returncode, done.stderr) == (0, "")


# An argument that is good, by its name or else by its type. Handles have their own type's name.
GOOD = {
    "flags": "0",
    "stream": "0",
    "size": "4",
    "op": '"Abs"',
    "const char *": '"cpu"',
    "const char *const *": "NULL",
    "const void *": "zeros",
    "void *": "zeros",
    "const int64_t *": "(int64_t[]){1}",
    "const double *": "(double[]){1}",
    "const plugbay_tensor *const *": "(const plugbay_tensor *[]){tensor}",
    "PlugbayDType ": "(PlugbayDType)PLUGBAY_F32",
    "PlugbayInit ": "(PlugbayInit)(void (*)(void))abort",
    "plugbay_logger ": "(plugbay_logger)(void (*)(void))abort",
    "struct DLManagedTensor *": "&(DLManagedTensor){0}",
    "struct DLManagedTensorVersioned *": "&(DLManagedTensorVersioned){0}",
}
MAY_BE_NULL = {
    ("plugbay_set_logger", "user"),
    ("plugbay_runtime_new", "config"),
    ("plugbay_device_call", "attributes"),
    ("plugbay_plan_run", "cancellation"),
}


def good(kind, name):
    if handle := re.fullmatch(r"(?:const )?plugbay_(\w+) \*", kind):
        return handle[1]
    if kind in GOOD:
        return GOOD.get(name, GOOD[kind])
    return f"({kind.removesuffix('*')}[1]){{0}}" if kind.endswith("*") else GOOD.get(name, "1")


def calls_with_a_null(function):
    """Statements that give each pointer in turn as null, among good arguments."""
    for index, (kind, name) in enumerate(function.parameters):
        arguments = [good(*parameter) for parameter in function.parameters]
        is_pointer = kind.endswith("*") or kind in ("PlugbayInit ", "plugbay_logger ")
        if not is_pointer or arguments[index] == "NULL" or (function.name, name) in MAY_BE_NULL:
            continue
        arguments[index] = "NULL"
        call = f"{function.name}({', '.join(arguments)})"
        yield {
            "PlugbayError *": f'FAILS({call}, INVALID_ARGUMENT, "must not be null");',
            "PlugbayDType": f"CHECK(!{call}.bits);",
            "void": f"{call};",
        }.get(function.result, f"CHECK(!{call});")


def test_every_null_argument_is_refused_or_ignored(release, run, tmp_path):
    calls = [call for function in declared() for call in calls_with_a_null(function)]
    assert [f.name for f in declared() if not any(calls_with_a_null(f))] == ["plugbay_version"]
    (tmp_path / "calls.h").write_text("\n".join(calls) + "\n")
    run(release.compile(PROGRAMS / "nulls.c", tmp_path, f"-I{tmp_path}"), DIGITS / "model.onnx")


def test_valgrind_notices_a_handle_that_is_not_freed(release, run, tmp_path):
    source = tmp_path / "leak.cpp"
    source.write_text(
        "#include <plugbay_embed.h>\n"
        "int main() { plugbay_config *c; for (int i = 0; i < 9; i++) plugbay_config_new(&c); }"
    )
    done = run.attempt(release.compile(source, tmp_path))
    assert done.returncode == 99 and "definitely lost" in done.stderr


@pytest.fixture(scope="module")
def example(release, tmp_path_factory):
    project = out_of_tree.copy("embed-c", tmp_path_factory.mktemp("example"))
    make = Plugbay(Path("make"), project, release.variables())
    assert make("CFLAGS=-g -O2 -Werror").stderr == ""
    return project / "classify"


def test_the_example_classifies_digits_as_onnx_runtime_does(example, valgrind):
    said = valgrind(example, DIGITS / "model.onnx", DIGITS / "images.npy", "cpu:0").stdout
    scores = models.reference(DIGITS / "model.onnx", {"images": np.load(DIGITS / "images.npy")})
    best = [(row.argmax(), row.max()) for row in scores["probabilities"]]
    assert said.splitlines() == [f"row {i}: class {c} ({p:.2f})" for i, (c, p) in enumerate(best)]
    readme = (ROOT / "examples/embed-c/README.md").read_text()
    assert "\n".join(said.splitlines()[:2]) in readme


def test_the_example_reports_an_error_and_frees_everything(example, valgrind):
    assert "absent.npy" in valgrind.fails(example, DIGITS / "model.onnx", "absent.npy", "cpu")


def test_the_example_reads_gs_through_the_shipped_plugin(example, gs, tmp_path):
    for name in ("model.onnx", "images.npy"):
        gs.put(name, (DIGITS / name).read_bytes())
    said = Plugbay(example, tmp_path, gs.variables())(gs / "model.onnx", gs / "images.npy", "cpu")
    assert re.findall(r"class (\d)", said.stdout) == list("0123456789")


def test_the_program_in_the_docs_works(release, valgrind, tmp_path):
    (source,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs/embedding.md").read_text(), re.DOTALL)
    (tmp_path / "add.c").write_text(source)
    program = release.compile(tmp_path / "add.c", tmp_path)
    assert valgrind(program).stdout == "2 4 6\n"
    assert "libplugbay.so.1" in subprocess.check_output(["readelf", "-d", program], text=True)
