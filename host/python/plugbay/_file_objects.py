"""The file objects that `Files.open` gives."""

from __future__ import annotations

import copy
import functools
import io
import operator
import os
import sys
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from plugbay import _native
from plugbay._pins import Pin
from plugbay._runtime import absolute
from plugbay._secrets import guard_uri
from plugbay._unwinding import is_closing_after_failure

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

    from plugbay._files import Files

_BUFFER = 128 << 10
_CLOSED = "I/O operation on closed file"


class _Cursor(io.RawIOBase):
    """A position in a file, which the runtime reads at offsets."""

    mode = "rb"

    def __init__(self, reader: _native.Reader) -> None:
        # A text wrapper's repr shows it.
        self.name = guard_uri(reader.uri)
        self._reader: _native.Reader | None = reader
        self._position = 0

    @property
    def reader(self) -> _native.Reader:
        if self._reader is None:
            raise ValueError(_CLOSED)
        return self._reader

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        count = self.reader.read_into(self._position, buffer)
        self._position += count
        return count

    def readall(self) -> bytes:
        rest = self.reader.read(self._position, None)
        self._position += len(rest)
        return rest

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        starts = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.reader.size}
        start = starts.get(whence)
        if start is None:
            raise io.UnsupportedOperation(f"{self.reader} has no known end to seek from")
        position = start + operator.index(offset)
        if position < 0:
            # zipfile and its kin expect this of a file that is shorter than their trailer.
            raise OSError(22, f"{self.reader}: cannot seek before the start")
        self._position = position
        return position

    def close(self) -> None:
        self._reader = None
        super().close()


