"""Builds plugin projects as their users do: from a copy outside the checkout."""

import json
import shutil
import subprocess
from pathlib import Path

from command import RELEASE, ROOT, Plugbay

API = ROOT / "plugin-api"

# Projects for `plugbay new`. Between them, the names have
# a hyphen, an underscore, runs of both, and keywords of both languages.
TEMPLATES = [
    ("device", "rust", "my-npu"),
    ("device", "c", "int"),
    ("compiler", "rust", "graph-npu"),
    ("compiler", "c", "compiler"),
    ("filesystem", "rust", "match"),
    ("filesystem", "c", "my_store-2"),
    ("op", "rust", "odd__name--"),
    ("op", "c", "static"),
]


def copy(example: str, folder: Path) -> Path:
    """Copies `examples/EXAMPLE` into `folder`, and points a Rust one at this checkout's API."""
    project = folder / example
    products = shutil.ignore_patterns("target", "*.so", "*.o")
    # New times make cargo compile the copy, whatever it last built under that name.
    shutil.copytree(
        ROOT / "examples" / example, project, ignore=products, copy_function=shutil.copy
    )
    manifest = project / "Cargo.toml"
    if manifest.exists():
        path = json.dumps(str(API), ensure_ascii=False)
        manifest.write_text(manifest.read_text().replace('"../../plugin-api"', path))
    return project


def cargo_build(project: Path, *args: str) -> Path:
    """Runs `cargo build --release` and gives the plugin.

    What it compiles is shared with the checkout's target folder. The plugin itself stays in the
    project: beside the executable, every other test would discover it.
    """
    shared = f"--config=build.build-dir={json.dumps(str(RELEASE.parent), ensure_ascii=False)}"
    output = _run(
        project,
        "cargo",
        "build",
        "--release",
        shared,
        "--target-dir=target",
        "--message-format=json-render-diagnostics",
        *args,
    )
    (library,) = (
        Path(message["filenames"][0])
        for message in map(json.loads, output.splitlines())
        if message["reason"] == "compiler-artifact" and "cdylib" in message["target"]["kind"]
    )
    return Path(shutil.copy(library, project))


def make(project: Path, *args: str) -> Path:
    """Runs `make` in a project that builds one plugin, and gives it."""
    _run(project, "make", *args)
    (library,) = project.glob("*.so")
    return library


def build(example: str, folder: Path) -> Path:
    """Copies a Rust or C example into `folder`, builds it there, and gives the plugin."""
    project = copy(example, folder)
    if (project / "Cargo.toml").exists():
        return cargo_build(project, "--locked")
    return make(project, f"PLUGBAY_INCLUDE={API / 'include'}")


def passed_cases(plugbay: Plugbay, library: Path, *args: object) -> list[str]:
    """Runs `plugbay check`, in which no case may fail, and names the cases that passed."""
    done = plugbay.attempt("check", library, "--json", *args)
    cases = json.loads(done.stdout)["cases"] if done.stdout else []
    failed = [case for case in cases if case["status"] == "failed"]
    assert done.returncode == 0 and not failed, done.stderr + json.dumps(failed, indent=2)
    return [case["name"] for case in cases if case["status"] == "passed"]


def _run(project: Path, *command: str) -> str:
    done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"`{' '.join(command)}` failed in {project}:\n{done.stderr}")
    return done.stdout
