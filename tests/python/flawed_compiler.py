"""Builds tests/fixtures/flawed_compiler. The variable `FAULT` chooses its fault when it runs."""

import subprocess
from pathlib import Path

from command import ROOT

SYNCHRONOUS, STREAMS = 0, 1
FIXED_SHAPES, INLINE_WEIGHTS, KEEPS_WEIGHTS = 1, 2, 4

FIXTURES = ROOT / "tests/fixtures"


def build(folder: Path, streams: int, flags: int) -> Path:
    """The plugin `flawed`, whose compiler has these flags."""
    library = folder / f"libflawed-{streams}-{flags}.so"
    if not library.exists():
        sources = [FIXTURES / "flawed_device/device.c", *FIXTURES.glob("flawed_compiler/*.c")]
        options = [
            "-std=gnu2x",
            "-O1",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-shared",
            "-fPIC",
            "-pthread",
        ]
        options += [f"-I{ROOT / 'plugin-api/include'}", '-DFAULT=(getenv("FAULT") ?: "")']
        options += [f"-DSTREAMS={streams}", f"-DCOMPILER={flags}"]
        subprocess.run(["gcc", *options, *sources, "-o", library, "-lm"], check=True)
    return library
