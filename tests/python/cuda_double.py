"""Builds the test doubles of NVIDIA's driver, cuBLASLt and cuDNN, and runs commands on them.

python tests/python/cuda_double.py target/release/plugbay devices
"""

import fcntl
import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from command import ROOT, TOOLS

SOURCES = ROOT / "tests/fixtures/cuda"
FOLDER = TOOLS / "cuda-double"
COMPILER = ["g++", "-std=c++17", "-Wall", "-Wextra", "-Werror", "-fPIC", "-march=native"]
# Fibers switch stacks, which a shadow stack forbids. Hooks call each other without the PLT.
COMPILER += ["-fcf-protection=none", "-fno-semantic-interposition"]
# The files that every instruction of a kernel or a library passes through.
HOT = {"accesses.cpp", "threads.cpp", "matrices.cpp", "product.cpp", "convolution.cpp"}
# What a module of kernels is built from, besides its own source.
TRANSLATOR = ["translate.py", "device_code.h", "ptx.h", "kernel.h", "floats.h"]


@dataclass(frozen=True)
class Doubles:
    """Folders of libraries. `nvrtc` has the real compiler behind a stand-in that keeps sources."""

    driver: Path
    nvrtc: Path

    def variables(self) -> dict[str, str]:
        """The environment in which the cuda plugin finds them, and nothing else."""
        return {
            "PLUGBAY_CUDA_LIBRARIES": f"{self.driver}:{self.nvrtc}",
            "PLUGBAY_CUDA_CACHE": str(self.nvrtc / "cache"),
        }


def wheel(package: str, path: str) -> Path:
    """A folder of one of NVIDIA's wheels in this environment."""
    return Path(str(importlib.metadata.distribution(package).locate_file(f"nvidia/cu13/{path}")))


def made_once(kind: str, inputs: Iterable[Path], make: Callable[[Path], object]) -> Path:
    """A folder that is named for its inputs, and filled if it is new. Stale ones are removed."""
    digest = hashlib.sha256(sys.prefix.encode())
    for path in sorted(inputs):
        digest.update(bytes(path) + path.read_bytes())
    folder = FOLDER / f"{kind}-{digest.hexdigest()[:12]}"
    if not (folder / "made").exists():
        for stale in FOLDER.glob(f"{kind}-*"):
            shutil.rmtree(stale)
        folder.mkdir()
        make(folder)
        (folder / "made").touch()
    return folder


def strings(**values: object) -> list[str]:
    return [f"-D{name}={json.dumps(str(v), ensure_ascii=False)}" for name, v in values.items()]


def make_nvrtc(folder: Path) -> None:
    real = wheel("nvidia-cuda-nvrtc", "lib")
    flags = ["-isystem", str(wheel("nvidia-cuda-nvrtc", "include")), "-shared"]
    flags += strings(REAL_NVRTC=real / "libnvrtc.so.13")
    output = folder / "libnvrtc.so.13"
    # Asked for that name, the loader must give this library and not the real one behind it.
    flags += [f"-Wl,-soname,{output.name}"]
    subprocess.run([*COMPILER, *flags, SOURCES / "nvrtc.cpp", "-o", output], check=True)
    for builtins in real.glob("libnvrtc-builtins.so.*"):
        (folder / builtins.name).symlink_to(builtins)


def make_driver(folder: Path, sources: list[Path], kernels: Path) -> None:
    library = folder / "libcuda.so.1"
    flags = ["-isystem", str(wheel("nvidia-cuda-runtime", "include")), "-c"]
    flags += strings(PYTHON=Path(sys.executable).resolve(), TRANSLATE=SOURCES / "translate.py")
    flags += strings(KERNELS=kernels, DRIVER=library)

    def compile_one(source: Path) -> str:
        level = "-O3" if source.name in HOT else "-O0"
        subprocess.run([*COMPILER, *flags, level, source], cwd=folder, check=True)
        return f"{source.stem}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sources))
    link = ["-shared", f"-Wl,-soname,{library.name},-z,nodelete,-z,defs"]
    subprocess.run([*COMPILER, *link, *objects, "-o", library], cwd=folder, check=True)
    # The doubles share their streams and memory, so they are one library.
    for name in ("libcublasLt.so.13", "libcudnn_graph.so.9"):
        (folder / name).symlink_to(library.name)


def build() -> Doubles:
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        inputs = [SOURCES / "nvrtc.cpp", SOURCES / "recipe.h", Path(__file__)]
        nvrtc = made_once("nvrtc", inputs, make_nvrtc)
        kernels = made_once("kernels", [SOURCES / name for name in TRANSLATOR], lambda _: None)
        sources = [path for path in SOURCES.glob("*.cpp") if path.name != "nvrtc.cpp"]
        inputs = [*sources, *SOURCES.glob("*.h"), SOURCES / "translate.py", Path(__file__)]
        driver = made_once("driver", inputs, lambda folder: make_driver(folder, sources, kernels))
    return Doubles(driver, nvrtc)


def take_report(path: Path) -> Counter[str]:
    """Sums and removes what processes wrote to the file that CUDA_DOUBLE_REPORT names."""
    counts: Counter[str] = Counter()
    for line in path.read_text().splitlines():
        counts.update(json.loads(line))
    path.unlink()
    return counts


def complaints(counts: Counter[str]) -> dict[str, int]:
    """The rules that were broken and the resources that were not released."""
    return {k: n for k, n in counts.items() if n and k.startswith(("misuses", "leaked"))}


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(f"usage: {sys.argv[0]} COMMAND...")
    os.execvpe(sys.argv[1], sys.argv[1:], {**build().variables(), **os.environ})
