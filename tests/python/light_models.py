"""The CNNs in the onnx wheel, with seeded random weights in place of their constant ones."""

from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

FOLDER = Path(onnx.__file__).parent / "backend/test/data/light"
NAMES = sorted(path.stem.removeprefix("light_") for path in FOLDER.glob("light_*.onnx"))


def weight(
    random: np.random.Generator, op: str, index: int, shape: list[int]
) -> NDArray[np.float32]:
    """Values for an op's input that keep the signal at about its size from layer to layer."""
    centre, spread = 0.0, 0.1
    if op in ("Conv", "Gemm") and index == 1:
        fan_in = np.prod(shape[1:]) if op == "Conv" else shape[-1]
        spread = float(np.sqrt(6 / fan_in))
    elif op == "Mul" or (op == "BatchNormalization" and index in (1, 4)):
        centre, spread = 1.0, 0.3
    values = random.random(shape, np.float32)
    values *= 2 * spread
    values += centre - spread
    return values


def write(name: str, folder: Path) -> tuple[Path, str]:
    """Saves a model, whose last output is its logits. Gives its path and its input's name."""
    model, random = onnx.load(FOLDER / f"light_{name}.onnx"), np.random.default_rng(0)
    graph = model.graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    (image,) = (value for value in graph.input if value.name not in constants)
    readers = {name: (node, at) for node in graph.node for at, name in enumerate(node.input)}
    fills = [node for node in graph.node if node.op_type == "ConstantOfShape"]
    with (folder / "weights").open("wb") as file:
        for fill in fills:
            reader, index = readers[fill.output[0]]
            while reader.op_type in ("Reshape", "Unsqueeze"):
                reader, index = readers[reader.output[0]]
            shape = constants[fill.input[0]].tolist()
            values = weight(random, reader.op_type, index, shape)
            tensor = graph.initializer.add(
                name=fill.output[0],
                dims=shape,
                data_type=TensorProto.FLOAT,
                data_location=TensorProto.EXTERNAL,
            )
            place = {"location": "weights", "offset": file.tell(), "length": values.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(values.data)
            graph.node.remove(fill)
    for value in [value for value in graph.input if value.name != image.name]:
        graph.input.remove(value)
    if graph.node[-1].op_type == "Softmax":
        # Residual sums make the logits grow, so they are scaled to keep the softmax unsaturated.
        softmax = graph.node.pop()
        logits, softmax.input[0] = softmax.input[0], "scaled"
        peak = helper.make_node("ReduceMax", [logits], ["peak"])
        graph.node.extend([peak, helper.make_node("Div", [logits, "peak"], ["scaled"]), softmax])
        graph.output.append(helper.make_tensor_value_info(logits, TensorProto.FLOAT, None))
    # From this version, an initializer need not be an input.
    model.ir_version = max(model.ir_version, 4)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx", image.name
