"""Writes the inputs that each fuzz target starts from: `fuzz_seeds.py FOLDER TARGET...`."""

import io
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.numpy
from onnx import AttributeProto, helper, numpy_helper

import node_cases
import onnx_models
import stock_client
from command import ROOT
from stock_client import INT64, floats
from tensor_files import encode, sample

LARGEST = 6000


def uris() -> Iterator[bytes]:
    for start in ["", "/", "file:///", "store://b/", "http://me:pw@h/", "layer://store://b/z!/"]:
        for rest in ["a/a/b.txt", "a/\tb", "a/../%C3%A4/.\tx y", "ab?sig=1#f\t../c", ""]:
            yield (start + rest).encode()


def globs() -> Iterator[bytes]:
    patterns = r"* a/* */? **/*.txt a/**/ [a-c]b [!ä]* {a,{b,ä}}*/* \[a\] %2A* store://b/a*/**"
    yield from (pattern.encode() for pattern in patterns.split())


def tensors() -> Iterator[bytes]:
    arrays = [sample("f4"), sample("?", (3,)), sample("i8", ()), sample("f2", (2, 0))]
    for array in arrays:
        yield from (encode(kind, array) for kind in ["npy", "npz", "deflated", "safetensors", "pb"])
    yield encode("npy", np.asfortranarray(sample("i2").astype(">i2")))
    named = dict(zip("xyzw", arrays, strict=True))
    yield safetensors.numpy.save(named)
    np.savez(archive := io.BytesIO(), allow_pickle=False, **named)
    yield archive.getvalue()
    yield helper.make_tensor("x", onnx.TensorProto.INT8, [2], [1, -1]).SerializeToString()
    yield external_weight().SerializeToString()


def manifests() -> Iterator[bytes]:
    manifest = (ROOT / "plugin-api/abi.manifest").read_text()
    found = re.findall(r"field (\S+) offset (\d+) size (\d+)", manifest)
    assert found, "the manifest is not spelt as it was"
    for start in range(0, len(found), 8):
        fields = [f"{offset} {size} {name}" for name, offset, size in found[start : start + 8]]
        yield "\n".join([f"{24 + start} 1 0 plugin-1", *fields]).encode()


def external_weight() -> onnx.TensorProto:
    weight = onnx.TensorProto(name="w", data_type=onnx.TensorProto.FLOAT, dims=[2])
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": "a/../a/b", "offset": "4", "length": "8"}.items():
        weight.external_data.add(key=key, value=value)
    return weight


def rare_models() -> Iterator[onnx.ModelProto]:
    """What no node case has."""
    yield onnx_models.parse("""g (float[n] x) => (y) { y = local.F<k = 2.0>(x) }
        function F <k, j = 1> (x) => (y) { z = local.G(x)  y = Elu<alpha: float = @k>(z) }
        function G (x) => (y) { y = Neg(x) }""")
    yield onnx_models.parse("""g (float[3] x) => (y, z) <int64 count = {4}> {
        none = SequenceEmpty()
        last, all, y = Loop(count, "", x, none) <body = b (i, c, s, list) => (c, t, longer, s) {
            t = Concat<axis = 0>(x, x)  longer = SequenceInsert(list, t)
        }>
        parts = SplitToSequence(x)  part = SequenceAt(parts, count)
        z = ConcatFromSequence<axis = 0>(all)
    }""")
    model = onnx_models.parse("g () => (y) { y = Add(w, s) }")
    model.graph.initializer.append(external_weight())
    parts = [numpy_helper.from_array(a, "s") for a in (sample("f4", (1,)), np.array([[1, 0]]))]
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(parts[0], parts[1], [3, 2]))
    yield model


def passing() -> Iterator[tuple[onnx.ModelProto, list[onnx.TensorProto]]]:
    """ONNX's node cases that run, each with its inputs."""
    entries = node_cases.entries()
    for case in node_cases.collect():
        kinds = {entry.kind for entry in node_cases.listed(case, entries)}
        if case.model and case.data_sets and not kinds - {"random", "near"}:
            inputs = [
                x if isinstance(x, onnx.TensorProto) else numpy_helper.from_array(np.asarray(x))
                for x in case.data_sets[0][0]
            ]
            yield onnx.ModelProto.FromString(case.model.SerializeToString()), inputs


def models() -> Iterator[bytes]:
    yield from (model.SerializeToString() for model in rare_models())
    by_ops = {frozenset(n.op_type for n in model.graph.node): model for model, _ in passing()}
    yield from (model.SerializeToString() for model in by_ops.values())


def add_absent_attributes(node: onnx.NodeProto, rank: int) -> None:
    """Lists the op's other attributes as references, which count as absent until they mutate."""
    if not onnx.defs.has(node.op_type, node.domain):
        return
    present = {attribute.name for attribute in node.attribute}
    for name, schema in sorted(onnx.defs.get_schema(node.op_type, node.domain).attributes.items()):
        if name not in present:
            absent = AttributeProto(name=name, ref_attr_name="absent")
            absent.MergeFrom(schema.default_value)
            absent.type = AttributeProto.AttributeType.Value(str(schema.type).split(".")[-1])
            if absent.type == AttributeProto.INTS:
                absent.ints[:] = [1] * max(rank - 2, 1) * (2 if name == "pads" else 1)
            node.attribute.append(absent)


