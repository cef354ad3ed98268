"""The random ops: exact against NumPy's Philox when seeded, and true to their distributions."""

import math

import numpy as np
import pytest
from onnx import TensorProto

import onnx_models as models
from op_checks import Noise, use

COUNT = 100_000


def units(key, shape, bits=24):
    """The numbers that docs/forms.md promises for a key. A float seed's key is its bits."""
    key = int(np.float32(key).view(np.uint32)) if isinstance(key, float) else key
    words = np.random.Philox(key=key).random_raw(math.prod(shape)).reshape(shape)
    return ((words >> (64 - bits)) / 2**bits).astype(np.float32 if bits == 24 else np.float64)


def test_a_seed_gives_the_same_values_on_every_device_and_route(check):
    x = Noise()(301, 37)
    chances, kept, never = (
        abs(x).clip(0, 1).round(1),
        units(5, x.shape) >= 0.25,
        np.ones_like(x, bool),
    )
    check(
        [
            use("RandomUniform", shape=[3, 5], seed=1.5).gives(units(1.5, (3, 5))),
            use("RandomUniform", shape=[0, 5], seed=1.5).gives(x[:0, :5]),
            use("RandomUniformLike", x, seed=0.0, low=2.0, high=6.0).gives(
                units(0.0, x.shape) * 4 + 2
            ),
            use("RandomUniformLike", x > 0, seed=-3.0, dtype=TensorProto.DOUBLE).gives(
                units(-3.0, x.shape, 53)
            ),
            use("Bernoulli", chances, seed=7.0, dtype=TensorProto.BOOL).gives(
                units(7.0, x.shape) < chances
            ),
            use("Dropout", x, np.float32(0.25), True, seed=5).gives(
                x * kept / np.float32(0.75), kept
            ),
            use("Dropout", x, np.float32(0.25), False).gives(x, never),
        ]
    )


def gap(samples, cdf):
    """Kolmogorov's statistic, scaled so that a true sample exceeds 2.5 once in 100,000 times."""
    ordered = np.sort(samples.ravel())
    steps = np.arange(1, ordered.size + 1) / ordered.size
    return abs(steps - cdf(ordered)).max() * math.sqrt(ordered.size)


def test_samples_follow_their_distributions(check):
    chances = np.float32([[0.1, 0, 0.6, 0.3, 0], [0, 0, 0, 0, 1]])
    with np.errstate(divide="ignore"):
        scores = np.log(chances) + 500
    uses = [
        use("RandomNormal", shape=[COUNT], mean=3.0, scale=2.0, seed=1.0),
        use("RandomNormalLike", np.zeros((2, COUNT // 2)), seed=2.0),
        use("Multinomial", scores, sample_size=COUNT, seed=3.0),
    ]
    wide, plain, classes = check.run(uses, style="dynamic").values()
    normal = np.vectorize(lambda z: (1 + math.erf(z / math.sqrt(2))) / 2)
    assert (wide.dtype, plain.dtype, classes.dtype) == (np.float32, np.float64, np.int32)
    assert gap((wide - 3) / 2, normal) < 2.5
    assert gap(plain, normal) < 2.5
    shares = np.array([np.bincount(row, minlength=5) for row in classes]) / COUNT
    assert (abs(shares - chances) <= 5 * np.sqrt(chances * (1 - chances) / COUNT)).all()
    assert abs(np.corrcoef(classes[0, 1:], classes[0, :-1])[0, 1]) < 5 / math.sqrt(COUNT)


def test_a_draw_takes_the_class_whose_share_of_the_unit_interval_holds_it(check):
    def drawn(classes):
        totals = np.arange(1, classes + 1) / classes
        chosen = np.searchsorted(totals, units(4.0, (2, 50)), "right").astype(np.int32)
        scores = np.zeros((2, classes), np.float32)
        return use("Multinomial", scores, sample_size=50, seed=4.0).gives(chosen)

    check([drawn(classes) for classes in (1, 2, 3, 7, 64, 100)])


def test_unseeded_nodes_are_neither_folded_nor_merged(plugbay):
    nodes = [models.node("RandomNormalLike", "w", name) for name in "ab"]
    model = models.model(nodes, {}, ["a", "b"], {"w": np.zeros(64, np.float32)})
    path = models.save(model, plugbay.folder / "model.onnx")
    draws = [y.tobytes() for _ in range(2) for y in plugbay.run(path, {}).outputs.values()]
    assert len(set(draws)) == 4
    assert "plugbay.Random" in plugbay("inspect", path).stdout


X = Noise()(2, 3)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (use("RandomNormal", shape=[2, -3]), "negative size"),
        (use("RandomUniformLike", X > 0), "set the attribute dtype"),
        (use("Multinomial", X[:, :0]), "no classes"),
        (use("Multinomial", X, sample_size=0), "sample_size must be positive"),
        (use("Dropout", X, np.float32(1), True), "ratio must be one number"),
    ],
    ids=lambda value: getattr(value, "op", ""),
)
def test_a_bad_use_is_refused_by_name(check, bad, words):
    check.refuses(bad, words)
