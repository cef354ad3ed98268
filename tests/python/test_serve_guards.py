"""What a server refuses, to a client that is not ours, and where a token may go."""

import re
import socket
import subprocess
import threading
from contextlib import ExitStack, closing

import numpy as np
import onnx
import pytest

from command import ROOT, Plugbay, built
from onnx_models import model, node
from plugbay import Files, Runtime, load, tensor
from servers import SOON, Relay, eventually, serving
from stock_client import INT64, Session, floats

DIGITS = ROOT / "examples/digits"
RUN = ("run", DIGITS / "model.onnx", "--input", DIGITS / "images.npy")
X = np.arange(6, dtype=np.float32)


@pytest.fixture(scope="module")
def server(tmp_path_factory, c_device, frozen):
    folder = tmp_path_factory.mktemp("server")
    (folder / "private.bin").write_bytes(X.tobytes())
    (folder / "shared").mkdir()
    (folder / "shared/open.txt").write_text("for all")
    (folder / "shared/link").symlink_to("../private.bin")
    (folder / "shared/up").symlink_to("..")
    given = ("--session-memory=64MiB", "--share=pub=shared", "--plugin", c_device)
    with serving(Plugbay(built("plugbay"), folder), *given, "--plugin", frozen["later"]) as started:
        yield started


@pytest.fixture
def connect(server):
    """Starts sessions, while another client runs a model over and over."""
    digits = load(DIGITS / "model.onnx", f"{server.address}/cpu:0", runtime=Runtime())
    images, results, is_over = np.load(DIGITS / "images.npy"), [], threading.Event()

    def go_on():
        while not is_over.wait(0.002):
            results.append(list(digits.run(images)["digit"]))

    (bystander := threading.Thread(target=go_on)).start()
    with ExitStack() as stack:
        stack.callback(bystander.join)
        stack.callback(is_over.set)
        yield lambda *args, **more: stack.enter_context(closing(Session(server, *args, **more)))
        so_far = len(results)
        eventually(lambda: len(results) > so_far + 1)
    assert all(result == list(range(10)) for result in results)


def test_the_published_schema_is_enough_for_a_client(connect):
    session = connect()
    session.upload(1, X)
    backwards = floats(1, 6, offset=20, strides=[-1])
    add = {"name": "Add", "inputs": [floats(1, 6), backwards], "outputs": [{"buffer": 2}]}
    assert session.succeeds(run_op=add).tensors[0].shape == [6]
    np.testing.assert_array_equal(session.download(2, 6), X + X[::-1])


@pytest.mark.parametrize(
    "change", [lambda it: "", lambda it: it[:-1], lambda it: it + "0", str.upper]
)
def test_a_wrong_token_is_refused(connect, server, change):
    refusal = connect("", token=change(server.token)).refusal(open_device="cpu:0")
    assert refusal.startswith("UNAUTHENTICATED: the token is wrong")


def test_ids_are_private_to_a_session(connect):
    owner, other = connect(), connect()
    owner.upload(1, X)
    built = model([node("Neg", "x", "y")], {"x": X}, ["y"]).SerializeToString()
    owner.succeeds(plan={"id": 2, "inputs": ["x"]}, data=built)
    negate = {"name": "Neg", "inputs": [floats(1, 6)], "outputs": [{"buffer": 3}]}
    for request in [
        {"read": {"buffer": 1, "length": 4}},
        {"write": {"buffer": 1}},
        {"run_op": negate},
    ]:
        assert other.refusal(**request) == "NOT_FOUND: this session has no buffer 1"
    assert other.refusal(run={"plan": 2}) == "NOT_FOUND: this session has no plan 2"
    other.succeeds(free=[1, 2])
    other.upload(1, X + 1)
    owner.succeeds(run={"plan": 2, "inputs": [floats(1, 6)], "outputs": [{"buffer": 3}]})
    np.testing.assert_array_equal(owner.download(3, 6), -X)


