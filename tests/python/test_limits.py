"""Each limit in docs/limits.md is enforced under a memory cap, and what is just inside it works."""

import resource
import struct
import subprocess
import zipfile

import numpy as np
import onnx
import pytest

from onnx_models import field, model, node, parse, save
from tensor_files import npy_with_header, safetensors_with_header

X = {"x": (np.float32, [1])}
RUN = ("run", "model.onnx", "--random-inputs", "--threads", 1)


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    # A guard against work that grows with what a file claims, not a measure of speed.
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


@pytest.fixture
def refusal(plugbay):
    """Gives the error of a command, or of running a model or a model's bytes."""

    def refuse(first, *args):
        if not isinstance(first, str):
            content = first if isinstance(first, bytes) else first.SerializeToString()
            (plugbay.folder / "model.onnx").write_bytes(content)
            first, *args = *RUN, *args
        message = plugbay.fails(first, *args, preexec_fn=cap)
        assert len(message) < 500
        return message

    return refuse


@pytest.fixture
def shapes(plugbay):
    """Gives the shapes of a model's outputs."""

    def run(built):
        save(built, plugbay.folder / "model.onnx")
        return [output["shape"] for output in plugbay.json(*RUN)["outputs"]]

    return run


def filled(*sizes):
    """The text of nodes that make `big`, which takes no memory whatever its sizes."""
    return f"sizes = Constant<value_ints = {list(sizes)}>()  big = Expand(x, sizes)"


def of_rank(rank):
    axes = {"axes": np.arange(1, rank)}
    return model([node("Unsqueeze", "x axes", "y")], X, ["y"], axes)


def test_a_tensor_has_at_most_64_dimensions(refusal, shapes):
    assert shapes(of_rank(64)) == [[1] * 64]
    assert "the most is 64" in refusal(of_rank(65))
    assert "the most is 64" in refusal(model([], {"x": (np.float32, [1] * 65)}, ["x"]))


def test_a_tensor_s_size_fits_63_bits(refusal, shapes):
    def size_of(*sizes):
        return parse(f"g (float[1] x) => (y) {{ {filled(*sizes)}  y = Size(big) }}")

    assert shapes(size_of(2**30, 2**31 - 1)) == [[]]
    assert "overflows 63 bits" in refusal(size_of(2**30, 2**31))
    assert "overflows 63 bits" in refusal(size_of(2**40, 0, 2**40))


def split(count):
    nodes = f"{filled(count)}  all = SplitToSequence(big)  y = SequenceLength(all)"
    return parse(f"g (float[n] x) => (y) {{ {nodes} }}")


def test_a_sequence_holds_at_most_a_million_tensors(refusal, shapes):
    assert shapes(split(2**20)) == [[]]
    assert "more than 1048576 tensors" in refusal(split(2**20 + 1))
    assert "more than 1048576 tensors" in refusal(split(2**40))


def test_a_scan_of_more_steps_is_refused_before_it_starts(refusal):
    scan = "y = Scan(big) <num_scan_inputs = 1, body = b (s) => (t) { t = Neg(s) }>"
    assert "1048576" in refusal(parse(f"g (float[1] x) => (y) {{ {filled(2**20 + 1)} {scan} }}"))


@pytest.mark.parametrize(
    "loop",
    [
        'y = Loop("", "") <body = b (i, c) => (c, t) { t = Neg(x) }>',
        """none = SequenceEmpty()
        all = Loop("", "", none) <body = b (i, c, s) => (c, t) { t = SequenceInsert(s, x) }>
        y = SequenceLength(all)""",
    ],
    ids=["scan output", "sequence"],
)
def test_an_endless_loop_does_not_gather_tensors_until_memory_runs_out(refusal, loop):
    assert "more than 1048576 tensors" in refusal(parse(f"g (float[1] x) => (y) {{ {loop} }}"))


def wrapped(graph):
    return b"\x08\x08" + field(7, graph) + field(8, b"\x10\x11")


MANY = 10_000_000
CROWDS = {
    "nodes": lambda: wrapped(field(1, b"") * MANY),
    "weights": lambda: wrapped(field(5, b"") * MANY),
    "attributes": lambda: wrapped(field(1, field(5, b"") * MANY)),
    "nodes of a subgraph": lambda: wrapped(field(1, field(5, field(6, field(1, b"") * MANY)))),
    "functions": lambda: wrapped(b"") + b"\xca\x01\x00" * MANY,
}


@pytest.mark.parametrize("crowd", CROWDS)
def test_a_model_has_at_most_two_million_parts(refusal, crowd):
    assert "more than 2097152 nodes, attributes, weights" in refusal(CROWDS[crowd]())


def test_a_model_has_at_most_eight_million_names(refusal):
    assert "more than 8388608 names" in refusal(wrapped(field(1, field(1, b"") * 5 * MANY)))


