"""Unpacks the release archive, and builds C programs against it as its users do."""

import importlib.metadata
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from command import ROOT, Plugbay
from out_of_tree import make

HEADER = ROOT / "host/capi/include/plugbay_embed.h"
PROGRAMS = ROOT / "tests/capi"
WARNINGS = ["-Wall", "-Wextra", "-Werror", "-pedantic"]

VALGRIND = {
    "VALGRIND_OPTS": "--quiet --error-exitcode=99 --leak-check=full --num-callers=30 "
    "--show-leak-kinds=definite,indirect --errors-for-leak-kinds=definite,indirect"
}


@dataclass(frozen=True)
class Function:
    """A function that the header declares. Each parameter is a type and a name."""

    name: str
    result: str
    parameters: list[tuple[str, str]]


def declared(header: Path = HEADER) -> list[Function]:
    text = re.sub(r"//.*", "", header.read_text())
    found = re.findall(r"^(\w[\w *]*?) ?(plugbay_\w+)\(([^)]*)\);", text, re.MULTILINE)
    parameters = re.compile(r"(\w[\w *]*?[ *])(\w+)(?:,|$)")
    return [Function(name, result, parameters.findall(each)) for result, name, each in found]


def complaints(text: str, *flags: str, compiler: str = "gcc", standard: str = "c11") -> str:
    """What the compiler says of a source that may include the headers."""
    includes = [f"-I{HEADER.parent}", f"-I{ROOT / 'plugin-api/include'}", *flags]
    language = "c++" if compiler == "g++" else "c"
    command = [compiler, f"-std={standard}", *WARNINGS, *includes, "-fsyntax-only", "-x", language]
    return subprocess.run([*command, "-"], input=text, capture_output=True, text=True).stderr


def symbols(binary: Path, which: str) -> set[str]:
    """Its dynamic symbols that are `defined` or `undefined`."""
    command = ["nm", "--dynamic", f"--{which}-only", "--format=just-symbols", str(binary)]
    return set(subprocess.check_output(command, text=True).split())


def dlpack_header() -> list[str]:
    """The flags that find `dlpack_abi.h`, which is Arrow's copy of DLPack's own header."""
    folder = importlib.metadata.distribution("pyarrow").locate_file("pyarrow/include/arrow/c")
    return ["-isystem", str(folder)]


def template(plugbay: Plugbay, kind: str, name: str) -> Path:
    """Builds the plugin that `plugbay new` writes in C."""
    plugbay("new", kind, name, "--lang", "c")
    return make(plugbay.folder / name)


@dataclass(frozen=True)
class Release:
    archive: Path
    prefix: Path

    @classmethod
    def unpack(cls, folder: Path) -> "Release":
        script = [sys.executable, str(ROOT / "tools/release.py"), str(folder)]
        archive = Path(subprocess.check_output(script, text=True).strip())
        place = folder / "un packed"
        place.mkdir()
        subprocess.run(["tar", "-xf", archive, "-C", place], check=True)
        (prefix,) = place.iterdir()
        return cls(archive, prefix)

    def variables(self) -> dict[str, str]:
        return {"PKG_CONFIG_PATH": str(self.prefix / "lib/pkgconfig")}

    def pkg_config(self, *args: str) -> list[str]:
        command, variables = ["pkg-config", *args, "plugbay"], {**os.environ, **self.variables()}
        return shlex.split(subprocess.check_output(command, env=variables, text=True))

    def compile(self, source: Path, folder: Path, *more: str | Path) -> Path:
        """Builds a program in C99, or in C++11 if the source is a `.cpp`."""
        language = ["g++", "-std=c++11"] if source.suffix == ".cpp" else ["gcc", "-std=c99"]
        program = folder / source.stem
        flags = [*WARNINGS, "-g", "-pthread", f"-I{PROGRAMS}", *dlpack_header()]
        linked = [*more, *self.pkg_config("--cflags", "--libs")]
        subprocess.run([*language, *flags, source, "-o", program, *linked], check=True)
        return program
