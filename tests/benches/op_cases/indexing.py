"""Gathering and scattering."""

import numpy as np

from op_cases.case import LOGITS, Data, case, integers, normal, weight


def distinct(size: int, *shape: int) -> Data:
    """Indices below `size` that differ along the last axis, so that no write races another."""
    rows = (*shape[:-1], size)
    return Data(lambda random: random.random(rows, np.float32).argsort()[..., : shape[-1]])


def places(count: int, *shape: int) -> Data:
    """Distinct tuples of indices into an array of this shape."""
    flat = Data(lambda random: random.choice(np.prod(shape), count, replace=False))
    return flat.then(lambda x: np.stack(np.unravel_index(x, shape), -1))


TABLE = normal(1024, 4096)
NODES = normal(10_000, 64)
EDGES = integers(0, 10_000, 30_000, 1).then(lambda x: x.repeat(64, 1))

CASES = [
    case("Gather", "embeddings", weight(8000, 768), integers(0, 8000, 16, 384)),
    case("Gather", "a middle axis", normal(8, 1024, 768), integers(0, 1024, 512), axis=1),
    case("Gather", "the last axis", TABLE, integers(0, 4096, 2048), axis=1),
    case("Gather", "one of 3 last channels", normal(1080, 1920, 3), 1, axis=2),
    case("GatherElements", "the last axis", TABLE, integers(0, 4096, 1024, 1024), axis=1),
    case("GatherElements", "the first axis", NODES, EDGES),
    case("GatherND", "rows", normal(16, 512, 768), places(4096, 16, 512)),
    case("GatherND", "elements", TABLE, places(200_000, 1024, 4096)),
    case("GatherND", "a batch", normal(16, 512, 768), integers(0, 512, 16, 256, 1), batch_dims=1),
    case(
        "ScatterElements", "", normal(512, 2048), distinct(2048, 512, 512), normal(512, 512), axis=1
    ),
    case("ScatterElements", "adding messages", NODES, EDGES, normal(30_000, 64), reduction="add"),
    case(
        "Scatter",
        "",
        normal(512, 2048),
        distinct(2048, 512, 512),
        normal(512, 512),
        axis=1,
        opset=10,
    ),
    case("ScatterND", "rows", normal(16, 384, 768), places(2048, 16, 384), normal(2048, 768)),
    case("ScatterND", "elements", TABLE, places(200_000, 1024, 4096), normal(200_000)),
    case(
        "TensorScatter",
        "",
        normal(4, 8, 1024, 128),
        normal(4, 8, 16, 128),
        integers(0, 1000, 4),
        opset=24,
    ),
    case("OneHot", "", integers(0, 1000, 4096), 1000, np.array([0, 1], np.float32)),
    case(
        "NegativeLogLikelihoodLoss", "", normal(2, 21, 256, 256), integers(0, 21, 2, 256, 256)
    ).but(tolerance=1e-2),
    case("SoftmaxCrossEntropyLoss", "", normal(*LOGITS), integers(0, 32000, 128)),
]
