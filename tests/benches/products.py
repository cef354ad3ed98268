"""Times the matrix products of SmolLM2-135M alone, beside ONNX Runtime.

The weights are random. So those in float32 need all their bits, as the real model's do not.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from model import Work, compare
from numpy.typing import NDArray

import onnx_models as models
from command import Plugbay, built
from ort import onnxruntime

LAYERS, WIDTH, PROJECTED, INNER, VOCABULARY, BLOCK = 30, 576, 960, 1536, 49152, 32
# The type of A, the bits of a weight if it is quantised, and then the accuracy_level.
KINDS: dict[str, tuple[type[np.floating[Any]], int | None, int]] = {
    "float32": (np.float32, None, 0),
    "float16": (np.float16, None, 0),
    "4 bits": (np.float32, 4, 0),
    "4 bits by int8": (np.float32, 4, 4),
    "8 bits by int8": (np.float32, 8, 4),
}
# The rows of A, and the timed runs in a round.
ROWS = {1: 15, 4: 7, 128: 1}


def products(kind: str) -> onnx.ModelProto:
    """Each product keeps its input's size about as it is."""
    (dtype, bits, level), random = KINDS[kind], np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: dict[str, NDArray[Any]] = {
        name: np.array([value]) for name, value in (("start", 0), ("end", WIDTH), ("axis", 1))
    }

    def call(op: str, inputs: str, **attributes: Any) -> str:
        nodes.append(models.node(op, inputs, y := f"y{len(nodes)}", **attributes))
        return y

    def weight(values: NDArray[Any]) -> str:
        weights[name := f"w{len(weights)}"] = values
        return name

    def noise(rows: int, columns: int, span: float) -> str:
        return weight(((random.random((rows, columns), np.float32) - 0.5) * span).astype(dtype))

    def product(x: str, k: int, n: int) -> str:
        if bits is None:
            return call("MatMul", f"{x} {noise(k, n, 3 / k**0.5)}")
        codes = weight(random.integers(0, 256, (n, k // BLOCK, BLOCK * bits // 8), np.uint8))
        inputs = f"{x} {codes} {noise(n, k // BLOCK, 11 / 2**bits / k**0.5)}"
        layout = {"K": k, "N": n, "bits": bits, "block_size": BLOCK, "accuracy_level": level}
        return call("MatMulNBits", inputs, domain="com.microsoft", **layout)

    x = "x"
    for _ in range(LAYERS):
        x = product(call("Slice", f"{product(x, WIDTH, PROJECTED)} start end axis"), WIDTH, WIDTH)
        gate, up = product(x, WIDTH, INNER), product(x, WIDTH, INNER)
        x = product(call("Add", f"{gate} {up}"), INNER, WIDTH)
    logits = product(x, WIDTH, VOCABULARY)
    return models.model(nodes, {"x": (dtype, [None, WIDTH])}, [logits], weights)


def main() -> None:
    print(f"| Work | Threads | Plugbay | ONNX Runtime {onnxruntime.__version__} | Ratio |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        plugbay = Plugbay(built("plugbay"), Path(folder))
        for kind, (dtype, _, _) in KINDS.items():
            path = models.save(products(kind), Path(folder) / "model.onnx")
            for rows, repeat in ROWS.items():
                x = np.random.default_rng(0).normal(size=(rows, WIDTH)).astype(dtype)
                for threads in (1, 2):
                    compare(
                        plugbay, Work(f"{kind}, {rows} x {WIDTH}", path, {"x": x}, repeat), threads
                    )


if __name__ == "__main__":
    main()
