"""A client of `plugbay serve` that has only the published schema, protoc and Google's gRPC."""

import functools
import itertools
import queue
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import grpc
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_tools import protoc
from numpy.typing import NDArray

from command import ROOT
from servers import SOON, Server

# DLPack's type code times 256, plus the bits.
FLOAT32, INT64 = 2 * 256 + 32, 64


@functools.cache
def schema() -> Any:
    """The classes of the messages, and the path of the method."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "set"
        assert not protoc.main(
            ["protoc", f"-I{ROOT}/plugins/proxy", f"-o{output}", "plugbay.proto"]
        )
        (file,) = descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file
    described = descriptor_pool.DescriptorPool().Add(file)
    classes = described.message_types_by_name.items()
    (service,) = described.services_by_name.values()
    return SimpleNamespace(
        method=f"/{service.full_name}/{service.methods[0].name}",
        **{name: message_factory.GetMessageClass(it) for name, it in classes},
    )


def floats(buffer: int, *shape: int, **more: Any) -> dict[str, Any]:
    return {"dtype": FLOAT32, "shape": shape, "buffer": buffer, **more}


class Session:
    """Keywords are the fields of a request."""

    def __init__(self, server: Server, device: str = "cpu:0", token: str | None = None) -> None:
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self._channel = grpc.insecure_channel(server.authority, options)
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._numbers = itertools.count(1)
        token = server.token if token is None else token
        self._replies = self._channel.stream_stream(schema().method)(
            iter(self._requests.get, None),
            metadata=[("authorization", f"Bearer {token}")] if token else [],
            timeout=SOON,
        )
        if device:
            self.succeeds(open_device=device)

    def close(self) -> None:
        self._requests.put(None)
        self._channel.close()

    def send_bytes(self, message: bytes) -> None:
        self._requests.put(message)

    def send(self, **fields: Any) -> None:
        self.send_bytes(schema().Request(**fields).SerializeToString())

    def call(self, **fields: Any) -> Any:
        self.send(call=(number := next(self._numbers)), **fields)
        pieces = b""
        for reply in map(schema().Reply.FromString, self._replies):
            if reply.call == number and not reply.HasField("progress"):
                pieces += reply.data
                if not reply.more:
                    reply.data = pieces
                    return reply
        raise AssertionError("the session ended with no reply")

    def succeeds(self, **fields: Any) -> Any:
        reply = self.call(**fields)
        assert not reply.HasField("error"), reply.error
        return reply

    def refusal(self, **fields: Any) -> str:
        """The code and message of a call that fails, or that ends the session."""
        try:
            error = self.call(**fields).error
        except grpc.RpcError as ending:
            return f"{ending.code().name}: {ending.details()}"
        (code,) = (it.name for it in grpc.StatusCode if it.value[0] == error.code)
        return f"{code}: {error.message}"

    def upload(self, buffer: int, values: NDArray[Any]) -> None:
        new = [{"id": buffer, "size": values.nbytes}]
        self.succeeds(allocate=new, write={"buffer": buffer}, data=values.tobytes())

    def download(self, buffer: int, count: int) -> NDArray[np.float32]:
        reply = self.succeeds(read={"buffer": buffer, "length": 4 * count})
        return np.frombuffer(reply.data, np.float32)
