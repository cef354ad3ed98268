"""Where a model came from, and how another process gets the very same one."""

from __future__ import annotations

import errno
import os
import threading
from typing import Any, Self

from plugbay._native import Graph, escaped, without_secrets
from plugbay._runtime import Runtime
from plugbay._secrets import guard_uri


class Origin:
    """One call of `load`. Its pickles are equal to it, and read their graph when it is needed."""

    def __init__(self, runtime: Runtime, uri: str | None, token: bytes) -> None:
        self.runtime, self.uri, self._token = runtime, uri, token
        self._graph: Graph | None = None
        self._mmap = False
        # The process that read the graph.
        self._reader = 0
        # Of a model in a file, its fingerprint once something has needed that.
        self._fingerprint: int | None = None
        # Of an unpickled model that is in no file, its bytes until they are read.
        self._content = b""
        # A lock for each process, since a fork may leave one held.
        self._locks: dict[int, threading.Lock] = {}

    @classmethod
    def loaded(cls, runtime: Runtime, uri: str | None, graph: Graph, mmap: bool = False) -> Self:
        self = cls(runtime, uri, os.urandom(16))
        self._graph, self._reader, self._mmap = graph, os.getpid(), mmap
        return self

    def within(self, runtime: Runtime) -> Origin:
        """The same load in a runtime, whose settings and secrets its pickles then have."""
        if runtime is self.runtime:
            return self
        moved = Origin.loaded(runtime, self.uri, self.graph(), self._mmap)
        moved._fingerprint = self._fingerprint
        return moved

    def __str__(self) -> str:
        return "from bytes" if self.uri is None else without_secrets(self.uri) or escaped(self.uri)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin) and self._token == other._token

    def __hash__(self) -> int:
        return hash(self._token)

    def graph(self) -> Graph:
        process = os.getpid()
        with self._locks.setdefault(process, threading.Lock()):
            # Remote weights are read through open files, which a forked child cannot use.
            if not self._graph or (self._reader != process and self._graph.has_remote_weights()):
                graph = Graph.decode(self._content) if self.uri is None else self._reload(self.uri)
                self._graph, self._reader, self._content = graph, process, b""
            return self._graph

    def _pinned(self) -> int | None:
        if self._fingerprint is None and self._graph:
            self._fingerprint = self._graph.fingerprint()
        return self._fingerprint

    def _reload(self, uri: str) -> Graph:
        since = "since another process loaded the model; load it again there"
        changed = f"{self}: it or a file of its weights has changed {since}"
        try:
            graph = Graph.load(self.runtime, uri, self._mmap)
        except FileNotFoundError as error:
            gone = FileNotFoundError(f"{error}. It is not on this machine, or is gone {since}")
            gone.errno = errno.ENOENT
            raise gone from None
        except (ValueError, NotImplementedError) as error:
            raise OSError(f"{changed}. Now: {error}") from None
        if self._pinned() not in (None, graph.fingerprint()):
            raise OSError(changed)
        return graph

    def __reduce__(self) -> tuple[Any, ...]:
        state: dict[str, object]
        if (uri := self.uri) is None:
            # To keep the bytes that it came as would be to hold each weight twice.
            state = {"_content": self._content or self.graph().encode()}
        else:
            state = {"_fingerprint": self._pinned(), "_mmap": self._mmap}
            uri = uri if self.runtime._settings.pickle_secrets else guard_uri(uri)
        return Origin, (self.runtime, uri, self._token), state