def graphs() -> Iterator[bytes]:
    """Inputs become the loose initializers that `tests/fuzz/src/graphs.rs` describes."""
    yield from (model.SerializeToString() for model in rare_models())
    groups = defaultdict(list)
    for case in passing():
        groups[frozenset(node.op_type for node in case[0].graph.node)].append(case)
    # Each op gets about the same share, however many cases it has.
    shares = (
        cases[:: -(-len(cases) // (8 if len(ops) == 1 else 1))] for ops, cases in groups.items()
    )
    for model, inputs in itertools.chain.from_iterable(shares):
        graph = model.graph
        for declared, tensor in zip(graph.input, inputs, strict=True):
            data = numpy_helper.to_array(tensor).tobytes()[:128]
            loose = graph.initializer.add(name=declared.name, dims=tensor.dims, raw_data=data)
            # Shapes and axes are constants as a rule. Of the rest, 1 says that the shape is known.
            loose.data_type = tensor.data_type
            if tensor.data_type != onnx.TensorProto.INT64:
                loose.data_location = onnx.TensorProto.EXTERNAL
        del graph.input[:]
        for output in graph.output:
            output.ClearField("type")
        if len(graph.node) == 1:
            add_absent_attributes(graph.node[0], len(inputs[0].dims) if inputs else 0)
        yield model.SerializeToString()


def sessions() -> Iterator[list[dict[str, Any]]]:
    """The fields of each session's requests."""
    values = np.arange(12, dtype=np.float32).tobytes()
    buffers = [{"id": number, "size": 48} for number in (1, 2)]
    write = {"allocate": buffers, "write": {"buffer": 1}, "data": values}
    x, turned = floats(1, 3, 4), floats(1, 4, 3, strides=[1, 4])
    axes = {"dtype": INT64, "shape": [1], "in_data": True}
    ops = {
        "Add": [x, floats(1, 4, offset=12, strides=[-1])],
        "MatMul": [x, turned],
        "NonZero": [turned],
        "Relu": [floats(2, 3, 4)],
        "ReduceSum": [x, axes],
        "Gather": [x, axes],
        "Concat": [x, x],
    }
    weights = {"w": np.ones((4, 4), np.float32)}
    graph = onnx_models.parse("g (float[n,4] x, float[4,4] w) => (y) { y = MatMul(x, w) }")
    for device in ("cpu:0", "bare:0"):
        start: list[dict[str, Any]] = [{"open_device": device}, write]
        end: list[dict[str, Any]] = [{"read": {"buffer": it, "length": 8}} for it in (2, 3)]
        end += [{"synchronize": {}}]
        for name, inputs in ops.items():
            op = {"name": name, "inputs": inputs, "outputs": [{"buffer": 3}]}
            op["attributes"] = [{"name": "axis", "kind": 1, "integers": [0]}] * (name == "Concat")
            asked = [{"supports": op, "data": bytes(8)}] * (device == "cpu:0")
            yield [*start, *asked, {"run_op": op, "data": bytes(8)}, *end]
        part = {"inputs": [floats(1, 2, 2)], "outputs": [floats(2, 2, 2, offset=4, strides=[1, 3])]}
        yield [*start, {"run_op": {"domain": "plugbay", "name": "Copy", **part}}, end[0]]
        pieces: list[dict[str, Any]] = [
            {"data": values[:8], "more": 8},
            {"data": values[:8], "write": {"buffer": 2}},
        ]
        yield [*start, *pieces, {"read": {"buffer": 2, "length": 48}}]
        weight = {"name": "w", "plan": 9, "tensor": floats(0, 4, 4, in_data=True)}
        yield [
            *start,
            {"weight": weight, "data": weights["w"].tobytes()},
            {"plan": {"id": 9, "inputs": ["x"]}, "data": graph.SerializeToString()},
            {"report": 9},
            {
                "run": {
                    "plan": 9,
                    "inputs": [x],
                    "outputs": [{"buffer": 3, "in_data": True}],
                    "most_data": 99,
                }
            },
            *end,
        ]
    calls = [("STAT", b"/share/a/b"), ("LIST", b"/share/a"), ("OPEN_READER", b"/share/ab")]
    files = [{"slot": slot, "file": 1, "locations": [{"path": path}]} for slot, path in calls]
    files += [{"slot": "READ", "file": 1, "ranges": [{"length": 9}]}, {"slot": "CLOSE", "file": 1}]
    yield [{"open_filesystem": {}}, *({"file": call} for call in files)]


def requests() -> Iterator[bytes]:
    for session in sessions():
        messages = (
            stock_client.schema().Request(call=number, **it) for number, it in enumerate(session, 1)
        )
        # A field without its first byte is a message after its length.
        yield b"".join(onnx_models.field(1, it.SerializeToString())[1:] for it in messages)


SEEDS: dict[str, Callable[[], Iterator[bytes]]] = {
    make.__name__: make for make in (uris, globs, tensors, manifests, models, graphs, requests)
}


def write(folder: Path, target: str) -> Path:
    (folder := folder / target).mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(SEEDS[target]()):
        if len(seed) <= LARGEST:
            (folder / f"seed-{index}").write_bytes(seed)
    return folder


if __name__ == "__main__":
    for name in sys.argv[2:]:
        write(Path(sys.argv[1]), name)