@pytest.mark.parametrize(
    "view",
    [
        floats(1, 7),
        floats(1, 6, offset=4),
        floats(1, 1, offset=2),
        floats(1, 2, strides=[-1]),
        floats(1, 2, 2, strides=[5, 1]),
        floats(1, 3, strides=[2**63 - 1]),
        floats(1, 5, strides=[2**62]),
        floats(1, 2, strides=[-(2**63)]),
        floats(1, 1, offset=2**64 - 4),
    ],
)
def test_a_view_outside_its_buffer_is_refused(connect, view):
    session = connect()
    session.upload(1, X)
    session.upload(2, np.ones(8, np.float32))
    for ends in [(view, {"buffer": 3}), (floats(2, *view["shape"]), view)]:
        refusal = session.refusal(run_op={"name": "Neg", "inputs": ends[:1], "outputs": ends[1:]})
        assert re.fullmatch(
            "OUT_OF_RANGE: a view of .* is outside buffer 1, which has 24 bytes", refusal
        )
    assert "outside buffer 2" in session.refusal(
        read={"buffer": 2, "offset": 2**64 - 1, "length": 2}
    )
    assert "outside buffer 2" in session.refusal(write={"buffer": 2, "offset": 30}, data=b"abc")


@pytest.mark.parametrize("place", ["initializer", "constant", "branch"])
def test_a_graph_with_external_data_is_refused(connect, place):
    weight = onnx.TensorProto(name="w", dims=[6], data_type=onnx.TensorProto.FLOAT, data_location=1)
    weight.external_data.add(key="location", value="private.bin")
    built = model([node("Neg", "w", "y")], {}, ["y"])
    if place == "constant":
        built.graph.node.insert(0, node("Constant", "", "w", value=weight))
    else:
        built.graph.initializer.append(weight)
    if place == "branch":
        choice = node("If", "c", "z", then_branch=built.graph, else_branch=built.graph)
        built = model([choice], {}, ["z"], {"c": np.array(True)})
    refusal = connect().refusal(plan={"id": 1}, data=built.SerializeToString())
    assert re.fullmatch("INVALID_ARGUMENT: the model that was sent: .* an external file.*", refusal)


def test_an_oversized_or_malformed_message_ends_only_its_session(connect):
    too_much = connect().refusal(data=bytes(4 << 20))
    assert too_much.startswith("RESOURCE_EXHAUSTED: a request may have 4194304 bytes")
    assert re.match("RESOURCE_EXHAUSTED: .* names and lists", connect().refusal(free=[1] * 600_000))
    (session := connect()).send_bytes(b"\xff\xff\xff")
    assert session.refusal(synchronize={}).startswith("INVALID_ARGUMENT: a request is not one")


@pytest.mark.parametrize("device", ["cpu:0", "toy:0"])
def test_a_session_has_only_so_much_memory(connect, device):
    session = connect(device)
    session.upload(1, X[:2])
    wide = {"name": "Neg", "inputs": [floats(1, 1 << 25, strides=[0])], "outputs": [{"buffer": 2}]}
    assert re.match("RESOURCE_EXHAUSTED: .*--session-memory", session.refusal(run_op=wide))
    session.send(data=b"x", more=1 << 30)
    assert re.match("RESOURCE_EXHAUSTED: .*--session-memory", session.refusal(plan={"id": 3}))
    size = {"dtype": INT64, "shape": [1], "in_data": True}
    fill = {"name": "Tile", "inputs": [floats(1, 2), size], "outputs": [{"buffer": 4}]}
    assert "--session-memory" in session.refusal(run_op=fill, data=np.int64([1 << 24]).tobytes())
    np.testing.assert_array_equal(session.download(1, 2), X[:2])


@pytest.mark.parametrize("device", ["cpu:0", "toy:0", "later:0"])
def test_a_new_buffer_never_shows_another_sessions_bytes(connect, server, device):
    counts = dict(enumerate([2, 6, 100, 1000, 50_000, 500_000] * 3, 1))
    for turn in range(3):
        first, before = connect(device), server.log.read_text().count("has ended")
        for buffer, count in counts.items():
            first.upload(buffer, np.full(count, 7, np.float32))
        # The memory is freed by the session, or with it.
        if turn:
            first.succeeds(free=counts)
        else:
            first.close()
            eventually(lambda before=before: server.log.read_text().count("has ended") > before)
        second = connect(device)
        for buffer, count in counts.items():
            # A write to a part of it makes the server allocate the whole.
            new = [{"id": buffer, "size": 4 * count}]
            second.succeeds(allocate=new, write={"buffer": buffer, "offset": 4}, data=bytes(1))
            assert not second.download(buffer, count).any()


