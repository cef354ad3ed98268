"""Telling whether a file that is opened again has the content that it had in another process."""

from __future__ import annotations

import zlib
from typing import NamedTuple

from plugbay._native import Reader

_CHUNK = 8 << 20
# Reading this much outlasts a tick of the clock from which a local file's version is made.
_SLOW_TO_READ = 64 << 20


class Pin(NamedTuple):
    """What identifies the content of an open file."""

    size: int | None
    version: bytes
    # Where there is no version, or a copy of the file on another machine would have another.
    checksum: int | None

    @staticmethod
    def of(reader: Reader, *, is_local: bool) -> Pin:
        is_needed = is_local or not reader.version
        return Pin(reader.size, reader.version, _checksum(reader) if is_needed else None)

    def fits(self, reader: Reader) -> bool:
        if self.size is None or reader.size != self.size:
            # A stream has no lasting content to compare.
            return self.size is None
        is_same_version = bool(self.version) and reader.version == self.version
        if self.checksum is None or (is_same_version and self.size > _SLOW_TO_READ):
            return is_same_version
        return _checksum(reader) == self.checksum


def _checksum(reader: Reader) -> int:
    checksum, size = 0, reader.size or 0
    for start in range(0, size, _CHUNK):
        checksum = zlib.crc32(reader.read(start, min(_CHUNK, size - start)), checksum)
    return checksum
