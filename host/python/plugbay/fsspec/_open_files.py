"""Open files, where fsspec expects more of them than `io` does."""

import os
from typing import Any

from fsspec.spec import AbstractBufferedFile

from plugbay._file_objects import FileReader, FileWriter


class CachedReader(AbstractBufferedFile):  # type: ignore[misc]
    """A reader behind one of fsspec's own caches, for a caller that names a `cache_type`."""

    def __init__(self, fs: Any, path: str, file: FileReader, **options: Any) -> None:
        self._file = file
        super().__init__(fs, path, **{**options, "size": file.size})

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._file.read_at(start, end - start)

    def close(self) -> None:
        self._file.close()
        super().close()


class Writer(FileWriter):
    """fsspec leaves the file under a compressor for the garbage collector to close."""

    def _on_neglect(self) -> None:
        if self._process != os.getpid():
            super()._on_neglect()


class DeferredWriter(Writer):
    """A file of a transaction, which commits it or discards it."""

    _is_discarded = False

    def close(self) -> None:
        self._is_closed = True

    def abort(self) -> None:
        self._is_discarded = True
        super().abort()

    discard = abort

    def commit(self) -> None:
        self.close()
        if not self._is_discarded:
            self._writer.commit()
