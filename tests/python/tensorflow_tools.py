"""Installs TensorFlow and tensorflow-io's plugin under `.tools/`, and runs code in TensorFlow."""

import contextlib
import functools
import pickle
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
from filelock import FileLock

from cloud_servers import Unavailable
from command import HANG, ROOT, TOOLS, Plugbay

TENSORFLOW_IO = "tensorflow-io==0.37.1"
PLUGIN = "tensorflow_io/python/ops/libtensorflow_io_plugins.so"


def _install(what: str, *command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Unavailable(f"{what} could not be installed: {done.stderr[-2000:]}")
    return done.stdout


def _lock(name: str) -> FileLock:
    TOOLS.mkdir(exist_ok=True)
    return FileLock(TOOLS / f"{name}.lock")


@functools.cache
def environment() -> Path:
    """The Python environment that has TensorFlow."""
    with _lock("venv-tensorflow"):
        return Path(_install("TensorFlow", ROOT / "tests/venv", "tensorflow").strip())


def package() -> Path:
    """TensorFlow's own folder, with its headers and libraries."""
    (folder,) = environment().glob("lib/python*/site-packages/tensorflow")
    return folder


def tensorflow_io() -> Path:
    """The filesystem plugin in tensorflow-io's wheel, byte for byte."""
    library = TOOLS / TENSORFLOW_IO.replace("==", "-") / Path(PLUGIN).name
    with _lock("tensorflow-io"):
        if not library.exists():
            library.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=library.parent) as folder:
                download = ["download", "--no-deps", "--only-binary=:all:", "--dest", folder]
                _install(TENSORFLOW_IO, sys.executable, "-m", "pip", *download, TENSORFLOW_IO)
                with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                    Path(wheel.extract(PLUGIN, folder)).rename(library)
    return library


def compile_cpp(source: Path, output: Path, *flags: str) -> Path:
    """Compiles C++ against TensorFlow's headers."""
    strict = ["-std=c++17", "-Wall", "-Wextra", "-Werror", f"-isystem{package() / 'include'}"]
    subprocess.run(["g++", *strict, *flags, source, "-o", output], check=True)
    return output


def scaffold(plugbay: Plugbay, name: str) -> Path:
    """The C filesystem that `plugbay new` writes, built. It keeps files under `store_of`."""
    plugbay("new", "filesystem", name, "--lang", "c")
    subprocess.run(["make"], cwd=plugbay.folder / name, check=True, capture_output=True)
    (library,) = (plugbay.folder / name).glob("*.so")
    return library


def store_of(user: Plugbay, name: str) -> Path:
    """Where a scaffolded filesystem keeps the files of a process that `user` starts."""
    return Path(user.environment()["XDG_DATA_HOME"], "plugbay/stores", name, "files")


def interpreter(python: Plugbay) -> Plugbay:
    """`python`, but in the environment that has TensorFlow."""
    quiet = python.using(TF_CPP_MIN_LOG_LEVEL="2", TF_ENABLE_ONEDNN_OPTS="0")
    return replace(quiet, executable=environment() / "bin/python")


class Session:
    """One process that has imported TensorFlow, which takes seconds."""

    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process, self.log = process, log

    def __call__(self, function: Callable[..., Any], *args: object) -> Any:
        """Gives `function(tensorflow, *args)`, which runs in that process."""
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(cloudpickle.dumps((function, args)))
        self.process.stdin.flush()
        try:
            failure, result = pickle.load(self.process.stdout)
        except EOFError:
            failure, result = f"the process ended: {self.log.read_text()[-4000:]}", None
        assert failure is None, failure
        return result

    def end(self) -> int:
        """Lets the process exit as a script does, and gives its status."""
        assert self.process.stdin
        self.process.stdin.close()
        return self.process.wait(HANG)


@contextlib.contextmanager
def session(python: Plugbay) -> Iterator[Session]:
    """Starts TensorFlow with the folder and the variables of `python`."""
    python = interpreter(python)
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [python.executable, "-P", Path(__file__).with_name("tensorflow_worker.py"), str(HANG)],
            cwd=python.folder,
            env=python.environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as process,
    ):
        try:
            yield Session(process, Path(log.name))
        finally:
            process.kill()
