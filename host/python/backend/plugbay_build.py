"""The build backend: maturin's, with the executable and the plugins added to the wheel.

maturin would compile the extension module's crate alone. Cargo would then choose other features for
its dependencies than in a build of the workspace, and compile the runtime twice. So the workspace
is built here, and maturin is given a `cargo` that only reports the result.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from maturin import build_sdist

__all__ = ["build_sdist", "build_wheel"]

PACKAGE = Path("host/python/plugbay")
MANIFEST = Path("host/python/Cargo.toml")
EXTENSION = "libplugbay_python.so"
# These go beside the extension module. The cpu and posix plugins are linked in.
CARRIED = (
    "plugbay",
    "libplugbay_plugin_cuda.so",
    "libplugbay_plugin_gcs.so",
    "libplugbay_plugin_grpc.so",
    "libplugbay_plugin_object_store.so",
    "libplugbay_plugin_openvino.so",
)

# It would say that pip does not use maturin.
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"

REPORTER = """#!/bin/sh
if [ "$1" = rustc ]; then exec cat "$0.json"; fi
exec cargo "$@"
"""


def build_wheel(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    artifacts = _compile()
    with tempfile.TemporaryDirectory() as folder:
        stage = Path(folder)
        shutil.copytree(PACKAGE, stage / PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(name, stage)
        (stage / MANIFEST).symlink_to(MANIFEST.resolve())

        binaries = [stage / EXTENSION, *(stage / PACKAGE / name for name in CARRIED)]
        for binary in binaries:
            _run("strip", "-o", binary, artifacts[binary.name]["filenames"][0])

        reporter = stage / "cargo"
        reporter.write_text(REPORTER)
        reporter.chmod(0o755)
        report = {**artifacts[EXTENSION], "filenames": [str(stage / EXTENSION)]}
        reporter.with_suffix(".json").write_text(json.dumps(report) + "\n")

        # maturin's audit would see only the extension module.
        platform = ("--auditwheel", "skip", "--compatibility", _platform(binaries))
        places = ("--target-dir", stage / "target", "--out", stage / "wheels")
        variables = {**os.environ, "CARGO": str(reporter)}
        _run("maturin", "build", "-i", sys.executable, *platform, *places, cwd=stage, env=variables)
        (wheel,) = (stage / "wheels").iterdir()
        shutil.copy(wheel, wheel_directory)
        return wheel.name


def _compile() -> dict[str, dict[str, Any]]:
    """Builds the workspace, and gives Cargo's report on each file that it made, by name."""
    if not shutil.which("cargo"):
        sys.exit("building plugbay needs Rust, and cargo is not on PATH; see https://rustup.rs")
    what = ("--release", "--workspace", "--locked", "--lib", "--bin", "plugbay")
    output = _run("cargo", "build", *what, "--message-format=json-render-diagnostics")
    return {
        Path(message["filenames"][0]).name: message
        for message in map(json.loads, output.splitlines())
        if message["reason"] == "compiler-artifact"
    }


def _platform(binaries: Iterable[Path]) -> str:
    """The tag for the newest glibc that any of the binaries needs."""
    needs = re.findall(rb"\bGLIBC_2\.(\d+)", _run("readelf", "--version-info", *binaries))
    return f"manylinux_2_{max(map(int, needs))}" if needs else "linux"


def _run(*command: str | Path, **options: Any) -> bytes:
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False, **options)
    if done.returncode:
        sys.exit(f"{command[0]} failed with status {done.returncode}; fix what it reports above")
    return bytes(done.stdout)
