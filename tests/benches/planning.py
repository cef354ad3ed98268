"""How the time to read and plan a graph, or to run a loop, grows when it is ten times larger."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from command import Plugbay, built
from onnx_models import Declared, model, node, parse, save

ROUNDS = 7
X: dict[str, Declared] = {"x": (np.float32, ["batch", "length", 16])}


def chain(size: int) -> onnx.ModelProto:
    ops = ["Relu", "Neg", "Tanh"]
    nodes = [node(ops[i % 3], f"v{i}", f"v{i + 1}") for i in range(size)]
    return model(nodes, {"v0": X["x"]}, [f"v{size}"])


def fan(size: int) -> onnx.ModelProto:
    """One input with many readers, each an output, and one node that reads them all."""
    names = [f"v{i}" for i in range(size)]
    nodes = [node("Add", f"x w{name}", name) for name in names]
    weights = {f"w{name}": np.full(16, i, np.float32) for i, name in enumerate(names)}
    return model([*nodes, node("Concat", " ".join(names), "y", axis=0)], X, [*names, "y"], weights)


BLOCK = """
    mean = ReduceMean<axes = [-1]>(x)  centred = Sub(x, mean)  square = Pow(centred, two)
    variance = ReduceMean<axes = [-1]>(square)  padded = Add(variance, small)  root = Sqrt(padded)
    unit = Div(centred, root)  scaled = Mul(unit, row)  normal = Add(scaled, row)
    sizes = Shape(x)  leading = Gather(sizes, first)  split = Concat<axis = 0>(leading, heads)
    product = MatMul(normal, w)  biased = Add(product, row)  packed = Reshape(biased, split)
    q = Transpose<perm = [0, 2, 1, 3]>(packed)  k = Transpose<perm = [0, 2, 3, 1]>(packed)
    scores = MatMul(q, k)  tamed = Div(scores, two)  weights = Softmax(tamed)
    mixed = MatMul(weights, q)
    turned = Transpose<perm = [0, 2, 1, 3]>(mixed)  merged = Reshape(turned, sizes)
    hidden = MatMul(merged, w)  active = Relu(hidden)  y = Add(active, x)
"""


def transformer(size: int) -> onnx.ModelProto:
    block, nodes = parse(f"g () => () {{ {BLOCK} }}").graph.node, []
    weights = {"two": np.array(2, np.float32), "small": np.array(1e-5, np.float32)}
    weights |= {"first": np.array([0, 1]), "heads": np.array([2, 8])}
    shared, layers = set(weights), size // len(block)
    for layer in range(layers):
        weights[f"w{layer}"] = np.eye(16, dtype=np.float32)
        weights[f"row{layer}"] = np.ones(16, np.float32)
        for step in block:
            nodes.append(copy := onnx.NodeProto.FromString(step.SerializeToString()))
            copy.input[:] = [name if name in shared else f"{name}{layer}" for name in step.input]
            copy.output[:] = [f"x{layer + 1}" if n == "y" else f"{n}{layer}" for n in step.output]
    return model(nodes, {"x0": X["x"]}, [f"x{layers}"], weights)


def branches(size: int) -> onnx.ModelProto:
    choice = """v{1} = If(c) <then_branch = a () => (r) {{ r = local.F(v{0}) }},
                              else_branch = b () => (r) {{ r = Neg(v{0}) }}>"""
    nodes = " ".join(choice.format(i, i + 1) for i in range(size // 4))
    function = "function F (x) => (y) { y = Tanh(x) }"
    return parse(f"g (bool c, float[n] v0) => (v{size // 4}) {{ {nodes} }} {function}")


def loop(size: int) -> onnx.ModelProto:
    """It stacks one output, and builds another as a sequence."""
    return parse(f"""g (float[16] x) => (y, z) <int64 count = {{{size}}}> {{
        none = SequenceEmpty()
        last, all, y = Loop(count, "", x, none) <body = b (i, c, s, list) => (c, t, longer, s) {{
            t = Tanh(s)  longer = SequenceInsert(list, t)
        }}>
        z = ConcatFromSequence<axis = 0>(all)
    }}""")


def compare(plugbay: Plugbay, build: Callable[[int], onnx.ModelProto], size: int, key: str) -> None:
    paths = [save(build(n), plugbay.folder / f"{n}.onnx") for n in (size, 10 * size)]
    args = ["--random-inputs", "--threads", 1]
    times = [[plugbay.json("run", path, *args)[key] for path in paths] for _ in range(ROUNDS)]
    small, large = np.median(times, axis=0)
    print(f"| {build.__name__} | {size} | {small:.1f} | {large:.1f} | {large / small:.1f} |")


def main() -> None:
    print("| Graph | Nodes or turns | ms | ms at ten times that | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        plugbay = Plugbay(built("plugbay"), Path(folder))
        for build in (chain, fan, transformer, branches):
            for size in (500, 5000):
                compare(plugbay, build, size, "load_ms")
        compare(plugbay, loop, 10_000, "first_run_ms")


if __name__ == "__main__":
    main()