class FileReader(io.BufferedReader):
    """A file that is open for reading bytes.

    It pickles as its URI, its position and its version or a checksum. Where the file has changed
    since, the unpickled one raises `OSError`.
    """

    size: int | None
    """Its length when it was opened, if the scheme knows that."""

    def __init__(self, files: Files, reader: _native.Reader) -> None:
        self._files, self._cursor, self._shown = files, _Cursor(reader), str(reader)
        self.size = reader.size
        self._lasting = reader.uri if "://" in reader.uri else absolute(reader.uri)
        super().__init__(self._cursor, _BUFFER)

    def read(self, size: int | None = -1, /) -> bytes:
        """Up to `size` bytes, or all the rest. The result is short only at the end."""
        if size is None or size <= _BUFFER:
            return io.BufferedReader.read(self, size)
        # `io` would fetch the last part through its buffer, which takes a second request.
        head = self.read1(size)
        return head + self.read1(size - len(head)) if 0 < len(head) < size else head

    def read_at(self, offset: int, size: int | None = None) -> bytes:
        """Up to `size` bytes from `offset`, or all the rest. The result is short only at the end.

        The position stays, and threads may call this at once.
        """
        _check_counts(offset, size or 0)
        return self._cursor.reader.read(offset, size)

    def read_ranges(self, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        """Each `(start, stop)` whole, fetched together. One that passes the end is an error.

        The position stays, and threads may call this at once.
        """
        pairs = [(start, stop) for start, stop in ranges]
        _check_counts(*(bound for pair in pairs for bound in pair))
        return self._cursor.reader.read_ranges(pairs)

    @functools.cached_property
    def _pin(self) -> Pin:
        is_local = not self._files.capabilities(self._lasting).isdisjoint({"map", "layered"})
        return Pin.of(self._cursor.reader, is_local=is_local)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        uri = self._lasting if self._files._pickles_secrets else guard_uri(self._lasting)
        return _reopen, (self._files, uri, self.tell(), self._pin)

    def __repr__(self) -> str:
        return f"<plugbay.FileReader {self._shown}>"


def _check_counts(*counts: int) -> None:
    if min(counts, default=0) < 0:
        raise ValueError(f"an offset or a size cannot be negative, and one is {min(counts)}")


def _reopen(files: Files, uri: str, position: int, pin: Pin | None = None) -> FileReader | _Refused:
    try:
        file = files.open(uri, "rb")
        if pin and not pin.fits(file._cursor.reader):
            file.close()
            raise OSError(f"{file._shown}: has changed since it was opened; open it again")
    except OSError as error:
        return _Refused(error)
    file.seek(position)
    return file


class _Refused:
    """An unpickled reader whose file has changed or may not be opened, as when its secret was left
    out. It fails at its use, since a pool waits for ever for a task that it could not unpickle."""

    def __init__(self, error: OSError) -> None:
        self._error = error

    def _fail(self, *args: object) -> NoReturn:
        raise copy.copy(self._error)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._fail()

    __enter__ = __exit__ = __iter__ = _fail


class FileWriter(io.BufferedIOBase):
    """A file that is open for writing bytes. `close` commits it.

    Unless it appends or writes in place, nobody sees any of it before then, and it is discarded
    if an exception ends its `with` block, or that of a wrapper which closes it, or if it is never
    closed.
    """

    def __init__(self, writer: _native.Writer, mode: str) -> None:
        self.name, self.mode = guard_uri(writer.uri), mode
        # One that is being handled already has nothing to do with this file.
        self._earlier = sys.exception()
        self._writer, self._process = writer, os.getpid()
        self._is_closed = False

    @property
    def closed(self) -> bool:
        """Whether it was committed or aborted."""
        return self._is_closed

    def writable(self) -> bool:
        """Always true."""
        return True

    def write(self, data: ReadableBuffer, /) -> int:
        """Takes all of `data`, and returns its length. A failure aborts the file."""
        return self._open_writer().write(data)

    def flush(self) -> None:
        """Makes what was written visible, if the file appends or writes in place."""
        self._open_writer().flush()

    def tell(self) -> int:
        """How many bytes the file holds, with those not yet committed."""
        return self._open_writer().position

    def close(self) -> None:
        """Commits what was written, unless a `with` block is closing it after an exception."""
        if not self._is_closed and is_closing_after_failure(self._earlier):
            self._on_failure()
        if not self._is_closed:
            self._is_closed, self._earlier = True, None
            self._commit()

    def _commit(self) -> None:
        self._writer.commit()

    def abort(self) -> None:
        """Closes the file, and discards whatever is not yet visible."""
        self._is_closed, self._earlier = True, None
        self._writer.abort()

    def _open_writer(self) -> _native.Writer:
        if self._is_closed:
            raise ValueError(_CLOSED)
        return self._writer

    def _on_failure(self) -> None:
        # A commit after Ctrl-C would fail, and its error would hide the `KeyboardInterrupt`.
        if self._writer.is_atomic or self._writer.is_cancelled:
            self.abort()

    def _on_neglect(self) -> None:
        """Keeps the `close` that follows from committing what may be half of a file."""
        if self._process != os.getpid():
            self._is_closed = True
        elif not self._is_closed and self._writer.is_atomic:
            self.abort()
            message = f"{self._writer} was never closed, so it was not written; use a with block"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    @_native.retried_if_interrupted
    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            self._on_failure()
        self.close()

    def __del__(self) -> None:
        self._on_neglect()
        self.close()

    def __repr__(self) -> str:
        return f"<plugbay.FileWriter {self._writer} mode={self.mode!r}>"


class TextWriter(io.TextIOWrapper):
    """Text over a `FileWriter`, which is discarded in the same cases. `buffer` is that writer."""

    _file: FileWriter | None = None

    def __init__(self, file: FileWriter, **options: Any) -> None:
        # Only of a file that can seek does `io` ask whether it is at the start, where a byte order
        # mark belongs. Otherwise UTF-16 would get none, and "utf-8-sig" one at each append.
        vars(file)["seekable"] = lambda: True
        try:
            # Text that `io` has gathered is lost if Ctrl-C comes as it is passed on.
            super().__init__(file, write_through=not file._writer.is_atomic, **options)
        except BaseException:
            file.abort()
            raise
        finally:
            del vars(file)["seekable"]
        self._file = file

    def detach(self) -> Any:
        self._file = None
        return super().detach()

    @_native.retried_if_interrupted
    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None and self._file is not None:
            self._file._on_failure()
        self.close()

    def __del__(self) -> None:
        if self._file is not None:
            self._file._on_neglect()
            self.close()
