"""The double of a device whose kernels take only some types, and what it has launched."""

import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from command import ROOT


def build_typed(folder: Path) -> Path:
    library = folder / "libtyped.so"
    flags = [
        "-std=gnu11",
        "-O2",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-shared",
        "-fPIC",
    ]
    source, include = ROOT / "tests/fixtures/c/typed.c", ROOT / "plugin-api/include"
    subprocess.run(["gcc", *flags, "-I", include, source, "-o", library, "-lm"], check=True)
    return library


@dataclass(frozen=True)
class Typed:
    """`typed:0`, with kernels for `floats`: `only` some ops, or all `without` some."""

    library: Path
    journal: Path
    floats: str
    only: str = ""
    without: str = ""

    def options(self) -> dict[str, str]:
        keys = ("journal", "floats", "only", "without")
        return {f"typed.{key}": str(getattr(self, key)) for key in keys}

    def arguments(self) -> list[str]:
        """Those that choose it on the command line."""
        options = [f"--option={key}={value}" for key, value in self.options().items()]
        return ["--plugin", str(self.library), "--device", "typed:0", *options]

    def device(self) -> Any:
        import plugbay

        runtime = plugbay.Runtime(plugins=[self.library], options=self.options(), discover=False)
        return runtime.device("typed:0")

    def launches(self) -> Counter[str]:
        """How many there were of each, such as `MatMul float16`, since this was last called."""
        lines = self.journal.read_text().splitlines() if self.journal.exists() else []
        self.journal.unlink(missing_ok=True)
        return Counter(lines)
