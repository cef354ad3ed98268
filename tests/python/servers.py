"""Starts `plugbay serve` on loopback, measures processes, and relays connections."""

import contextlib
import queue
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from command import Plugbay

# Seconds in which what must happen soon has happened. It is a guard, not a measure of speed.
SOON = 60


def eventually(condition: Callable[[], object], what: Callable[[], object] = str) -> None:
    deadline = time.monotonic() + SOON
    while not condition():
        assert time.monotonic() < deadline, f"it never happened: {what()}"
        time.sleep(0.005)


class Level(NamedTuple):
    """What a process holds."""

    descriptors: int
    threads: int
    children: int
    resident: int

    @classmethod
    def of(cls, process: psutil.Process) -> "Level":
        counts = process.num_fds(), process.num_threads(), len(process.children())
        return cls(*counts, process.memory_info().rss)

    def is_back_to(self, before: "Level", slack: int) -> bool:
        counts = all(now <= then for now, then in zip(self[:3], before[:3], strict=True))
        return counts and self.resident <= before.resident + slack


@dataclass(frozen=True)
class Server:
    process: psutil.Popen
    # The first line that it printed.
    address: str
    log: Path

    @property
    def token(self) -> str:
        return self.address.removeprefix("grpc://").rpartition("@")[0]

    @property
    def authority(self) -> str:
        return self.address.rpartition("@")[2]

    @property
    def port(self) -> int:
        return int(self.address.rpartition(":")[2])

    def sessions(self) -> int:
        """How many it has now, by its log."""
        log = self.log.read_text()
        return log.count("starts a session") - log.count("has ended")


@contextlib.contextmanager
def serving(plugbay: Plugbay, *args: object) -> Iterator[Server]:
    log = plugbay.folder / f"server-{time.monotonic_ns()}.log"
    command = [plugbay.executable, "serve", "-v", *map(str, args)]
    place = {"cwd": plugbay.folder, "env": plugbay.environment(), "text": True}
    with (
        log.open("w") as errors,
        psutil.Popen(command, stdout=subprocess.PIPE, stderr=errors, **place) as process,
    ):
        try:
            address = process.stdout.readline().rstrip("\n")
            assert address, log.read_text()
            yield Server(process, address, log)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    assert "panicked" not in log.read_text()


class Relay:
    """A double of a network to a server: it keeps what crosses, and can be slow or part."""

    def __init__(self, server: Server, round_trip: float = 0) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._port, self._delay = server.port, round_trip / 2
        self._sockets = [self._listener]
        self.address = f"grpc://{server.token}@127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_parted = False
        self.sent, self.received = bytearray(), bytearray()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        for one in self._sockets:
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
            one.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += client, server
                for way in [(client, server, self.sent), (server, client, self.received)]:
                    way[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=way, daemon=True).start()

    def _carry(self, source: socket.socket, target: socket.socket, kept: bytearray) -> None:
        flying: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

        def deliver() -> None:
            with contextlib.suppress(OSError):
                while (item := flying.get())[1]:
                    time.sleep(max(0, item[0] - time.monotonic()))
                    target.sendall(item[1])
                if not self.is_parted:
                    target.shutdown(socket.SHUT_WR)

        threading.Thread(target=deliver, daemon=True).start()
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                if not self.is_parted:
                    kept += data
                    flying.put((time.monotonic() + self._delay, data))
        flying.put((0, b""))

    def messages(self) -> Iterator[bytes]:
        """The gRPC messages that the server has sent on the one connection, which has no TLS."""
        frames, data = bytes(self.received), b""
        while frames:
            end = 9 + int.from_bytes(frames[:3])
            data += frames[9:end] if frames[3] == 0 else b""
            frames = frames[end:]
        while data:
            end = 5 + int.from_bytes(data[1:5])
            yield data[5:end]
            data = data[end:]
