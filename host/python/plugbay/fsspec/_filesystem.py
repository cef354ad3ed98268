"""fsspec's interface over `plugbay.Files`."""

from __future__ import annotations

import functools
import glob
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.implementations.local import LocalFileSystem, make_path_posix
from fsspec.utils import isfilelike

import plugbay
from plugbay._file_objects import FileReader, FileWriter, TextWriter
from plugbay._files import Entry, Files, Progress, parse_mode
from plugbay.fsspec._open_files import CachedReader, DeferredWriter, Writer
from plugbay.fsspec._operands import as_typed, bounds, into, refuse_escape, scheme_of

# fsspec and Dask give these to any filesystem. There is no cache of listings for them to tune.
_GENERAL = ("asynchronous", "loop", "listings_expiry_time", "max_paths", "use_listings_cache")


class FileSystem(AbstractFileSystem):  # type: ignore[misc]
    """The filesystem of `plugbay://`, whose paths are whole URIs and local paths.

    Args:
        scheme: The scheme that `options` are for. fsspec takes it from the URL.
        options: That scheme's options, such as `endpoint`. They are the `storage_options`.
    """

    __module__ = "plugbay.fsspec"
    protocol = "plugbay"
    # What a path lacks of a URI.
    _prefix = ""

    def __init__(self, scheme: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        scheme = self.protocol if self._prefix else scheme
        own = {key: it for key, it in options.items() if key not in _GENERAL and it is not None}
        # This is s3fs's word, which pandas adds when it tries again after a refusal.
        if own.pop("anon", False) and scheme:
            keys = Files()._option_keys(scheme)
            own |= {key: True for key in ("anonymous", f"{scheme}.anonymous") if key in keys}
        if own and scheme is None:
            raise ValueError(f'say which scheme {", ".join(own)} is for, as in scheme="gs"')
        self._files = Files().with_options(scheme, **own) if own and scheme else Files()

    def __reduce__(self) -> tuple[Any, ...]:
        added = plugbay.default_runtime()._settings.added
        return _restore, (self._prefix, self.storage_args, self.storage_options, added)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(one) for one in path]
        text = os.fsdecode(path).removeprefix(f"{cls.protocol}://")
        if not cls._prefix:
            if text.startswith("file:///"):
                text = unquote(text.removeprefix("file://"), errors="surrogateescape")
            if scheme_of(text) == "file":
                # The runtime refuses what is empty or is still a URI, and says why.
                is_path = text and not text.startswith("file://")
                return str(Path(os.path.expanduser(text)).absolute()) if is_path else text
        start = 0 if cls._prefix else text.index("://") + len("://")
        # A root with no bucket before it keeps its slash.
        return text[:start] + (text[start:].rstrip("/") or text[start : start + 1])

    @classmethod
    def _get_kwargs_from_urls(cls, path: str) -> dict[str, str]:
        return {} if cls._prefix else {"scheme": scheme_of(cls._strip_protocol(path))}

    @classmethod
    def _parent(cls, path: Any) -> str:
        text: str = cls._strip_protocol(path)
        head, mark, rest = ("", "", text) if cls._prefix else text.rpartition("://")
        above, slash, _ = rest.rpartition("/")
        return head + mark + ((above or slash) if slash else rest)

    def _uri(self, path: Any) -> str:
        return f"{self._prefix}{self._strip_protocol(path)}"

    def _describe(self, entry: Entry, is_listed: bool = True) -> dict[str, Any]:
        # fsspec walks into whatever is listed as a directory, and a link may lead in a circle.
        is_detour = is_listed and entry.is_link and entry.kind == "directory"
        return {
            "name": entry.uri.removeprefix(self._prefix),
            "type": "other" if is_detour else entry.kind,
            "size": entry.size if entry.kind == "file" else 0,
            "islink": entry.is_link,
            "mtime": entry.modified and entry.modified.timestamp(),
            "version": entry.version and entry.version.hex(),
        }

    def info(self, path: Any, **kwargs: Any) -> dict[str, Any]:
        return self._describe(self._files.stat(self._uri(path)), is_listed=False)

    def exists(self, path: Any, **kwargs: Any) -> bool:
        return self._files.exists(self._uri(path))

    def isfile(self, path: Any) -> bool:
        # pyarrow asks this before it opens a file, and would report a refusal as an absence.
        try:
            return self._files.stat(self._uri(path)).kind == "file"
        except (FileNotFoundError, NotADirectoryError):
            return False

    def modified(self, path: Any) -> datetime:
        time = self._files.stat(self._uri(path)).modified
        if time is None:
            raise NotImplementedError("this entry has no known time")
        return time

    def ls(self, path: Any, detail: bool = True, **kwargs: Any) -> list[Any]:
        try:
            found = [self._describe(entry) for entry in self._files.list(self._uri(path))]
        except NotADirectoryError:
            found = [self.info(path)]
        return found if detail else [info["name"] for info in found]

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **kwargs: Any,
    ) -> Any:
        if maxdepth is not None:
            # Otherwise a directory that may not be listed would pass for an empty one.
            kwargs.setdefault("on_error", _unless_missing)
            return super().find(path, maxdepth, withdirs, detail, **kwargs)
        found = []
        try:
            found.append(self.info(path))
            if found[0]["type"] == "directory":
                found += map(self._describe, self._files.walk(self._uri(path)))
        except OSError as error:
            _unless_missing(error)
        wanted = {it["name"]: it for it in found if withdirs or it["type"] != "directory"}
        return dict(sorted(wanted.items())) if detail else sorted(wanted)

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> list[str]:
        """As fsspec's, but a name that exists is never taken for a pattern."""
        paths = self._strip_protocol(path if isinstance(path, list) else [path])
        if kwargs.pop("assume_literal", False):
            plain, rest = paths, []
        else:
            plain = [one for one in paths if glob.has_magic(one) and self.exists(one)]
            rest = sorted(set(paths).difference(plain))
        expand = functools.partial(super().expand_path, recursive=recursive, maxdepth=maxdepth)
        found = expand(plain, assume_literal=True, **kwargs) if plain else []
        return sorted({*found, *(expand(rest, **kwargs) if rest or not plain else [])})

    def mkdir(self, path: Any, create_parents: bool = True, **kwargs: Any) -> None:
        if not self._is_store(path):
            if create_parents:
                self.makedirs(self._parent(path), exist_ok=True)
            self._files.mkdir(self._uri(path))

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        if not exist_ok:
            self.mkdir(path)
        elif not self._is_store(path):
            self._files.mkdir(self._uri(path), parents=True)

    def _is_store(self, path: Any) -> bool:
        """fsspec makes the parent of each file that it writes. In a store that would be litter."""
        return "implicit-directories" in self._files.capabilities(self._uri(path))

    def rmdir(self, path: Any) -> None:
        if self.info(path)["type"] != "directory":
            raise NotADirectoryError("rmdir takes a directory; use rm for a file")
        self.rm_file(path)

    def rm_file(self, path: Any) -> None:
        self._files.remove(self._uri(path))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        named = self._strip_protocol(path if isinstance(path, list) else [path])
        if not named:
            return
        if os.getcwd() in map(self._uri, named):
            raise ValueError("refusing to remove the working directory; leave it first")
        is_whole = recursive and maxdepth is None
        paths = self.expand_path(named, recursive=recursive and not is_whole, maxdepth=maxdepth)
        try:
            self._files.remove_many(map(self._uri, reversed(paths)), recursive=is_whole)
        except ExceptionGroup as group:
            # In a store, a directory that matched has gone with its last file.
            for failure in group.exceptions:
                if len(paths) == 1 or not isinstance(failure, FileNotFoundError):
                    raise failure from None

    def cp_file(self, path1: Any, path2: Any, **kwargs: Any) -> None:
        refuse_escape(self._uri(path1), self._uri(path2))
        if self.info(path1)["type"] == "directory":
            self.makedirs(path2, exist_ok=True)
        else:
            self.makedirs(self._parent(path2), exist_ok=True)
            self._files.copy(self._uri(path1), self._uri(path2))

    def get_file(
        self, rpath: Any, lpath: Any = None, callback: Any = DEFAULT_CALLBACK, **kwargs: Any
    ) -> None:
        if isfilelike(lpath) or kwargs.get("outfile") is not None or self.isdir(rpath):
            super().get_file(rpath, lpath, callback, **kwargs)
        else:
            local = make_path_posix(lpath)
            os.makedirs(os.path.dirname(local), exist_ok=True)
            self._files.copy(self._uri(rpath), local, progress=_telling(callback))

    def put_file(
        self,
        lpath: Any,
        rpath: Any,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **kwargs: Any,
    ) -> None:
        if mode == "create" or self._intrans or os.path.isdir(lpath):
            super().put_file(lpath, rpath, callback, mode, **kwargs)
        else:
            self.makedirs(self._parent(rpath), exist_ok=True)
            self._files.copy(make_path_posix(lpath), self._uri(rpath), progress=_telling(callback))

    def copy(self, path1: Any, path2: Any, *args: Any, **kwargs: Any) -> None:
        super().copy(*as_typed(self, path1, self, path2), *args, **kwargs)

    def get(self, rpath: Any, lpath: Any, *args: Any, **kwargs: Any) -> None:
        super().get(*as_typed(self, rpath, LocalFileSystem(), lpath), *args, **kwargs)

    def put(self, lpath: Any, rpath: Any, *args: Any, **kwargs: Any) -> None:
        super().put(*as_typed(LocalFileSystem(), lpath, self, rpath), *args, **kwargs)

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Moves through the runtime, which renames where it can, and removes no source before its
        copy is whole. A directory always moves with all that it holds."""
        if maxdepth is not None:
            raise ValueError("mv cannot move part of a tree; use copy and rm with maxdepth")
        if isinstance(path2, list):
            pairs = list(zip(path1, path2, strict=True))
        elif isinstance(path1, list) or (glob.has_magic(str(path1)) and not self.exists(path1)):
            pairs = [(one, into(path2, one)) for one in self.expand_path(path1)]
        elif str(path1).endswith("/") and self.isdir(path2):
            pairs = [(one, into(path2, one)) for one in self.ls(path1, detail=False)]
        elif self._uri(path1) == self._uri(path2):
            return
        else:
            is_into = str(path2).endswith("/") or self.isdir(path2)
            pairs = [(path1, into(path2, path1) if is_into else path2)]
        if len({self._uri(target) for _, target in pairs}) < len(pairs):
            raise FileExistsError("two sources would move to one name; move them separately")
        turns = {self._uri(source): turn for turn, (source, _) in enumerate(pairs)}
        if any(turns.get(self._uri(target), 0) > turn for turn, (_, target) in enumerate(pairs)):
            raise FileExistsError("a source would be replaced before it has moved; move it first")
        for source, target in pairs:
            # No directory is made for a source that is missing.
            self.info(source)
            self.makedirs(self._parent(target), exist_ok=True)
            self._files.move(self._uri(source), self._uri(target))

    def cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **kwargs: Any
    ) -> bytes:
        with self._files.open(self._uri(path), "rb") as file:
            first, last = bounds(file, start, end)
            return file.read_at(first, None if last is None else last - first)

    def cat_ranges(
        self,
        paths: list[Any],
        starts: Any,
        ends: Any,
        max_gap: int | None = None,
        on_error: str = "return",
        **kwargs: Any,
    ) -> list[bytes | Exception]:
        """Opens each file once, and fetches its ranges together."""
        starts, ends = (it if isinstance(it, list) else [it] * len(paths) for it in (starts, ends))
        wanted = defaultdict(list)
        for index, (path, *_) in enumerate(zip(paths, starts, ends, strict=True)):
            wanted[self._uri(path)].append(index)
        results: dict[int, bytes | Exception] = {}
        for uri, indices in wanted.items():
            try:
                with self._files.open(uri, "rb") as file:
                    size = file.size
                    spans = [bounds(file, starts[index], ends[index]) for index in indices]
                    if size is None:
                        parts = [self.cat_file(uri, *pair) for pair in spans]
                    else:
                        clipped = [range(size)[first:last] for first, last in spans]
                        parts = file.read_ranges((it.start, it.stop) for it in clipped)
                results.update(zip(indices, parts, strict=True))
            except Exception as error:
                if on_error != "return":
                    raise
                results.update(dict.fromkeys(indices, error))
        return [results[index] for index in range(len(paths))]

    def pipe_file(self, path: Any, value: Any, mode: str = "overwrite", **kwargs: Any) -> None:
        with self.open(path, "xb" if mode == "create" else "wb") as file:
            file.write(value)

    def open(self, path: Any, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
        action, is_binary = parse_mode(mode)
        if is_binary or action == "r" or args or kwargs.get("compression"):
            return super().open(path, mode, *args, **kwargs)
        text = {key: kwargs.pop(key, None) for key in ("encoding", "errors", "newline")}
        return TextWriter(super().open(path, f"{action}b", **kwargs), **text)

    def _open(
        self, path: Any, mode: str = "rb", autocommit: bool = True, **kwargs: Any
    ) -> FileReader | CachedReader | FileWriter:
        action, _ = parse_mode(mode)
        if action == "r":
            file = self._files.open(self._uri(path), "rb")
            has_cache = kwargs.get("cache_type") and file.size is not None
            return CachedReader(self, path, file, **kwargs) if has_cache else file
        try:
            writer = self._files._create(self._uri(path), action)
        except FileNotFoundError:
            self.makedirs(self._parent(path), exist_ok=True)
            writer = self._files._create(self._uri(path), action)
        return (Writer if autocommit else DeferredWriter)(writer, mode)


@functools.cache
def class_for(scheme: str) -> type[FileSystem]:
    """The filesystem of one scheme, whose paths are `bucket/key` as fsspec's usually are."""
    members = {"protocol": scheme, "_prefix": f"{scheme}://", "__module__": "plugbay.fsspec"}
    return type(f"FileSystem_{scheme}", (FileSystem,), members)


def _restore(
    prefix: str, args: tuple[Any, ...], options: dict[str, Any], added: Iterable[tuple[str, Any]]
) -> FileSystem:
    for path, given in added:
        plugbay.load_plugin(path, dict(given))
    return (class_for(prefix.removesuffix("://")) if prefix else FileSystem)(*args, **options)


def _unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def _telling(callback: Any) -> Callable[[Progress], None] | None:
    def tell(progress: Progress) -> None:
        callback.set_size(progress.total_bytes)
        callback.absolute_update(progress.bytes)

    return None if callback is DEFAULT_CALLBACK else tell
