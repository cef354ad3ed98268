"""How a whole command's CPU time and peak memory grow when its work is ten times larger.

Name some kinds of work to measure only those.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from planning import chain, fan, transformer

from command import ROOT, Plugbay, built
from onnx_models import identity, model, node, save

ROUNDS = 5
ROW = np.ones(16, np.float32)
RUN = ["run", "model.onnx", "--random-inputs", "--threads", "1"]

# A child's peak memory starts from its parent's, so a small parent has to stand between.
USAGE = """
import os, sys
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, used = os.wait4(child, 0)
print((used.ru_utime + used.ru_stime) * 1000, used.ru_maxrss / 1024)
sys.exit(status != 0)
"""

# Writes the files for work of some size into a folder, and gives the command's arguments.
Work = Callable[[Path, int], list[str]]


def nodes(folder: Path, size: int) -> list[str]:
    save(transformer(size), folder / "model.onnx")
    return RUN


def weights(folder: Path, size: int) -> list[str]:
    save(fan(size), folder / "model.onnx")
    return RUN


def weight_files(folder: Path, size: int) -> list[str]:
    """Each output is saved as a file too, over the one from the run before."""
    apart = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(fan(size), folder / "model.onnx", save_as_external_data=True, **apart)  # type: ignore[arg-type]
    return [*RUN, "--output", "outputs/"]


def weight_mib(folder: Path, size: int) -> list[str]:
    matrix = {"w": np.ones((1024, 256 * size), np.float32)}
    product = model([node("MatMul", "x w", "y")], {"x": (np.float32, [1, 1024])}, ["y"], matrix)
    save(product, folder / "model.onnx")
    return RUN


def inputs(folder: Path, size: int) -> list[str]:
    """Half have a default. All come from one .npz, and go to another."""
    arrays = {f"x{index}": ROW for index in range(size)}
    defaults = [onnx.numpy_helper.from_array(ROW, name) for name in list(arrays)[::2]]
    (passing := identity(arrays)).graph.initializer.extend(defaults)
    save(passing, folder / "model.onnx")
    np.savez(folder / "in.npz", allow_pickle=False, **arrays)
    return [*RUN, "--input", "in.npz", "--output", "out.npz"]


def tensors(folder: Path, size: int) -> list[str]:
    arrays = {f"x{index}": ROW for index in range(size)}
    save(identity(arrays), folder / "model.onnx")
    safetensors.numpy.save_file(arrays, folder / "in.safetensors")
    return [*RUN, "--input", "in.safetensors", "--output", "out.safetensors"]


def tree(folder: Path, size: int, width: int) -> None:
    for index in range(size):
        if index % width == 0:
            (inner := folder / "tree" / str(index // width)).mkdir(parents=True)
        (inner / f"{index}.txt").write_text("text")


def listing(folder: Path, size: int) -> list[str]:
    tree(folder, size, size)
    return ["fs", "ls", "-l", "tree/0"]


def glob(folder: Path, size: int) -> list[str]:
    tree(folder, size, 20)
    return ["fs", "glob", "tree/*/*1.txt", "tree/**/*.txt"]


def copy(folder: Path, size: int) -> list[str]:
    tree(folder, size, 100)
    return ["fs", "cp", "-r", "tree/.", "copy"]


def plugins(folder: Path, size: int) -> list[str]:
    """Each has a device and a scheme. A model of 1,000 nodes is then planned among them."""
    flags = ["-shared", "-fPIC", '-DNAME="plugin_0000"', '-DTAG=""', "-I", "plugin-api/include"]
    source = "tests/fixtures/c/minimal.c"
    subprocess.run(["gcc", *flags, source, "-o", folder / "first"], cwd=ROOT, check=True)
    (folder / "plugins").mkdir()
    for name in (b"plugin_%04d" % index for index in range(size)):
        library = (folder / "first").read_bytes().replace(b"plugin_0000", name)
        (folder / "plugins" / f"{name.decode()}.so").write_bytes(library)
    save(chain(1000), folder / "model.onnx")
    return RUN


USUAL: dict[Work, int] = {nodes: 5000, weights: 2000, weight_files: 300, weight_mib: 50}
USUAL |= {inputs: 2000, tensors: 2000, listing: 10_000, glob: 10_000, copy: 1000, plugins: 20}


def usage(folder: Path, args: list[str]) -> list[float]:
    """The milliseconds of CPU time that a command takes, and the most MiB that it has resident."""
    starter = Plugbay(Path(sys.executable), folder).using(PLUGBAY_PLUGIN_PATH=f"{folder}/plugins")
    return list(map(float, starter("-S", "-c", USAGE, built("plugbay"), *args).stdout.split()))


def compare(work: Work, size: int, scratch: Path) -> None:
    commands = []
    for amount in (size, 10 * size):
        (folder := scratch / str(amount)).mkdir()
        commands.append((folder, work(folder, amount)))
    rounds = [[usage(*command) for command in commands] for _ in range(ROUNDS)]
    pairs = np.median(rounds, axis=0).T
    cells = [f"{small:.0f} | {large:.0f} | {large / small:.1f}" for small, large in pairs]
    print(f"| {work.__name__} | {size} | {' | '.join(cells)} |", flush=True)
    for folder, _ in commands:
        shutil.rmtree(folder)


def main() -> None:
    print("| Work | Size | CPU ms | At ten times | Ratio | MiB | At ten times | Ratio |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for work, size in USUAL.items():
            if work.__name__ in sys.argv[1:] or len(sys.argv) == 1:
                compare(work, size, Path(scratch))


if __name__ == "__main__":
    main()
