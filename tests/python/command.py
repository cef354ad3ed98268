"""Runs the `plugbay` executable as a user would, away from the plugins of this machine."""

import json
import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"
RELEASE = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"

# Seconds after which a command counts as hung. It is a guard, not a measure of speed.
HANG = 300

Arrays = Mapping[str, NDArray[Any]]


def built(name: str) -> Path:
    """A file in the target folder, such as `plugbay` or `libplugbay_plugin_cpu.so`."""
    path = RELEASE / name
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing; run `cargo build --release --workspace`")
    return path


@dataclass(frozen=True)
class Outcome:
    """What `plugbay run --json` gave."""

    outputs: dict[str, NDArray[Any]]
    report: dict[str, Any]
    stderr: str


@dataclass(frozen=True)
class Plugbay:
    """An executable, and the folder that it runs in. Relative paths are from that folder."""

    executable: Path
    folder: Path
    variables: Mapping[str, str | None] = field(default_factory=dict)
    # A program and its arguments, which then runs the executable.
    launcher: tuple[str, ...] = ()

    def within(self, memory: int) -> "Plugbay":
        """The same, with this many bytes of data. A `preexec_fn` would fork all of pytest."""
        return replace(self, launcher=("prlimit", f"--data={memory}"))

    def using(self, *sets: Mapping[str, str | None], **more: str | None) -> "Plugbay":
        """The same, with more environment variables. `None` unsets one."""
        merged = {key: value for one in (self.variables, *sets, more) for key, value in one.items()}
        return replace(self, variables=merged)

    def environment(self) -> dict[str, str]:
        """The environment that a command gets."""
        home = self.folder / "home"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PLUGBAY_")}
        private = {"HOME": str(home), "XDG_DATA_HOME": str(home / "data")}
        merged = {**inherited, **private, **self.variables}
        return {key: value for key, value in merged.items() if value is not None}

    def attempt(self, *args: object, **options: Any) -> subprocess.CompletedProcess[str]:
        """Runs a command, whatever its status. `options` go to `subprocess.run`."""
        return subprocess.run(
            [*self.launcher, self.executable, *map(str, args)],
            cwd=self.folder,
            env=self.environment(),
            stdin=subprocess.DEVNULL,
            text=True,
            errors="replace",
            check=False,
            **{"timeout": HANG, "capture_output": True, **options},
        )

    def __call__(self, *args: object, **options: Any) -> subprocess.CompletedProcess[str]:
        """Runs a command that must succeed."""
        done = self.attempt(*args, **options)
        assert done.returncode == 0, f"status {done.returncode}: {done.stderr}"
        return done

    def fails(self, *args: object, status: int = 1, **options: Any) -> str:
        """Runs a command that must be refused cleanly, and gives its message."""
        done = self.attempt(*args, **options)
        assert done.returncode == status, f"status {done.returncode}: {done.stderr}"
        assert "panicked" not in done.stderr, done.stderr
        assert done.stdout == ""
        assert 1 <= len(done.stderr.splitlines()) <= 2, done.stderr
        return done.stderr

    def json(self, *args: object) -> Any:
        """Runs a command with `--json`, and parses what it prints."""
        return json.loads(self(*args, "--json").stdout)

    def run(self, model: object, inputs: Arrays, *args: object) -> Outcome:
        """Runs a model on arrays, which go in and come out through `.npz` files."""
        given, taken = self.folder / "run-inputs.npz", self.folder / "run-outputs.npz"
        taken.unlink(missing_ok=True)
        if inputs:
            np.savez(given, allow_pickle=False, **inputs)
            args = (*args, "--input", given)
        done = self("run", model, "--output", taken, "--json", *args)
        with np.load(taken) as outputs:
            return Outcome(dict(outputs), json.loads(done.stdout), done.stderr)
