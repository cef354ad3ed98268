"""What `plugbay new` writes builds, passes the check, installs, works and uninstalls."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from command import RELEASE, ROOT, Plugbay, built
from onnx_models import reference
from out_of_tree import TEMPLATES

DIGITS = ROOT / "examples/digits"


@pytest.fixture
def alone(tmp_path, tmp_path_factory, monkeypatch):
    """A copy of the executable, in an empty folder that lies inside a Cargo workspace."""
    (tmp_path / "Cargo.toml").write_text('[workspace]\nresolver = "3"\n')
    (tmp_path / "empty folder").mkdir()
    # Cargo has its toolchain, but no network and nothing that was ever downloaded.
    monkeypatch.setenv("RUSTUP_HOME", os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup")))
    monkeypatch.setenv("CARGO_HOME", str(tmp_path / "cargo"))
    monkeypatch.setenv("CARGO_NET_OFFLINE", "true")
    monkeypatch.setenv("CARGO_BUILD_BUILD_DIR", str(RELEASE.parent))
    monkeypatch.delenv("CARGO_TARGET_DIR", raising=False)
    executable = shutil.copy(built("plugbay"), tmp_path_factory.mktemp("bin"))
    return Plugbay(Path(executable), tmp_path / "empty folder")


def use_device(plugbay, name):
    inputs = {"images": np.load(DIGITS / "images.npy")}
    model, device = DIGITS / "model.onnx", ("--device", f"{name}:0")
    outcome = plugbay.run(model, inputs, *device, "--explain")
    for key, expected in reference(model, inputs).items():
        np.testing.assert_allclose(outcome.outputs[key], expected, atol=1e-5)
    assert "kernel" in {node["route"] for node in outcome.report["nodes"]}


def use_compiler(plugbay, name):
    inputs = {"images": np.load(DIGITS / "images.npy")}
    model, device = DIGITS / "model.onnx", ("--device", f"{name}:0")
    plugbay = plugbay.using(PLUGBAY_CACHE=str(plugbay.folder / "cache"))
    for how in ["compiled part 1", "loaded part 1"]:
        outcome = plugbay.run(model, inputs, *device, "--explain", "-vv")
        assert how in outcome.stderr
        for key, expected in reference(model, inputs).items():
            np.testing.assert_allclose(outcome.outputs[key], expected, atol=1e-5)
        routes = {node["op"]: node["route"] for node in outcome.report["nodes"]}
        assert (routes["Relu"], routes["Softmax"]) == ("compiled", "fallback")


def use_filesystem(plugbay, name):
    plugbay("fs", "cp", "-r", DIGITS, f"{name}:///digits")
    plugbay("fs", "mv", f"{name}://digits/README.md", f"{name}:///a b.md")
    assert plugbay("fs", "cat", f"{name}:///a b.md").stdout == (DIGITS / "README.md").read_text()
    images = ("--input", f"{name}:///digits/images.npy")
    outputs = plugbay.run(f"{name}:///digits/model.onnx", {}, *images).outputs
    assert outputs["digit"].tolist() == list(range(10))
    assert "`..`" in plugbay.fails("fs", "stat", f"{name}:///../uploads")
    assert plugbay("fs", "ls", f"{name}:///", "--option", f"{name}.root=other").stdout == ""

    plugbay("fs", "rm", "-r", f"{name}:///digits", f"{name}:///a b.md")
    store = plugbay.folder / "home/data/plugbay/stores" / name
    assert sorted(path.name for path in store.rglob("*")) == ["files", "uploads"]


def use_op(plugbay, name):
    subprocess.run([sys.executable, f"{name}/model.py"], cwd=plugbay.folder, check=True)
    x, y = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    z = plugbay.run("model.onnx", {"x": x, "y": y}, "--strict").outputs["z"]
    np.testing.assert_array_equal(z, 2 * x + y, strict=True)


USES = {"device": use_device, "compiler": use_compiler, "filesystem": use_filesystem, "op": use_op}


@pytest.mark.parametrize(("kind", "lang", "name"), TEMPLATES)
def test_a_template_works_from_start_to_end(alone, kind, lang, name):
    said = alone("new", kind, name, "--lang", lang).stdout
    project = alone.folder / name
    _, build, check, _ = (line.split() for line in said.splitlines() if line.startswith("    "))
    assert " ".join(check) in (project / "README.md").read_text()
    assert (project / ".gitignore").exists()
    for file in filter(Path.is_file, project.rglob("*")):
        assert str(ROOT) not in file.read_text() and "@NAME@" not in file.read_text()

    library = project / check[-1]
    done = subprocess.run(build, cwd=project, capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr

    done = alone.attempt("check", library)
    assert done.returncode == 0, done.stdout + done.stderr

    offer = {"filesystem": f"{name}://", "op": f"{name}.ScaledAdd"}.get(kind, f"{name}:0")
    assert offer in alone("install", name).stdout
    library.unlink()
    USES[kind](alone, name)

    alone("uninstall", name)
    assert {plugin["name"] for plugin in alone.json("plugins")} == {"cpu", "posix"}


@pytest.mark.parametrize(("lang", "part", "copy"), [("rust", "src", "src"), ("c", "include", "")])
def test_the_carried_api_is_the_repositorys(plugbay, tmp_path, lang, part, copy):
    def tree(root):
        return {file.relative_to(root): file.read_bytes() for file in root.rglob("*.*")}

    plugbay("new", "op", "x", "--lang", lang)
    assert tree(tmp_path / "x/plugbay-api" / copy) == tree(ROOT / "plugin-api" / part)


@pytest.mark.slow
def test_after_cargo_install(installed, alone):
    plugbay = Plugbay(installed, alone.folder)
    plugbay("new", "device", "npu")
    assert "npu:0" in plugbay("install", "npu").stdout


@pytest.mark.parametrize("name", ["", "Npu", "9lives", "a b", "a.b", "a/b", "..", "é", "x" * 65])
def test_a_bad_name_is_refused_with_the_rule(plugbay, tmp_path, name):
    assert "lower-case letters" in plugbay.fails("new", "device", name, status=2)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["cpu", "file", "posix", "plugbay", "https"])
def test_a_reserved_name_is_refused_with_another(plugbay, tmp_path, name):
    assert f"my-{name}" in plugbay.fails("new", "filesystem", name, status=2)
    assert not any(tmp_path.iterdir())


def test_what_already_has_the_name_is_left_alone(plugbay, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/notes").write_text("mine")
    (tmp_path / "link").symlink_to("nowhere")
    for name in ["folder", "link"]:
        assert "already exists; choose another name" in plugbay.fails("new", "op", name)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["folder", "link", "notes"]


def test_a_project_that_cannot_be_written_whole_is_removed(plugbay, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    assert "cannot write ./x" in plugbay.fails("new", "op", "x", preexec_fn=limit_file_size)
    assert not any(tmp_path.iterdir())


def edited(plugbay, kind, old, new):
    """The library of a C template named `mine`, built after one change to its source."""
    plugbay("new", kind, "mine", "--lang", "c")
    project = plugbay.folder / "mine"
    (source,) = (path for path in project.glob("*.c") if old in path.read_text())
    source.write_text(source.read_text().replace(old, new))
    subprocess.run(["make", "-C", project], check=True, capture_output=True)
    (library,) = project.glob("*.so")
    return library


def test_an_op_whose_kernel_never_ran_does_not_pass_the_check(alone):
    done = alone.attempt("check", edited(alone, "op", '"cpu"', '"cpu0"'))
    assert (done.returncode, "cpu0" in done.stdout) == (1, True)


def test_a_scheme_that_cannot_list_passes_the_check_and_is_left_clean(alone):
    alone("check", edited(alone, "filesystem", "PLUGBAY_FS_LIST ", "0 "))
    assert not list(alone.folder.rglob("plugbay-check-*"))
