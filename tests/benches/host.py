"""Times the host's own work beside ONNX Runtime on one thread: models whose kernels cost little."""

import statistics
import sys
import timeit
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx

import staging
from command import Arrays
from onnx_models import model, node
from ort import onnxruntime

ROUNDS = 31


def small_nodes(count: int) -> onnx.ModelProto:
    """A chain on [rows, 4, 4], in which neither runtime has anything to fuse."""
    nodes, last = [], "x"
    for index in range(count // 5):
        a, b, c, d, e = (f"{letter}{index}" for letter in "abcde")
        nodes += [
            node("MatMul", f"{last} w", a),
            node("Transpose", a, b, perm=[0, 2, 1]),
            node("Softmax", b, c),
            node("Sub", f"{c} {last}", d),
            node("Tanh", d, e),
        ]
        last = e
    weights = {"w": np.random.default_rng(0).standard_normal((4, 4), np.float32) / 8}
    return model(nodes, {"x": (np.float32, ["rows", 4, 4])}, [last], weights)


def works() -> Iterator[tuple[str, onnx.ModelProto, Arrays, int]]:
    """Each with the calls in a round."""
    x = np.random.default_rng(1).standard_normal((1, 4, 4), np.float32)
    yield "2,000 nodes on 4 x 4", small_nodes(2000), {"x": x}, 20
    yield "One Relu", model([node("Relu", "x", "y")], {"x": x}, ["y"]), {"x": x}, 3000
    steps, w, r = np.random.default_rng(2).standard_normal((3, 1, 256, 64), np.float32) / 8
    given = {"x": steps[0, :200, None].copy()}
    lstm = [node("LSTM", "x w r", "y", hidden_size=64)]
    yield "LSTM of 64, 200 steps", model(lstm, given, ["y"], {"w": w, "r": r}), given, 10


def main() -> None:
    sys.path.insert(0, str(staging.stage()))
    import plugbay

    runtime, options = plugbay.Runtime(threads=1), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    print(f"| Work | Plugbay | ONNX Runtime {onnxruntime.__version__} | Ratio |\n|---|---|---|---|")
    for name, built, inputs, calls in works():
        content = built.SerializeToString()
        run = partial(plugbay.load(content, runtime=runtime).run, inputs)
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        peer = partial(session.run, None, inputs)
        for _ in range(3):
            np.testing.assert_allclose([*run().values()], peer(), 1e-3, 1e-4)
        rounds = [
            [timeit.timeit(side, number=calls) / calls * 1e6 for side in (run, peer)]
            for _ in range(ROUNDS)
        ]
        ratio = statistics.median(ours / theirs for ours, theirs in rounds)
        ours, theirs = np.median(rounds, axis=0)
        print(f"| {name} | {ours:,.1f} µs | {theirs:,.1f} µs | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
