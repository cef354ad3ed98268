"""A loopback HTTP server whose replies a test writes, and which can pass requests on to another."""

import contextlib
import http.client
import random
import socket
import ssl
import struct
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from cloud_servers import HOST
from command import HANG


@dataclass(frozen=True)
class Request:
    method: str
    target: str
    headers: dict[str, str]  # With names in lower case.
    body: bytes

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))

    def without(self, *headers: str) -> "Request":
        return replace(self, headers={k: v for k, v in self.headers.items() if k not in headers})


@dataclass(frozen=True)
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    # The connection closes after this many bytes of the body.
    cut: int | None = None
    # What marks the body's end: "length", "chunks" or "close".
    framing: str = "length"


# An answer of `None` resets the connection.
Answer = Callable[[Request], Reply | None]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Server"

    def serve(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        length = int(headers.get("content-length", 0))
        request = Request(self.command, self.path, headers, self.rfile.read(length))
        if len(request.body) < length:
            return
        self.server.requests.append(replace(request, body=request.body[:4096]))
        reply = self.server.answer(request)
        if reply is None:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        else:
            self.send(reply)
        self.close_connection = reply is None or reply.cut is not None or reply.framing == "close"

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def send(self, reply: Reply) -> None:
        body, headers = reply.body, dict(reply.headers)
        if reply.framing == "length":
            headers.setdefault("content-length", str(len(body)))
        elif reply.framing == "chunks":
            headers["transfer-encoding"] = "chunked"
            body = (b"%x\r\n%s\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        self.send_response_only(reply.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: reply.cut])

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()


def _self_signed(certificate: Path) -> ssl.SSLContext:
    key = certificate.with_suffix(".key")
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=tests"
    command += f" -addext subjectAltName=IP:{HOST} -addext basicConstraints=CA:FALSE"
    files = ["-keyout", str(key), "-out", str(certificate)]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context


class Server(ThreadingHTTPServer):
    """Serves within a `with` block. `answer` may be changed at any time.

    With `certificate` it speaks HTTPS, and writes there the certificate that it signs for itself.
    """

    request_queue_size = 256

    def __init__(self, answer: Answer, certificate: Path | None = None) -> None:
        super().__init__((HOST, 0), _Handler)
        self.answer = answer
        self.requests: list[Request] = []
        self.url = f"http{'s' if certificate else ''}://{HOST}:{self.server_port}"
        self.closing = threading.Event()
        if certificate:
            self.socket = _self_signed(certificate).wrap_socket(self.socket, server_side=True)

    def __enter__(self) -> "Server":
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: Any) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()

    def hang(self, _: Request) -> None:
        """An answer that never comes."""
        self.closing.wait()


def forward(url: str, request: Request) -> Reply:
    """The reply of the server at `url`. The Host header is kept, so signatures stay valid."""
    upstream = http.client.HTTPConnection(urlsplit(url).netloc, timeout=HANG)
    with contextlib.closing(upstream):
        upstream.request(request.method, request.target, request.body or None, request.headers)
        reply = upstream.getresponse()
        hop = {"connection", "keep-alive", "transfer-encoding"}
        headers = {k.lower(): v for k, v in reply.getheaders() if k.lower() not in hop}
        return Reply(reply.status, reply.read(), headers)


class Flaky:
    """An answer that fails a seeded share of another's requests, and counts how."""

    KINDS = ("429", "503", "reset", "cut body", "lost reply")

    def __init__(self, sound: Callable[[Request], Reply], share: float, seed: int) -> None:
        self.sound, self.share, self.random = sound, share, random.Random(seed)
        self.faults: list[str] = []

    def __call__(self, request: Request) -> Reply | None:
        if self.random.random() >= self.share:
            return self.sound(request)
        kind = self.random.choice(self.KINDS)
        self.faults.append(kind)
        if kind.isdigit():
            return Reply(int(kind), b"try again later")
        if kind == "reset":
            return None
        reply = self.sound(request)
        if kind == "lost reply" or not reply.body:
            return None
        return replace(reply, cut=self.random.randrange(len(reply.body)))
