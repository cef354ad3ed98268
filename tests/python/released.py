"""Builds the C plugins that were released with the ABI."""

import subprocess
from pathlib import Path

from command import ROOT

RELEASED = ROOT / "plugin-api/released/1.0"
SOURCES = {
    "toy": ["device.c", "kernels.c"],
    "later": ["streams.c"],
    "folder": ["filesystem.c"],
    "scaled": ["op.c"],
}


def compiled(release: Path, name: str, folder: Path) -> Path:
    library = folder / f"lib{name}.so"
    flags = ["-std=c99", "-O3", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]
    sources = [release / source for source in SOURCES[name]]
    subprocess.run(["gcc", *flags, *sources, "-o", library, "-lm"], check=True)
    return library