def test_subgraphs_nest_at_most_32_deep(refusal, plugbay):
    def nest(depth):
        graph = field(12, field(1, b"x"))
        for level in range(depth):
            branches = [(b"then_branch", graph), (b"else_branch", field(12, field(1, b"x")))]
            choice = field(1, b"c") + field(2, b"y%d" % level) + field(4, b"If")
            choice += b"".join(field(5, field(1, name) + field(6, body)) for name, body in branches)
            graph = field(1, choice) + field(12, field(1, b"y%d" % level))
        inputs = model([], {"c": (np.bool_, []), **X}, []).graph
        return wrapped(graph + inputs.SerializeToString())

    (plugbay.folder / "model.onnx").write_bytes(nest(32))
    plugbay(*RUN)
    assert "nested more than 32 deep" in refusal(nest(33))


def calls(depth, times, innermost="y = Neg(x)"):
    """Functions of which each calls the next so many times."""
    functions = [f"function F{depth} (x) => (y) {{ {innermost} }}"]
    for level in range(1, depth):
        inner = " ".join(f"v{index} = local.F{level + 1}(x)" for index in range(times))
        functions.append(f"function F{level} (x) => (v0) {{ {inner} }}")
    return parse(f"g (float[1] x) => (y) {{ y = local.F1(x) }} {' '.join(functions)}")


def test_functions_nest_at_most_64_deep(refusal, shapes):
    assert shapes(calls(64, 1)) == [[1]]
    assert "nested more than 64 deep" in refusal(calls(65, 1))


def test_expanding_functions_is_bounded_by_its_nodes_and_by_their_size(refusal, shapes):
    assert shapes(calls(14, 2)) == [[1]]
    assert "more than 1048576 nodes" in refusal(calls(21, 2))
    long_list = f"y = Constant<value_ints = {[0] * 100_000}>()"
    assert "more than 1048576 nodes" in refusal(calls(14, 2, long_list))


@pytest.mark.parametrize("name", ["kernel_shape", "strides", "dilations", "pads"])
def test_a_window_s_numbers_are_below_2_to_the_31(refusal, name):
    numbers = {"kernel_shape": [1], name: [2**31] * (2 if name == "pads" else 1)}
    pool = model([node("MaxPool", "x", "y", **numbers)], {"x": (np.float32, [1, 1, 4])}, ["y"])
    assert f"{name} must have" in refusal(pool)


def test_a_split_has_at_most_65536_outputs(refusal, shapes):
    def into(count):
        names = " ".join(f"y{index}" for index in range(count))
        return model([node("Split", "x", names)], {"x": (np.float32, [count])}, ["y0"])

    assert shapes(into(65536)) == [[1]]
    assert "at most 65536" in refusal(into(65537))


def test_an_einsum_has_at_most_256_inputs(refusal, shapes):
    def product(count):
        return model([node("Einsum", "x " * count, "y", equation=",".join("i" * count))], X, ["y"])

    assert shapes(product(256)) == [[]]
    assert "the most is 256" in refusal(product(257))


# Each asks for little but working memory, or for a table or a result that cannot be had.
GREEDY = {
    "DFT": (3, "n = Constant<value_int = 33554467>()  y = DFT<onesided = 1>(x, n)"),
    "TopK": (1, f"{filled(70_000_000)}  y, z = TopK(big, sizes)"),
    "CumSum": (2, f"{filled(1, 70_000_000)}  a = Constant<value_int = 0>()  y = CumSum(big, a)"),
    "Softmax": (2, f"{filled(1, 70_000_000)}  y = Softmax<axis = 0>(big)"),
    "Det": (2, f"{filled(10_000, 10_000)}  y = Det(big)"),
    "MatMul": (1, f"{filled(2**50)}  y = MatMul(big, big)"),
    "MaxPool": (3, "y = MaxPool<kernel_shape = [16000000], pads = [15999999, 0]>(x)"),
    "AveragePool": (4, "y = AveragePool<kernel_shape = [1, 1], pads = [90000000, 0, 0, 0]>(x)"),
    "ConvTranspose": (3, "y = ConvTranspose<output_shape = [2000000000]>(x, x)"),
    "HannWindow": (1, "n = Constant<value_int = 2000000000>()  y = HannWindow(n)"),
}


@pytest.mark.parametrize("op", GREEDY)
def test_working_memory_that_cannot_be_had_is_an_error(refusal, op):
    rank, nodes = GREEDY[op]
    message = refusal(parse(f"g (float{[1] * rank} x) => (y) {{ {nodes} }}"))
    assert op in message
    assert "memory" in message


def test_a_large_tensor_in_place_of_one_number_is_not_widened(refusal):
    flags = f"{filled(200_000_000)}  y = Dropout(v, half, big)"
    model_text = f"g (bool[1] x, float[1] v) => (y) <float half = {{0.5}}> {{ {flags} }}"
    assert "must be a single bool" in refusal(parse(model_text))


def test_overlapping_blocks_take_no_longer_for_a_wider_block(shapes):
    """There is no element at all, yet each of 1,000 places could be reached by 2³¹ taps."""
    wide = 2**31 - 1
    sizes = {"image": np.array([1000]), "block": np.array([wide])}
    columns = node("Col2Im", "x image block", "y", strides=[wide], pads=[wide, 0])
    assert shapes(model([columns], {"x": (np.float32, [0, wide, 1])}, ["y"], sizes)) == [
        [0, 1, 1000]
    ]


