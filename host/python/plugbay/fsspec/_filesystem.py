"""fsspec's interface over `plugbay.Files`."""

from __future__ import annotations

import contextlib
import functools
import glob
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.implementations.local import LocalFileSystem, make_path_posix
from fsspec.utils import isfilelike

import plugbay
from plugbay._file_objects import FileReader, FileWriter, TextWriter
from plugbay._files import Entry, Files, Progress, option_key, parse_mode
from plugbay._native import LONGEST_URI
from plugbay._runtime import Added, as_text
from plugbay._secrets import PLACEHOLDER, SecretOption, guard_option, guard_uri
from plugbay.fsspec._open_files import CachedReader, CompressedWriter, DeferredWriter, Writer
from plugbay.fsspec._operands import (
    as_typed,
    bounds,
    copies,
    into,
    is_mistyped,
    names,
    refuse_clashes,
    refuse_escape,
    scheme_of,
)

# fsspec and Dask give these to any filesystem. There is no cache of listings for them to tune.
_GENERAL = ("asynchronous", "loop", "listings_expiry_time", "max_paths", "use_listings_cache")
_MOST_BRACKETS = 256


class _Info(dict[str, Any]):
    """The description of a path, which may be a signed URL."""

    def __repr__(self) -> str:
        return repr({key: guard_uri(it) if key == "name" else it for key, it in self.items()})


