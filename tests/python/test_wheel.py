"""The package as pip builds and installs it, in new environments outside the checkout."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from command import RELEASE, ROOT, Plugbay
from minilm import SENTENCES
from onnx_models import reference
from out_of_tree import TEMPLATES

PINS = str(ROOT / "tests/requirements.txt")
BINARIES = {"plugbay", "_native.abi3.so"} | {
    f"libplugbay_plugin_{name}.so" for name in ("cuda", "gcs", "grpc", "object_store", "openvino")
}


def run(*command, folder, build=RELEASE.parent, **variables):
    """Runs a build tool. Cargo reuses what is in `build`, but leaves its products in `folder`,
    where no other test is running them."""
    variables |= {
        "CARGO_BUILD_BUILD_DIR": str(build),
        "CARGO_TARGET_DIR": f"{folder}/target",
        # For maturin, in builds that are not isolated.
        "PATH": f"{os.environ['PATH']}:{Path(sys.executable).parent}",
    }
    environment = {**os.environ, **variables}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*args, python=sys.executable, **options):
    run(sys.executable, "-m", "pip", "--python", python, *args, **options)


def environment_with(folder, requirement, **options):
    """The `bin` folder of a new virtual environment."""
    run(sys.executable, "-m", "venv", "--without-pip", "env", folder=folder)
    python = folder / "env/bin/python"
    pip("install", "--no-compile", "-c", PINS, requirement, folder=folder, python=python, **options)
    return python.parent


def runners(bin_folder, folder):
    """An environment's interpreter and its `plugbay` command."""
    return [Plugbay(bin_folder / it, folder, {"PYTHONPATH": None}) for it in ("python", "plugbay")]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "--no-build-isolation", ROOT, folder=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    return environment_with(tmp_path_factory.mktemp("a user's folder"), f"{wheel}[fsspec]")


def runs_minilm_from_a_bucket(bin_folder, folder, minilm, gs):
    gs.put("model.onnx", minilm.model.read_bytes())
    python, plugbay = (it.using(gs.variables()) for it in runners(bin_folder, folder))
    inputs = minilm.inputs(SENTENCES[:3])
    by_command = plugbay.run(gs / "model.onnx", inputs).outputs
    code = """if True:
        import sys, numpy, plugbay
        assert plugbay.__file__.startswith(sys.prefix)
        numpy.savez("out", **plugbay.load(sys.argv[1]).run(dict(numpy.load("run-inputs.npz"))))
    """
    python("-c", code, gs / "model.onnx")
    for name, expected in reference(minilm.model, inputs).items():
        for outputs in (by_command, np.load(folder / "out.npz")):
            np.testing.assert_allclose(outputs[name], expected, atol=1e-4, strict=True)


def test_the_wheel_runs_minilm_from_a_bucket(environment, tmp_path, minilm, gs):
    runs_minilm_from_a_bucket(environment, tmp_path, minilm, gs)


@pytest.mark.slow
def test_pip_installs_the_same_from_git(tmp_path, minilm, gs):
    # In the checkout's folder, Cargo would later take the clone's crates for the checkout's.
    build = RELEASE.parent / "clone"
    bin_folder = environment_with(tmp_path, f"git+{ROOT.as_uri()}", build=build)
    runs_minilm_from_a_bucket(bin_folder, tmp_path, minilm, gs)


def test_the_sdist_is_what_git_tracks_unchanged(tmp_path):
    code = "import plugbay_build, sys; plugbay_build.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", code, tmp_path, folder=ROOT, PYTHONPATH="host/python/backend")
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        packed = {it.name.partition("/")[2]: archive.extractfile(it).read() for it in archive}
    assert b"Name: plugbay" in packed.pop("PKG-INFO")
    tracked = run("git", "ls-files", "-z", folder=ROOT).split("\0")[:-1]
    assert packed == {name: (ROOT / name).read_bytes() for name in tracked}


