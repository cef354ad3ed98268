"""The release archive works wherever it is unpacked, and the crate works from its git URL."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from command import RELEASE, ROOT, Plugbay
from minilm import SENTENCES
from onnx_models import reference


@pytest.fixture
def linked(release, tmp_path):
    """The archive's executable, by its bare name, through a link in a folder on PATH."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/plugbay").symlink_to(release.prefix / "bin/plugbay")
    return Plugbay(Path("plugbay"), tmp_path, {"PATH": f"{tmp_path / 'bin'}:{os.defpath}"})


def test_it_holds_what_the_docs_list_and_nothing_of_its_builder(release):
    table = (ROOT / "docs/embedding.md").read_text().split("## The release archive")[1]
    rows = re.findall(r"^\| (`.*?) \|", table.split("\n## ")[0], re.MULTILINE)
    listed = [re.findall("`(.*?)`", row) for row in rows]
    matches = [list(release.prefix.glob(pattern)) for row in listed for pattern in row]
    assert all(matches)
    files = {path for path in release.prefix.rglob("*") if not path.is_dir()}
    assert files == {path for match in matches for path in match}
    assert all(path.resolve(strict=True).is_relative_to(release.prefix) for path in files)
    with tarfile.open(release.archive) as archive:
        assert {(member.uid, member.mode) for member in archive} == {(0, 0o644), (0, 0o755)}
    notices = (release.prefix / "share/doc/plugbay/THIRD-PARTY").read_text()
    assert all(re.search(rf"\b{crate} \d", notices) for crate in ("clap", "ring", "prost"))


def test_the_executable_finds_every_first_party_plugin(release, linked):
    loaded = [plugin for plugin in linked.json("plugins") if plugin["status"] == "loaded"]
    built = {path.parts[-2] for path in ROOT.glob("plugins/*/Cargo.toml")}
    assert len(loaded) == len(built - {"libraries", "proxy", "remote"})
    assert {Path(plugin["path"]).parent for plugin in loaded} == {release.prefix / "lib/plugbay"}
    assert release.pkg_config("--modversion") == linked("--version").stdout.split()[1:]


def test_its_folder_of_plugins_can_be_searched(release, plugbay):
    folder = release.prefix / "lib/plugbay"
    found = plugbay.using(PLUGBAY_PLUGIN_PATH=str(folder)).json("plugins")
    paths = {Path(plugin["path"]) for plugin in found if plugin["path"]}
    assert {path for path in paths if path.parent == folder} == set(folder.glob("*_plugin_*"))


def test_it_runs_minilm_from_gs(linked, minilm, gs):
    gs.put("models/model.onnx", minilm.model.read_bytes())
    inputs = minilm.inputs(SENTENCES[:3])
    outputs = linked.using(gs.variables()).run(gs / "models/model.onnx", inputs, "--strict").outputs
    for name, expected in reference(minilm.model, inputs).items():
        np.testing.assert_allclose(outputs[name], expected, 0, 1e-4, strict=True)


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("plugbay ins", ["inspect", "install"]),
        ("plugbay pro", []),
        ("plugbay fs m", ["mkdir", "mv"]),
        ("plugbay run --pl", ["--plugin"]),
        ("plugbay new op x --lang r", ["rust"]),
    ],
)
def test_bash_completes_commands_options_and_values(release, line, offered):
    script = """source "$1"; shift; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _plugbay plugbay "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
    file = release.prefix / "share/bash-completion/completions/plugbay"
    said = subprocess.check_output(["bash", "-c", script, "-", file, *line.split()], text=True)
    assert sorted(said.split()) == offered


def test_zsh_and_fish_have_scripts_of_their_own(release):
    share = release.prefix / "share"
    assert (share / "zsh/site-functions/_plugbay").read_text().startswith("#compdef plugbay")
    assert "complete -c plugbay" in (share / "fish/vendor_completions.d/plugbay.fish").read_text()


def test_the_script_says_what_to_build(tmp_path):
    python = Plugbay(Path(sys.executable), tmp_path, {"CARGO_TARGET_DIR": str(tmp_path / "none")})
    assert "cargo build --release" in python.fails(ROOT / "tools/release.py")
    assert not (tmp_path / "none").exists()


@pytest.mark.slow
def test_a_new_rust_project_runs_a_model_in_ten_lines(tmp_path):
    page = (ROOT / "docs/embedding.md").read_text()
    (source,) = re.findall(r"```rust\n(.*?)```", page, re.DOTALL)
    assert len(source.splitlines()) <= 10
    project = tmp_path / "app"
    subprocess.run(["cargo", "new", project], check=True)
    subprocess.run(["cargo", "add", "plugbay", "--git", ROOT.as_uri()], cwd=project, check=True)
    (project / "src/main.rs").write_text(source)
    for name in ("model.onnx", "images.npy"):
        shutil.copy(ROOT / "examples/digits" / name, project)
    variables = {**os.environ, "CARGO_BUILD_BUILD_DIR": str(RELEASE.parent)}
    command = ["cargo", "run", "--release", "--target-dir=target"]
    said = subprocess.check_output(command, cwd=project, env=variables, text=True)
    assert said == f"{list(range(10))}\n"
