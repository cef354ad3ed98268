"""A test double of a vendor's compiler: ONNX Runtime, or the cpu device, behind `compiler.v1`.

It holds everything that the host gives it to `plugbay.h` and to ONNX's own checker.
"""

import ctypes
import subprocess
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

import compiler_abi as abi
from command import ROOT
from ort import onnxruntime


def build(folder: Path, *definitions: str) -> Path:
    library = folder / "libdouble.so"
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    source, include = ROOT / "tests/fixtures/c/compiler.c", ROOT / "plugin-api/include"
    subprocess.run(["gcc", *flags, *definitions, "-I", include, source, "-o", library], check=True)
    return library


class Refusal(Exception):
    """An error that the double means to give, with its code and its message."""


Runner = Callable[[dict[str, NDArray[Any]]], Iterable[Any]]


def on_cpu(model: onnx.ModelProto) -> Runner:
    """A back end that has every op and dtype, and shows whether a part means what the model did."""
    import plugbay

    loaded = plugbay.load(model.SerializeToString())
    return lambda inputs: loaded.run(inputs).values()


def on_peer(model: onnx.ModelProto) -> Runner:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda inputs: session.run(None, inputs)


def sizes(value: onnx.ValueInfoProto) -> list[int]:
    assert value.type.tensor_type.HasField("shape"), f"{value.name} has no rank"
    return [
        it.dim_value if it.HasField("dim_value") else -1 for it in value.type.tensor_type.shape.dim
    ]


@dataclass
class Part:
    model: onnx.ModelProto
    precision: str
    weights: dict[str, NDArray[Any]]
    was_loaded: bool
    run: Runner
    runs: int = 0

    @property
    def ops(self) -> list[str]:
        return [node.op_type for node in self.model.graph.node]