def test_a_server_does_only_what_a_device_does(connect, server):
    assert "only a child process" in connect("").refusal(describe={})
    assert "connects to no address" in connect("").refusal(open_device=f"{server.address}/cpu:0")


def test_only_what_is_shared_can_be_read_and_nothing_written(connect, server):
    files, folder = Files(Runtime()), server.log.parent
    assert files.list_names(f"{server.address}/") == ["pub"]
    assert files.list_names(f"{server.address}/pub") == ["open.txt"]
    with pytest.raises(NotImplementedError):
        files.write(f"{server.address}/pub/new", b"")
    (session := connect("")).succeeds(open_filesystem={"scheme": "file"})
    for path in [
        "/pub/../private.bin",
        "/pub/link",
        "/pub/up/private.bin",
        f"{folder}/private.bin",
        "/pub/absent",
    ]:
        opening = {"slot": "OPEN_READER", "file": 1, "locations": [{"path": path.encode()}]}
        refusal = session.refusal(file=opening)
        assert re.match("PERMISSION_DENIED|NOT_FOUND", refusal) and str(folder) not in refusal
    for slot in ["OPEN_WRITER", "REMOVE", "REMOVE_TREE", "MAKE_DIRECTORY"]:
        change = {"slot": slot, "file": 1, "locations": [{"path": b"/pub/open.txt"}]}
        assert session.refusal(file=change) == "PERMISSION_DENIED: these files can only be read"
    assert files.read(f"{server.address}/pub/open.txt") == b"for all"


def test_by_default_it_is_on_loopback_with_a_new_token_and_shares_nothing(plugbay):
    with serving(plugbay) as first, serving(plugbay) as second:
        assert re.fullmatch(r"grpc://[0-9a-f]{32}@127\.0\.0\.1:\d+", first.address)
        assert first.token != second.token
        assert [it.laddr for it in first.process.net_connections()] == [("127.0.0.1", first.port)]
        assert plugbay("fs", "ls", f"{first.address}/").stdout == ""
        assert "shares nothing" in plugbay.fails("fs", "cat", f"{first.address}/etc/hostname")
        assert "in use" in plugbay.fails("serve", "--listen", first.authority)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--listen=0.0.0.0:0"], "need TLS; give --tls-cert"),
        (["--listen=[::]:0"], "need TLS; give --tls-cert"),
        (["--listen=7411"], "takes HOST:PORT"),
        (["--share=/srv"], "takes NAME=URI"),
    ],
)
def test_unsafe_or_wrong_arguments_are_refused(plugbay, arguments, words):
    assert words in plugbay.fails("serve", *arguments, status=2)


def test_a_token_comes_from_a_variable_or_a_file_as_users_save_it(plugbay):
    token = "a/b+c=" + "0" * 16
    (plugbay.folder / "token").write_text(f"\ufeff{token}\r\n")
    (plugbay.folder / "empty").write_text("\n")
    assert "it is empty" in plugbay.fails("serve", "--token-file", "empty")
    with serving(plugbay, "--token-file", "token") as server:
        plain = f"--device=grpc://localhost:{server.port}/cpu:0"
        plugbay(*RUN, f"--device={server.address}/cpu:0")
        plugbay.using(PLUGBAY_GRPC_TOKEN=token)(*RUN, plain)
        plugbay.using(PLUGBAY_GRPC_TOKEN_FILE="token")(*RUN, plain)
        plugbay(*RUN, plain, "--option=grpc.token_file=token")
        # An address in place of a token gives it to that server alone.
        scoped = plugbay.using(PLUGBAY_GRPC_TOKEN=server.address)
        scoped(*RUN, f"--device=grpc://{server.authority}/cpu:0")
        with closing(Relay(server)) as relay:
            other = re.sub("//.*@", "//", relay.address)
            assert "there is no token" in scoped.fails(*RUN, f"--device={other}/cpu:0")
            assert not relay.sent