def test_the_wheel_is_stripped_typed_and_honestly_tagged(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name.removeprefix("plugbay/") for name in archive.namelist()}
        assert {"py.typed", "_native.pyi"} | BINARIES <= names
        assert all(
            name.endswith((".py", ".pyi", ".typed")) or ".dist-info/" in name
            for name in names - BINARIES
        )
        for name in BINARIES:
            content = io.BytesIO(archive.read(f"plugbay/{name}"))
            assert ELFFile(content).get_section_by_name(".symtab") is None
    audit = " ".join(
        run(sys.executable, "-m", "auditwheel", "show", wheel, folder=wheel.parent).split()
    )
    _, _, python, abi, platform = wheel.stem.split("-")
    assert (python, abi) == ("cp311", "abi3")
    assert f'consistent with the following platform tag: "{platform}"' in audit


def test_the_library_and_the_command_have_every_first_party_plugin(environment, tmp_path):
    python, plugbay = runners(environment, tmp_path)
    expected = ["cuda", "gcs", "grpc", "object-store", "openvino", "cpu", "posix"]
    assert [it["name"] for it in plugbay.json("plugins") if it["status"] == "loaded"] == expected
    code = "import plugbay; print(*(it.name for it in plugbay.plugins()))"
    assert python("-c", code).stdout.split() == expected


def test_fsspec_finds_the_package_with_no_import_and_loses_no_scheme(environment, tmp_path, gs):
    gs.put("f", b"data")
    code = """if True:
        import fsspec, sys
        assert fsspec.registry.keys() <= {"file"}
        assert "gcsfs" in sys.modules["fsspec.registry"].known_implementations["gs"]["class"]
        print(fsspec.open(sys.argv[1], "r").open().read())
    """
    python = runners(environment, tmp_path)[0].using(gs.variables())
    assert python("-c", code, f"plugbay://{gs / 'f'}").stdout == "data\n"


def test_the_command_checks_and_installs_a_plugin(environment, tmp_path):
    python, plugbay = runners(environment, tmp_path)
    plugbay("new", "op", "mine", "--lang", "c")
    plugbay("install", "mine")
    plugbay("check", "mine/libplugbay_plugin_mine.so")
    assert "mine" in python("-c", "import plugbay; print(plugbay.plugins()[0].name)").stdout


# The kinds share their packaging, so one in each language serves by default.
@pytest.mark.parametrize(
    ("kind", "lang", "name"),
    [pytest.param(*it, marks=[] if it[0] == "device" else pytest.mark.slow) for it in TEMPLATES],
)
def test_a_new_project_becomes_a_package_that_both_find(environment, tmp_path, kind, lang, name):
    python, plugbay = runners(environment, tmp_path)
    plugbay("new", kind, name, "--lang", lang)
    pip("wheel", "--no-build-isolation", ".", folder=tmp_path / name)
    (wheel,) = (tmp_path / name).glob("*-py3-none-linux_*.whl")
    code = "import plugbay; print(*(it.name for it in plugbay.plugins() if it.source == 'package'))"
    pip("install", wheel, folder=tmp_path, python=python.executable)
    try:
        shutil.rmtree(tmp_path / name / "target", ignore_errors=True)
        assert python("-c", code).stdout.split() == [name]
        first = plugbay.json("plugins")[0]
        assert (first["name"], first["source"], first["status"]) == (name, "package", "loaded")
    finally:
        pip("uninstall", "-y", wheel.name.split("-")[0], folder=tmp_path, python=python.executable)
    assert python("-c", code).stdout.split() == []


def test_its_build_shares_every_crate_with_a_plain_one(tmp_path):
    def crates(*options):
        tree = ["cargo", "tree", "--locked", "--manifest-path", ROOT / "Cargo.toml", *options]
        listed = run(*tree, "--edges=no-dev", "--prefix=none", "--format={p} {f}", folder=tmp_path)
        return {line.removesuffix(" (*)") for line in listed.splitlines()}

    assert crates() - crates("--workspace") == set()
