"""Whatever is done to a file, the command succeeds or explains: it never crashes or hangs."""

import random

import numpy as np
import onnx
import pytest

import onnx_models as models
from onnx_models import node
from tensor_files import encode, sample

X = sample("f4")
EDGES = [
    b"\0",
    b"\1",
    b"\x7f",
    b"\x80",
    b"\xff",
    b"\xff\xff\xff\x7f",
    b"\xff" * 9 + b"\1",
    b"9" * 19,
]


def varied_model():
    """Mostly structure and little data, so that most mutations change what the model means."""
    nodes = [
        node("Transpose", "x", "t", perm=[0, 2, 1]),
        node("Reshape", "t shape", "r"),
        node("Gemm", "r w", "g", transB=1, alpha=0.5),
        node("Constant", "", "i", value=onnx.helper.make_tensor("i", 7, [2], [1, -1])),
        node("Gather", "g i", "p", axis=1),
        node("Concat", "p g", "c", axis=-1),
        node("Slice", "c from to", "s"),
        node("Softmax", "s", "m", axis=0),
        node("ReduceMean", "m", "a", axes=[1]),
        node("Cast", "a", "y", to=10),
    ]
    weights = {"shape": [-1, 3], "from": [1], "to": [6], "w": sample("f4", (2, 3))}
    weights = {name: np.asarray(values) for name, values in weights.items()}
    return models.model(nodes, {"x": ("f4", ["n", 3, 4])}, ["y", "c"], weights).SerializeToString()


SEEDS = {
    "model": ("model.onnx", varied_model()),
    "fortran": ("input", encode("npy", np.asfortranarray(X.astype(">f4")))),
    **{
        kind: ("input", encode(kind, X)) for kind in ["npy", "npz", "deflated", "safetensors", "pb"]
    },
}


def mutate(content, chance):
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 1, 2, 5])):
        at, other = chance.randrange(len(content)), chance.randrange(len(content))
        # Changes that keep the length get past the framing most often.
        match chance.randrange(8):
            case 0 | 1 | 2:
                content[at] ^= 1 << chance.randrange(8)
            case 3:
                content[at] = chance.randrange(256)
            case 4 | 5:
                edge = chance.choice(EDGES)
                content[at : at + len(edge)] = edge
            case 6:
                content[at:at] = content[other : other + chance.randrange(1, 30)]
            case _:
                del content[at + 1 : at + chance.randrange(2, 30)]
    return bytes(content)


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", SEEDS)
def test_a_mutated_file_never_crashes_or_hangs(plugbay, tmp_path, kind, count):
    (tmp_path / "model.onnx").write_bytes(SEEDS["model"][1])
    (tmp_path / "input").write_bytes(SEEDS["npy"][1])
    name, content = SEEDS[kind]
    (tmp_path / name).write_bytes(content)
    command = ("run", "model.onnx", "--input", "input", "--threads", 1)
    plugbay(*command)

    chance, refused = random.Random(f"{kind} {count}"), 0
    for attempt in range(count * (5 if kind == "model" else 1)):
        (tmp_path / name).write_bytes(mutate(content, chance))
        done = plugbay.within(2 << 30).attempt(*command, timeout=60)
        where = f"mutation {attempt}, kept in {tmp_path / name}: {done.stderr}"
        assert done.returncode in (0, 1), where
        assert "panicked" not in done.stderr, where
        assert done.returncode == 0 or done.stderr.strip(), where
        refused += done.returncode
    assert refused > 0