def test_the_token_is_in_nothing_that_is_printed(plugbay, server):
    device, said = f"--device={server.address}/cpu:0", []
    for more in [["-vvv", "--explain"], ["--json", "--profile"], ["--trace=trace.json"]]:
        said += [(done := plugbay(*RUN, device, *more)).stdout, done.stderr]
    said += [(plugbay.folder / "trace.json").read_text(), server.log.read_text()]
    said += [plugbay("inspect", RUN[1], device).stdout]
    said += [plugbay("plugins", "--json", f"--option=grpc.token={server.token}").stdout]
    mistyped = [server.address, f"{server.address}/gpu", f"{server.address}x/cpu:0"]
    mistyped += [
        server.address.replace(*it) + "/cpu"
        for it in [("@", "0@"), ("grpc", "grcp"), ("//", "/"), ("grpc://", "")]
    ]
    said += [plugbay.fails(*RUN, "--device", name) for name in mistyped]
    said += [plugbay.fails("fs", "cat", f"{server.address}/pub/absent")]
    plain = f"--device=grpc://{server.authority}/cpu:0"
    said += [plugbay.using(PLUGBAY_GRPC_TOKEN_FILE=server.token).fails(*RUN, plain)]
    said += [plugbay.fails("serve", "--token-file", server.token)]
    said += [plugbay.attempt("devices", server.address).stderr]
    assert not [text for text in said if server.token in text]


@pytest.fixture
def certificate(tmp_path):
    def make(name, names="IP:127.0.0.1"):
        command = [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
        ]
        command += ["-nodes", "-subj", f"/CN={name}", "-addext", f"subjectAltName={names}"]
        command += ["-addext", "basicConstraints=critical,CA:FALSE"]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        return f"--tls-cert={name}.pem", f"--tls-key={name}.key"

    return make


def test_with_tls_the_token_goes_only_to_the_server_that_is_trusted(plugbay, certificate):
    own, other = certificate("own"), certificate("other")
    assert "own.pem and other.key" in plugbay.fails("serve", own[0], other[1])
    with serving(plugbay, *own) as server, closing(Relay(server)) as relay:
        device = f"--device={relay.address}/cpu:0"
        plugbay.using(PLUGBAY_GRPC_CA="own.pem")(*RUN, device)
        assert "certificate" in plugbay.fails(*RUN, device, "--option=grpc.ca=other.pem")
        renamed = device.replace("127.0.0.1", "localhost")
        assert "not valid for name" in plugbay.fails(*RUN, renamed, "--option=grpc.ca=own.pem")
        assert "if it has TLS" in plugbay.fails(*RUN, device)
        assert server.log.read_text().count("starts a session") == 1


def test_an_address_that_is_not_loopback_gets_tls_whatever_the_options_say(plugbay, certificate):
    """Linux takes a connection to 0.0.0.0 to loopback, but to the client it is any address."""
    certificate("any")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(SOON)
        device = f"--device=grpc://a-token@0.0.0.0:{listener.getsockname()[1]}/cpu:0"
        options = ("--option=grpc.tls=false", "--option=grpc.ca=any.pem")
        command = [plugbay.executable, *RUN, device, *options]
        with subprocess.Popen(command, cwd=plugbay.folder, env=plugbay.environment()) as client:
            with listener.accept()[0] as connection:
                first = connection.recv(1 << 16)
            assert client.wait(SOON) == 1
    assert first.startswith(b"\x16\x03") and b"a-token" not in first


@pytest.mark.slow
def test_a_connection_that_shows_no_token_is_closed(server):
    kept = tensor(X, device=Runtime().device(f"{server.address}/cpu:0"))
    with socket.create_connection(("127.0.0.1", server.port), SOON) as silent:
        while silent.recv(1 << 16):
            pass
    assert (kept + 1).numpy()[0] == 1
