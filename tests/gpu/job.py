"""What a step of the GPU bundle is given, and how it reports."""

import contextlib
import json
import os
import shlex
import subprocess
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).resolve().parent
PLUGBAY = BUNDLE / "bin/plugbay"
DEVICE = "cuda:0"


@dataclass(frozen=True)
class Job:
    step: str
    # Scratch space that all steps share, and the folder for what is kept.
    work: Path
    output: Path
    # Small sizes, and PyTorch on the CPU.
    rehearsal: bool

    def report(self, name: str, status: str, result: str, **figures: Any) -> None:
        """Adds a result at once, so that it survives the step's deadline.

        The status is ok, FAILED, skipped, or MISSED for a target of speed.
        """
        row = {"step": self.step, "name": name, "status": status, "result": result, **figures}
        print(f"{status}: {name}: {result}", flush=True)
        with (self.work / f"{self.step}.rows").open("a") as rows:
            rows.write(json.dumps(row) + "\n")

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Reports any error as the failure of this one part of the step."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            text = (str(error).strip() or repr(error)).splitlines()[0]
            # The table has little room, and the log has the whole paths.
            self.report(name, "FAILED", text.replace(f"{self.work}/", "").replace(f"{BUNDLE}/", ""))


def execute(*command: object) -> str:
    """Runs a command that must succeed, logs it, and gives what it printed."""
    words = [str(word) for word in command]
    print("$", shlex.join(words), flush=True)
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    print(done.stderr, end="", flush=True)
    if done.returncode:
        print(done.stdout, end="", flush=True)
        last = (done.stderr or done.stdout).strip().splitlines()[-1:]
        raise RuntimeError(f"status {done.returncode}: {''.join(last)}")
    return done.stdout


def cores() -> int:
    return len(os.sched_getaffinity(0))