class FileSystem(AbstractFileSystem):  # type: ignore[misc]
    """The filesystem of `plugbay://`, whose paths are whole URIs and local paths.

    Args:
        scheme: The scheme that `options` are for. fsspec takes it from the URL.
        pickle_secrets: Whether a pickle of it holds secret options. Otherwise it fails where it is
            unpickled, if it had any.
        options: That scheme's options, such as `endpoint`. They are the `storage_options`.
    """

    __module__ = "plugbay.fsspec"
    protocol = "plugbay"
    # What a path lacks of a URI.
    _prefix = ""

    def __init__(
        self, scheme: str | None = None, *, pickle_secrets: bool = False, **options: Any
    ) -> None:
        super().__init__(**options)
        scheme = self.protocol if self._prefix else scheme
        own = {key: it for key, it in options.items() if key not in _GENERAL and it is not None}
        plugin = Files()._plugin(scheme) if own and scheme else None
        # This is s3fs's word, which pandas adds when it tries again after a refusal.
        if own.pop("anon", False) and plugin:
            keys = ("anonymous", f"{scheme}.anonymous")
            own |= {key: True for key in keys if key in plugin.options}
        if own and scheme is None:
            raise ValueError(f'say which scheme {", ".join(own)} is for, as in scheme="gs"')
        self._files = Files().with_options(scheme, **own) if own and scheme else Files()
        self._pickles_secrets = pickle_secrets
        guarded = (
            (key, guard_option(plugin, option_key(plugin, scheme or "", key), text))
            for key, text in as_text(own)
            if key in options
        )
        self._secrets = {key: text for key, text in guarded if isinstance(text, SecretOption)}

    def __reduce__(self) -> tuple[Any, ...]:
        options, added = self.storage_options, plugbay.default_runtime()._settings.added
        if self._pickles_secrets:
            added = tuple(it._replace(options=as_text(dict(it.options))) for it in added)
        else:
            options = options | self._secrets
        return _restore, (self._prefix, self.storage_args, options, added)

    def to_dict(self, *, include_password: bool = True) -> dict[str, Any]:
        hidden = {} if include_password else dict.fromkeys(self._secrets, PLACEHOLDER)
        return {**super().to_dict(include_password=include_password), **hidden}

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(one) for one in path]
        text = os.fsdecode(path).removeprefix(f"{cls.protocol}://")
        if len(text) > LONGEST_URI:
            raise ValueError(
                f"a path is {len(text)} characters long, and may have at most {LONGEST_URI}"
            )
        if not cls._prefix:
            if text.startswith("file:///"):
                text = unquote(text.removeprefix("file://"), errors="surrogateescape")
            if scheme_of(text) == "file":
                # The runtime refuses what is empty or may be meant as a URI, and says why.
                is_path = text and not text.startswith("file://") and not is_mistyped(text)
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

    def _name(self, path: Any) -> str:
        """The path as fsspec has it, but for a trailing slash in a store. There `a/` is only ever a
        directory, and `a` may be another object."""
        name: str = self._strip_protocol(path)
        if os.fsdecode(path).endswith("/") and not name.endswith("/") and self._is_store(name):
            return f"{name}/"
        return name

    def _uri(self, path: Any) -> str:
        return f"{self._prefix}{self._name(path)}"

    def _describe(self, entry: Entry, name: str | None = None) -> dict[str, Any]:
        """Describes an entry that was listed or, if it has a `name`, asked for."""
        # fsspec walks into whatever is listed as a directory, and a link may lead in a circle.
        is_detour = name is None and entry.is_link and entry.kind == "directory"
        return {
            "name": name or entry.uri.removeprefix(self._prefix),
            "type": "other" if is_detour else entry.kind,
            "size": entry.size if entry.kind == "file" else 0,
            "islink": entry.is_link,
            "mtime": entry.modified and entry.modified.timestamp(),
            "version": entry.version and entry.version.hex(),
        }

    def _listed(self, entries: list[Entry]) -> list[dict[str, Any]]:
        """Describes a listing, without the empty objects that stand beside their directories."""
        folders = {entry.uri for entry in entries if entry.kind == "directory"}
        return [
            self._describe(entry)
            for entry in entries
            if not (entry.kind == "file" and entry.size == 0 and entry.uri in folders)
        ]

    def _stat(self, path: Any) -> Entry:
        """Spark and Hadoop leave an empty object beside a directory, to stand for it."""
        entry = self._files.stat(self._uri(path))
        if entry.kind == "file" and entry.size == 0 and self._can_hide_a_directory(path):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                return self._files.stat(f"{self._uri(path)}/")
        return entry

    def _can_hide_a_directory(self, path: Any) -> bool:
        return {"implicit-directories", "list"} <= self._files.capabilities(self._uri(path))

    def _kind(self, path: Any) -> str | None:
        # fsspec would report a refusal as an absence.
        try:
            return self._stat(path).kind
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _is_link(self, path: Any) -> bool:
        try:
            return self._files.stat(self._uri(path)).is_link
        except (FileNotFoundError, NotADirectoryError):
            return False

    def info(self, path: Any, **kwargs: Any) -> dict[str, Any]:
        return _Info(self._describe(self._stat(path), self._strip_protocol(path)))

    def glob(self, path: Any, maxdepth: int | None = None, **kwargs: Any) -> Any:
        # For each one, fsspec searches all the rest of the name for its end.
        if self._strip_protocol(path).count("[") > _MOST_BRACKETS:
            raise ValueError(f"a pattern may have at most {_MOST_BRACKETS} brackets; use several")
        return super().glob(path, maxdepth, **kwargs)

    def exists(self, path: Any, **kwargs: Any) -> bool:
        return self._files.exists(self._uri(path))

    def isfile(self, path: Any) -> bool:
        return self._kind(path) == "file"

    def isdir(self, path: Any) -> bool:
        return self._kind(path) == "directory"

    def modified(self, path: Any) -> datetime:
        time = self._files.stat(self._uri(path)).modified
        if time is None:
            raise NotImplementedError("this entry has no known time")
        return time

    def ls(self, path: Any, detail: bool = True, **kwargs: Any) -> list[Any]:
        try:
            found = self._listed(self._files.list(self._uri(path)))
        except NotADirectoryError:
            found = [self.info(path)]
        return found if detail else [info["name"] for info in found]

    def walk(
        self,
        path: Any,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = None,
        **kwargs: Any,
    ) -> Any:
        """As fsspec's, but a directory that may not be listed does not pass for an empty one."""
        # fsspec hands only the other arguments down to a subdirectory.
        on_error = kwargs.setdefault("_on_error", on_error or _unless_missing)
        return super().walk(path, maxdepth, topdown, on_error, **kwargs)

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **kwargs: Any,
    ) -> Any:
        found: dict[str, dict[str, Any]] = {}
        for info in self._tree(path, maxdepth, kwargs.get("on_error")):
            if not withdirs and info["type"] == "directory":
                continue
            if (twin := found.setdefault(info["name"], info)) is not info:
                file = info if twin["type"] == "directory" else twin
                found[info["name"]] = file | {"is_also_directory": True}
        return dict(sorted(found.items())) if detail else sorted(found)

    def _tree(self, path: Any, maxdepth: int | None, on_error: Any) -> Iterator[dict[str, Any]]:
        """Describes an entry, and all that is below it."""
        top = None
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            top = self.info(path)
        if top:
            yield top
        # A store describes a directory only to someone who may list it, so only a listing can tell.
        may_be_hidden = (not top or top["size"] == 0) and self._can_hide_a_directory(path)
        if not may_be_hidden and not (top and top["type"] == "directory"):
            return
        if maxdepth is None and on_error is None:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                yield from self._listed(self._files.walk(self._uri(path)))
            return
        for _, directories, files in self.walk(path, maxdepth, on_error=on_error, detail=True):
            yield from directories.values()
            # One with no name is the top itself.
            yield from (info for name, info in files.items() if name)

    def expand_path(
        self,
        path: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        assume_literal: bool = False,
        *,
        _enters_links: bool = True,
        **kwargs: Any,
    ) -> list[str]:
        """As fsspec's, but a name that exists is never taken for a pattern. In a store, a directory
        ends in a slash if it was typed so, or if an object has the same name."""
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        paths = [path] if isinstance(path, str | bytes | os.PathLike) else list(path)
        found: set[str] = set()
        for one in paths:
            name, depth = self._strip_protocol(one), maxdepth
            if assume_literal or not glob.has_magic(name) or self.exists(one):
                tops = [self._name(one)]
                found.update([] if recursive else tops)
            else:
                matches = self.glob(name, maxdepth, detail=True)
                tops = list(names(matches, only_directories=os.fsdecode(one).endswith("/")))
                found.update(tops)
                depth = maxdepth and maxdepth - 1
            for top in tops if recursive and depth != 0 else []:
                if not _enters_links and self._is_link(top):
                    found.add(top)
                    continue
                below = names(self.find(top, depth, withdirs=True, detail=True))
                found.update(top if it == self._strip_protocol(top) else it for it in below)
        if not found:
            raise FileNotFoundError([guard_uri(self._name(one)) for one in paths])
        return sorted(found)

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
        uri = f"{self._prefix}{self._strip_protocol(path)}"
        return "implicit-directories" in self._files.capabilities(uri)

    def rmdir(self, path: Any) -> None:
        if self.info(path)["type"] != "directory":
            raise NotADirectoryError("rmdir takes a directory; use rm for a file")
        self.rm_file(f"{self._strip_protocol(path)}/")

    def rm_file(self, path: Any) -> None:
        self._files.remove(self._uri(path))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        named = path if isinstance(path, list) else [path]
        if not named:
            return
        if os.getcwd() in map(self._uri, named):
            raise ValueError("refusing to remove the working directory; leave it first")
        is_whole = recursive and maxdepth is None
        paths = self.expand_path(named, recursive and not is_whole, maxdepth, _enters_links=False)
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
        if os.path.isdir(lpath):
            # fsspec's walk has passed over it in silence, if it may not be listed.
            os.scandir(lpath).close()
            self.makedirs(rpath, exist_ok=True)
        elif mode == "create" or self._intrans:
            # With `x`, a file that appears meanwhile is not replaced either.
            action = "xb" if mode == "create" else "wb"
            with open(lpath, "rb") as source, self.open(rpath, action) as target:
                callback.set_size(os.fstat(source.fileno()).st_size)
                while data := source.read(self.blocksize):
                    callback.relative_update(target.write(data))
        else:
            self.makedirs(self._parent(rpath), exist_ok=True)
            self._files.copy(make_path_posix(lpath), self._uri(rpath), progress=_telling(callback))

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **kwargs: Any,
    ) -> None:
        """As fsspec's, but what is missing is by default an error in a tree too."""
        pairs = copies(self, *as_typed(self, path1, self, path2), recursive, maxdepth)
        # Directories merge, and replace nothing.
        refuse_clashes(pairs, self._uri, "copied", is_harmless=self.isdir)
        for source, target in pairs:
            try:
                self.cp_file(source, target)
            except FileNotFoundError:
                if on_error != "ignore":
                    raise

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
            sources = path1 if isinstance(path1, list) else self.expand_path(path1)
            pairs = list(zip(sources, path2, strict=True))
        elif isinstance(path1, list) or (glob.has_magic(str(path1)) and not self.exists(path1)):
            pairs = [(one, into(path2, one)) for one in self.expand_path(path1)]
        elif str(path1).endswith("/") and self.isdir(path2) and not self._is_link(path1):
            held = names(self.find(path1, maxdepth=1, withdirs=True, detail=True))
            pairs = [(it, into(path2, it)) for it in held if it != self._strip_protocol(path1)]
        elif self._uri(path1) == self._uri(path2):
            return
        else:
            is_into = str(path2).endswith("/") or self.isdir(path2)
            pairs = [(path1, into(path2, path1) if is_into else path2)]
        refuse_clashes(pairs, self._uri, "moved")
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
        kwargs.update(zip(("block_size", "cache_options", "compression"), args, strict=False))
        if action == "r":
            return super().open(path, mode, **kwargs)
        compression = get_compression(self._strip_protocol(path), kwargs.pop("compression", None))
        if compression and not is_binary:
            # It comes back here for the bytes.
            return super().open(path, mode, compression=compression, **kwargs)
        text = {key: kwargs.pop(key, None) for key in ("encoding", "errors", "newline")}
        file = super().open(path, f"{action}b", **kwargs)
        if compression:
            return CompressedWriter(compr[compression](file, mode=action), file)
        return file if is_binary else TextWriter(file, **text)

    def touch(self, path: Any, truncate: bool = True, **kwargs: Any) -> None:
        try:
            self.pipe_file(path, b"", "overwrite" if truncate else "create")
        except FileExistsError:
            raise NotImplementedError("the time of a file that exists cannot be set") from None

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
        return (Writer if autocommit else DeferredWriter)(self._files, writer, mode)


@functools.cache
def class_for(scheme: str) -> type[FileSystem]:
    """The filesystem of one scheme, whose paths are `bucket/key` as fsspec's usually are."""
    members = {"protocol": scheme, "_prefix": f"{scheme}://", "__module__": "plugbay.fsspec"}
    return type(f"FileSystem_{scheme}", (FileSystem,), members)


def _restore(
    prefix: str, args: tuple[Any, ...], options: dict[str, Any], added: Iterable[Added]
) -> FileSystem:
    for path, given, isolated in itertools.starmap(Added, added):
        plugbay.load_plugin(path, dict(given), isolated=isolated)
    # fsspec finds an instance in its cache by the reprs of its options.
    options = {key: str(it) if isinstance(it, SecretOption) else it for key, it in options.items()}
    return (class_for(prefix.removesuffix("://")) if prefix else FileSystem)(*args, **options)


def _unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def _telling(callback: Any) -> Callable[[Progress], None] | None:
    def tell(progress: Progress) -> None:
        callback.set_size(progress.total_bytes)
        callback.absolute_update(progress.bytes)

    return None if callback is DEFAULT_CALLBACK else tell