def test_names_of_a_megabyte_are_listed_and_not_compared(plugbay):
    long = "x" * 2**20
    nodes = [onnx.helper.make_node("Neg", [long], ["y"], name=long)]
    save(model(nodes, {long: X["x"]}, ["y"]), plugbay.folder / "model.onnx")
    assert long in plugbay(*RUN, "--explain", preexec_fn=cap).stdout
    assert long in plugbay("inspect", "model.onnx", preexec_fn=cap).stdout
    header = {long + "y": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}
    header["z"] = {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}
    (plugbay.folder / "input").write_bytes(safetensors_with_header(header, bytes(8)))
    assert "has no input" in plugbay.fails(*RUN, "--input", "input", preexec_fn=cap)


@pytest.fixture
def as_input(plugbay):
    """Writes a file, and gives the command that has it as the input of a model."""
    save(model([], X, ["x"]), plugbay.folder / "model.onnx")

    def command(content):
        (plugbay.folder / "input").write_bytes(content)
        return (*RUN, "--input", "x=input")

    return command


def test_a_npy_header_has_at_most_10000_bytes(plugbay, refusal, as_input):
    header = "{'descr': '<f4', 'fortran_order': False, 'shape': (1,)}"
    plugbay(*as_input(npy_with_header(header.ljust(10_000), bytes(4))))
    assert "too long" in refusal(*as_input(npy_with_header(header.ljust(10_001), bytes(4))))


def test_a_safetensors_header_takes_little_memory_whatever_it_holds(plugbay, refusal, as_input):
    def file(extra=b"0", shape=b"1", size=0):
        tensor = b'"x":{"dtype":"F32","shape":[%s],"data_offsets":[0,4]}' % shape
        header = (b'{"__metadata__":[%s],%s}' % (extra, tensor)).ljust(size)
        return struct.pack("<Q", len(header)) + header + bytes(4)

    plugbay(*as_input(file(extra=b'{"":0},' * 3_000_000 + b"0", size=10**8)), preexec_fn=cap)
    assert "a header of 100000001 bytes" in refusal(*as_input(file(size=10**8 + 1)))
    assert "the most is 64" in refusal(*as_input(file(shape=b"1," * 20_000_000 + b"1")))


def test_a_npz_cannot_claim_more_than_deflate_can_give(refusal, as_input, tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", b"")
        archive.getinfo("x.npy").file_size = 2**31 - 1
    assert "more than the archive can hold" in refusal(*as_input((tmp_path / "bomb").read_bytes()))


@pytest.mark.slow
def test_a_pb_holds_under_2_gib(plugbay):
    save(parse(f"g (uint8[1] x) => (big) {{ {filled(2**31)} }}"), plugbay.folder / "model.onnx")
    assert "a .pb holds under 2 GiB" in plugbay.fails(*RUN, "--output", "big.pb")


def test_a_device_that_never_ends_is_refused_by_how_it_starts(refusal, as_input):
    assert "starts with zeros" in refusal("run", "/dev/zero")
    assert "starts with zeros" in refusal(*RUN, "--input", "/dev/zero")


def endless_model(plugbay, **options):
    """The error for a stream that starts as a model does, and never ends."""
    (plugbay.folder / "start").write_bytes(wrapped(b""))
    script = 'cat start /dev/zero | "$0" run /dev/stdin'
    command = ["sh", "-c", script, plugbay.executable]
    settings = {"cwd": plugbay.folder, "env": plugbay.environment(), "text": True}
    done = subprocess.run(command, capture_output=True, check=False, **settings, **options)
    assert done.returncode == 1
    return done.stderr


def test_a_stream_that_outgrows_memory_is_an_error(plugbay):
    assert "do not fit in memory" in endless_model(plugbay, preexec_fn=cap)


@pytest.mark.slow
def test_a_stream_is_read_whole_up_to_4_gib(plugbay):
    assert "has not ended after 4 GiB" in endless_model(plugbay)


def test_a_path_has_at_most_32768_bytes(plugbay, refusal):
    (plugbay.folder / "a").touch()
    assert plugbay("fs", "glob", "{a,%s}" % ("b" * 32764)).stdout == "a\n"
    assert "at most 32768" in refusal("fs", "glob", "{a,%s}" % ("b" * 32765))


def test_a_pattern_has_at_most_64_braces(plugbay, refusal):
    (plugbay.folder / "a").touch()
    assert plugbay("fs", "glob", "{" * 64 + "a" + "}" * 64).stdout == "a\n"
    assert "more than 64 braces" in refusal("fs", "glob", "{" * 65 + "a" + "}" * 65)


def test_at_most_2048_directories_are_made_inside_one_another(plugbay):
    assert "over 2048 directories deep" in plugbay.fails("fs", "mkdir", "-p", "a/" * 16_000)


def test_an_op_has_at_most_1024_threads(refusal):
    assert "at most 1024" in refusal("run", "model.onnx", "--threads", 1025)
