"""Installs emulators of the cloud stores under `.tools/`, and runs them on 127.0.0.1."""

import contextlib
import functools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock

from command import HANG, ROOT, TOOLS

HOST = "127.0.0.1"
MINIO = "minio-server=2025.01.20.14.49.07"
AZURITE = ROOT / "tests/azurite"

# Dummy credentials, which only these servers accept.
AWS_KEY_ID = "plugbay-tests"
AWS_SECRET = "dummy/secret+for-the-tests"
AZURE_ACCOUNT = "plugbaytests"
AZURE_KEY = "ZHVtbXkga2V5IGZvciB0aGUgdGVzdHMgPj4+Pz8/IQ=="


class Unavailable(Exception):
    """A server cannot be installed on this machine."""


@functools.cache
def _reserved() -> socket.socket:
    return _bound()


def _bound() -> socket.socket:
    held = socket.socket()
    held.bind((HOST, 0))
    return held


def nowhere() -> str:
    """A `HOST:PORT` that this process holds, and that refuses every connection."""
    return f"{HOST}:{_reserved().getsockname()[1]}"


def isolate() -> None:
    """Keeps this process and its children from the user's clouds, and from metadata servers."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "AZURITE_", "GOOGLE_", "GCE_", "MINIO_", "MSI_")):
            del os.environ[name]
    for name in ("STORAGE_EMULATOR_HOST", "IDENTITY_ENDPOINT", "IDENTITY_HEADER"):
        os.environ.pop(name, None)
    os.environ.update(
        NO_PROXY=f"{HOST},localhost",
        no_proxy=f"{HOST},localhost",
        GCE_METADATA_HOST=nowhere(),
        GCE_METADATA_IP=nowhere(),
        NO_GCE_CHECK="true",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_EC2_METADATA_SERVICE_ENDPOINT=f"http://{nowhere()}",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        IDENTITY_ENDPOINT=f"http://{nowhere()}",
    )


def _installed(name: str, pin: str, tool: str, install: Callable[[Path], list[str]]) -> Path:
    """The folder `.tools/NAME`, which `tool` fills first unless it was made from `pin`."""
    TOOLS.mkdir(exist_ok=True)
    folder = (TOOLS / name).resolve()
    stamp = folder / "made-from"
    with FileLock(f"{folder}.lock"):
        if stamp.exists() and stamp.read_text() == pin:
            return folder
        if not shutil.which(tool):
            raise Unavailable(f"{name} is installed with `{tool}`, which is not on PATH")
        shutil.rmtree(folder, ignore_errors=True)
        done = subprocess.run([tool, *install(folder)], capture_output=True, text=True, check=False)
        if done.returncode:
            raise Unavailable(f"`{tool}` could not install {name}: {done.stderr[-2000:]}")
        stamp.write_text(pin)
    return folder


@contextlib.contextmanager
def _serving(command: list[str], **variables: str) -> Iterator[str]:
    """Runs a server in a new folder, with a free port for `{port}`, and gives its URL."""
    with _bound() as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        server = subprocess.Popen(
            [word.replace("{port}", str(port)) for word in command],
            cwd=folder,
            env={**os.environ, "HOME": folder, **variables},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            deadline = time.monotonic() + HANG
            while not _accepts(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command} did not start: {log.read().decode()}")
                time.sleep(0.05)
            yield f"http://{HOST}:{port}"
        finally:
            server.kill()
            server.wait()


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def gcs_emulator() -> AbstractContextManager[str]:
    """gcp-storage-emulator. It has no paging or preconditions, and serves one request at a time."""
    start = ["start", "-H", HOST, "--port", "{port}", "--in-memory", "-q"]
    # After each write it serialises every object's metadata, which only a restart would read.
    program = (
        "import runpy, gcp_storage_emulator.storage as it;"
        "it.Storage._write_config_to_file = lambda self: None;"
        "runpy.run_module('gcp_storage_emulator', run_name='__main__')"
    )
    return _serving([sys.executable, "-c", program, *start])


def moto() -> AbstractContextManager[str]:
    """moto's S3. It takes any key, as S3 does, and checks no signature."""
    return _serving([sys.executable, "-m", "moto.server", "-H", HOST, "-p", "{port}"])


def minio(variables: Mapping[str, str] | None = None) -> AbstractContextManager[str]:
    """MinIO. It checks signatures, and keeps keys as paths, so it refuses `..` and `//`."""
    create = ["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    folder = _installed("minio", MINIO, "micromamba", lambda to: [*create, "-p", str(to), MINIO])
    return _serving(
        [str(folder / "bin/minio"), "server", "data", "--quiet", "--address", HOST + ":{port}"],
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
        MINIO_ROOT_USER=AWS_KEY_ID,
        MINIO_ROOT_PASSWORD=AWS_SECRET,
        **(variables or {}),
    )


def azurite() -> AbstractContextManager[str]:
    """Azurite's blob service. An account's URL is this one, then `/` and the account's name."""

    def install(folder: Path) -> list[str]:
        shutil.copytree(AZURITE, folder)
        return ["ci", "--prefix", str(folder), "--ignore-scripts", "--no-audit", "--no-fund"]

    folder = _installed("azurite", (AZURITE / "package-lock.json").read_text(), "npm", install)
    return _serving(
        [
            str(folder / "node_modules/.bin/azurite-blob"),
            *("--blobHost", HOST, "--blobPort", "{port}", "--silent"),
            *("--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"),
        ],
        AZURITE_ACCOUNTS=f"{AZURE_ACCOUNT}:{AZURE_KEY}",
    )
