"""Lays the Python package out as its wheel does, by links to the checkout and the build.

Run as a script, it prints the folder to put on `PYTHONPATH`.
"""

from pathlib import Path

from command import RELEASE, ROOT

FOLDER = RELEASE.parent / "python"
SOURCE = ROOT / "host/python/plugbay"
SHIPPED = [
    f"libplugbay_plugin_{name}.so" for name in ("cuda", "gcs", "grpc", "object_store", "openvino")
]


def stage() -> Path:
    """Brings the links up to date, and gives the folder that holds the package."""
    wanted = {path.name: path for path in SOURCE.iterdir() if path.name != "__pycache__"}
    wanted |= {name: RELEASE / name for name in ("plugbay", *SHIPPED)}
    wanted["_native.abi3.so"] = RELEASE / "libplugbay_python.so"
    package = FOLDER / "plugbay"
    package.mkdir(parents=True, exist_ok=True)
    for link in package.iterdir():
        if link.is_symlink() and link.readlink() != wanted.get(link.name):
            link.unlink()
    for name, target in wanted.items():
        if not (package / name).is_symlink():
            (package / name).symlink_to(target)
    return FOLDER


if __name__ == "__main__":
    print(stage())