@dataclass
class Double:
    """A device `double:0` in a runtime of its own. `accepts` may go by the one-node model."""

    library: Path
    accepts: Callable[[onnx.NodeProto], bool] = lambda _: True
    back_end: Callable[[onnx.ModelProto], Runner] = on_peer
    opset: int = 21
    flags: int = 0
    # If there is one, executables are saved and loaded.
    fingerprint: bytes = b""
    options: dict[str, str] = field(default_factory=dict)
    # Called before a compile or a load, and during a save, with that word.
    before: Callable[[str], None] = lambda _: None
    # Every compile raises SIGINT, and waits to be cancelled.
    stalls: bool = False
    omitted: tuple[str, ...] = ()
    parts: list[Part] = field(default_factory=list)
    asked: list[str] = field(default_factory=list)
    # The rules that the host broke.
    complaints: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        import plugbay

        self.native = ctypes.CDLL(str(self.library))
        self.native.double_error.restype = ctypes.c_void_p
        self.slots = {
            name: kind(self.guarded(getattr(self, f"on_{name}")))
            for name, kind in abi.SLOTS.items()
            if name not in ("destroy", *self.omitted)
        }
        self.slots["destroy"] = ctypes.cast(self.native.double_destroy, abi.SLOTS["destroy"])
        if self.stalls:
            self.slots["compile"] = ctypes.cast(self.native.double_stall, abi.SLOTS["compile"])
        table = abi.Compiler(ctypes.sizeof(abi.Compiler), self.opset, self.flags, **self.slots)
        shared = abi.Compiler.in_dll(self.native, "double_compiler")
        ctypes.memmove(ctypes.byref(shared), ctypes.byref(table), ctypes.sizeof(table))
        options = {f"double.{key}": value for key, value in self.options.items()}
        runtime = plugbay.Runtime(plugins=[self.library], options=options, discover=False)
        self.device = runtime.device("double")

    def load(self, model: onnx.ModelProto, **options: Any) -> Any:
        import plugbay

        return plugbay.load(model.SerializeToString(), self.device, **options)

    def destroyed(self) -> int:
        """How many executables have been, by any double of this library."""
        return ctypes.c_uint64.in_dll(self.native, "double_destroyed").value

    def guarded(self, method: Callable[..., int | None]) -> Callable[..., int | None]:
        def call(*arguments: Any) -> Any:
            try:
                return method(*arguments)
            except Refusal as refusal:
                return self.native.double_error(refusal.args[0], refusal.args[1].encode())
            except Exception:
                self.complaints.append(traceback.format_exc())
                return self.native.double_error(abi.INTERNAL, self.complaints[-1].encode())

        return call

    def checked(self, model: onnx.ModelProto) -> onnx.ModelProto:
        assert [(it.domain, it.version) for it in model.opset_import] == [("", self.opset)]
        onnx.checker.check_model(model)
        onnx.shape_inference.infer_shapes(model, check_type=True)
        return model

    def on_supports(self, _: int, pointer: Any) -> None:
        offered = pointer.contents
        model = self.checked(onnx.load_from_string(offered.model.read()))
        (node,) = model.graph.node
        assert node.op_type == offered.op.read().decode()
        held = {it.name: numpy_helper.to_array(it) for it in model.graph.initializer}
        for name, tensor in zip(node.input, offered.inputs[: offered.input_count], strict=True):
            assert bool(name) == bool(tensor)
            if name in held:
                assert tensor.contents.flags & abi.CONSTANT
                assert tensor.contents.at(tensor.contents.data).tobytes() == held[name].tobytes()
        self.asked.append(node.op_type)
        if not self.accepts(node):
            raise Refusal(abi.UNIMPLEMENTED, "it is not on the list")
        try:
            self.back_end(model)
        except Exception as error:
            raise Refusal(abi.UNIMPLEMENTED, str(error)) from None

    def read(self, graph: abi.Graph) -> tuple[onnx.ModelProto, dict[str, NDArray[Any]]]:
        """The model with its weights inside, and those as the host has lent them."""
        model, lent = onnx.load_from_string(graph.model.read()), {}
        weights = {
            it.contents.name.read().decode(): it for it in graph.weights[: graph.weight_count]
        }
        for it in model.graph.initializer:
            if it.data_location == onnx.TensorProto.EXTERNAL:
                tensor = weights.pop(it.name).contents.tensor.contents
                lent[it.name] = array = tensor.at(tensor.data)
                stated = {entry.key: entry.value for entry in it.external_data}
                place = {"offset": str(tensor.data), "length": str(array.nbytes)}
                assert stated == {"location": "*/_ORT_MEM_ADDR_/*", **place}
                assert array.flags.aligned and not self.flags & abi.INLINE_WEIGHTS
                it.CopyFrom(numpy_helper.from_array(array, it.name))
            else:
                assert len(it.raw_data) < 1024 or self.flags & abi.INLINE_WEIGHTS
        assert not weights
        own = model.graph
        made = [name for node in own.node for name in node.output]
        declared = [*own.output, *own.value_info]
        assert sorted(made) == sorted(it.name for it in declared)
        assert own.input and {it.name for it in own.input} <= {i for n in own.node for i in n.input}
        assert [sizes(it) for it in (*own.input, *own.output)] == [
            it.contents.sizes()
            for it in graph.inputs[: graph.input_count] + graph.outputs[: graph.output_count]
        ]
        if self.flags & abi.FIXED_SHAPES:
            assert all(-1 not in sizes(it) for it in (*own.input, *declared))
        assert all(node.op_type in self.asked for node in own.node)
        return self.checked(model), lent

    def prepare(self, graph: abi.Graph, saved: bytes | None, out: Any) -> None:
        model, lent = self.read(graph)
        step = "compile" if saved is None else "load"
        self.before(step)
        assert saved in (None, model.SerializeToString()), "it was given another's entry"
        kept = lent if self.flags & abi.KEEPS_WEIGHTS else {}
        part = Part(model, graph.precision.read().name, kept, step == "load", self.back_end(model))
        self.parts.append(part)
        out[0] = next(index for index, it in enumerate(self.parts) if it is part)

    def on_compile(self, _: int, __: int, graph: Any, out: Any) -> None:
        self.prepare(graph.contents, None, out)

    def on_load(self, _: int, __: int, graph: Any, saved: abi.Str, out: Any) -> None:
        self.prepare(graph.contents, saved.read(), out)

    def on_fingerprint(self, _: int, out: Any) -> None:
        text = ctypes.cast(ctypes.c_char_p(self.fingerprint), ctypes.c_void_p)
        out[0] = abi.Str(text, len(self.fingerprint))

    def on_save(self, _: int, index: int | None, sink: Any) -> Any:
        whole = self.parts[index or 0].model.SerializeToString()
        for piece in (whole[: len(whole) // 2], whole[len(whole) // 2 :]):
            if error := sink.contents.write(sink, piece, len(piece)):
                return error
            self.before("save")
        return None

    def on_run(self, index: int | None, pointer: Any) -> Any:
        part, call = self.parts[index or 0], pointer.contents
        part.runs += 1
        given = zip(part.model.graph.input, call.inputs[: call.input_count], strict=True)
        inputs = {it.name: tensor.contents.on_device() for it, tensor in given}
        try:
            results = part.run(inputs)
        except Exception as error:
            raise Refusal(abi.INVALID_ARGUMENT, str(error)) from None
        for position, result in enumerate(map(np.asarray, results)):
            shape, output = (ctypes.c_int64 * result.ndim)(*result.shape), abi.Tensors._type_()
            dtype = call.outputs[position].contents.dtype
            if failed := call.define_output(pointer, position, dtype, result.ndim, shape, output):
                return failed
            output.contents.on_device()[...] = result
        return None
