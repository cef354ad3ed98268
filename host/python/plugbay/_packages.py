"""Finds the plugins that installed packages declare under the entry point `plugbay.plugins`.

Importing `importlib.metadata` alone costs several times what making a runtime does, so the few
lines that matter are read here.
"""

import os
import sys
import threading
from collections.abc import Iterator

_HEADING = "[plugbay.plugins]"

_searching = threading.local()


def find() -> list[tuple[str, str | None]]:
    """Each plugin's file with `None`, and each broken entry point's place with the reason."""
    if getattr(_searching, "active", False):
        raise RuntimeError("an entry point must not use a runtime, since it runs while one is made")
    found: list[tuple[str, str | None]] = []
    _searching.active = True
    try:
        for metadata, line in sorted(_declarations()):
            try:
                found += [(library, None) for library in _libraries(line)]
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # It may call sys.exit.
                cause = _in_one_line(error)
                reason = f"its entry point {line!r} failed with {cause}"
                found.append((metadata, f"{reason}; reinstall or uninstall that package"))
    finally:
        _searching.active = False
    return found


def _declarations() -> Iterator[tuple[str, str]]:
    """Each entry point's line, after the folder of metadata that it is in."""
    for metadata in _distributions():
        try:
            with open(f"{metadata}/entry_points.txt", "rb", buffering=0) as file:
                text = file.read().decode(errors="replace").lstrip("\ufeff")
        except OSError:
            continue
        if _HEADING not in text:
            continue
        heading = None
        for line in map(str.strip, text.splitlines()):
            if line.startswith("["):
                heading = line
            elif heading == _HEADING and line and not line.startswith(("#", ";")):
                yield metadata, line


def _distributions() -> Iterator[str]:
    """The metadata of each installed package. Of two with one name, the first counts."""
    seen = set()
    # A relative entry stands for the working directory, which is never searched.
    for folder in (it for it in sys.path if isinstance(it, str) and os.path.isabs(it)):
        try:
            names = os.listdir(folder)
        except (OSError, ValueError):
            continue
        # pip puts `~` before what it is about to remove, and leaves that behind if it is killed.
        for name in sorted(it for it in names if it.endswith((".dist-info", ".egg-info"))):
            package = name.rpartition(".")[0].partition("-")[0].lower().replace(".", "_")
            if package not in seen and not name.startswith("~"):
                seen.add(package)
                yield os.path.join(folder, name)


def _libraries(line: str) -> list[str]:
    """The files that `NAME = PACKAGE` or `NAME = MODULE:OBJECT` leads to."""
    # What follows `[` is a list of extras.
    module, _, attribute = map(str.strip, line.partition("=")[2].partition("[")[0].partition(":"))
    if not all(part.isidentifier() for part in module.split(".")):
        raise ValueError("expected NAME = PACKAGE, or NAME = MODULE:OBJECT")
    return _named_by(module, attribute) if attribute else _lying_in(module)


def _lying_in(package: str) -> list[str]:
    from importlib.util import find_spec

    spec = find_spec(package)
    if spec is None:
        raise ModuleNotFoundError(f"No module named {package!r}")
    libraries = [
        os.path.abspath(os.path.join(folder, name))
        for folder in spec.submodule_search_locations or ()
        for name in sorted(os.listdir(folder))
        if name.startswith("libplugbay_plugin_") and name.endswith(".so")
    ]
    if not libraries:
        raise FileNotFoundError(f"{package} is not a folder with a libplugbay_plugin_*.so")
    return libraries


def _named_by(module_name: str, attribute: str) -> list[str]:
    from importlib import import_module
    from operator import attrgetter

    module = import_module(module_name)
    value = attrgetter(attribute)(module)
    paths = value() if callable(value) else value
    paths = paths if isinstance(paths, list | tuple) else [paths]
    folder = os.path.dirname(module.__file__ or "/")
    libraries = [os.path.abspath(os.path.join(folder, os.fsdecode(path))) for path in paths]
    if any(b"\0" in os.fsencode(library) for library in libraries):
        raise ValueError("a path holds a null character")
    return libraries


def _in_one_line(error: BaseException) -> str:
    """An exception as short, printable text, whatever it holds."""
    from traceback import format_exception_only

    words = " ".join(format_exception_only(error)).split()
    return "".join(it if it.isprintable() else "?" for it in " ".join(words)[:500])
