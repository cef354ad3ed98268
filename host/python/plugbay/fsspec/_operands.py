"""What the paths and offsets that fsspec is given stand for."""

import glob
import os
from typing import Any

from plugbay._file_objects import FileReader


def scheme_of(path: str) -> str:
    scheme, mark, _ = path.partition("://")
    return scheme if mark and "/" not in scheme else "file"


def into(directory: Any, source: Any) -> str:
    """The path that `source` takes in a directory."""
    return f"{str(directory).rstrip('/')}/{str(source).rstrip('/').rpartition('/')[2]}"


def refuse_escape(source: str, target: str) -> None:
    """In a store `..` is only part of a key. Copied to another scheme, it would lead upwards."""
    if scheme_of(source) not in ("file", scheme_of(target)) and all(
        ".." in uri.split("/") for uri in (source, target)
    ):
        raise ValueError(f"refusing to copy a name that holds .. to {target}; give it another name")


def as_typed(origin: Any, source: Any, destination: Any, target: Any) -> tuple[Any, Any]:
    """The operands with which fsspec copies a source that exists but looks like a pattern."""
    source, target = (it if isinstance(it, list) else os.fsdecode(it) for it in (source, target))
    if isinstance(source, list) or isinstance(target, list) or not glob.has_magic(source):
        return source, target
    if not origin.exists(source):
        return source, target
    if not source.endswith("/") and (target.endswith("/") or destination.isdir(target)):
        target = into(target, source)
    return ([source], [target]) if origin.isfile(source) else (glob.escape(source), target)


def bounds(file: FileReader, start: int | None, end: int | None) -> tuple[int, int | None]:
    """A slice's bounds, counted from the start of the file."""

    def place(bound: int) -> int:
        return bound if bound >= 0 else max(0, file.seek(0, os.SEEK_END) + bound)

    first = place(start or 0)
    return first, None if end is None else max(first, place(end))
