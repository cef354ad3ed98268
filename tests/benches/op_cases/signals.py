"""Transforms of audio, and random numbers."""

import numpy as np

from op_cases.case import HIDDEN, case, fed, normal, uniform

X = normal(*HIDDEN)
LATENTS = [4, 16, 128, 128]
RANDOM = [
    *(case(op, "", shape=LATENTS) for op in ["RandomNormal", "RandomUniform"]),
    *(case(op, "", normal(*LATENTS)) for op in ["RandomNormalLike", "RandomUniformLike"]),
    case("Bernoulli", "", uniform(0, 1, *LATENTS)),
    case("Multinomial", "a token for each row", normal(16, 32000)),
    case("Multinomial", "many samples", normal(16, 1000), sample_size=2000),
    case("Dropout", "in training", normal(4, 384, 768), np.float32(0.1), True, outputs=2),
]

CASES = [
    case("DFT", "512 real points", normal(500, 512, 1), onesided=1),
    case("DFT", "400 complex points, inverse", normal(100, 400, 2), inverse=1).but(tolerance=1e-3),
    case("STFT", "10 s in frames of 512", normal(1, 160_000, 1), 160, np.hanning(512).astype("f")),
    case(
        "STFT", "2 s in frames of 400", normal(1, 32_000, 1), 160, np.hanning(400).astype("f")
    ).but(tolerance=1e-3),
    *(case(f"{name}Window", "", fed(65536)) for name in ["Hann", "Hamming", "Blackman"]),
    case(
        "MelWeightMatrix",
        "",
        fed(128),
        fed(8192),
        fed(44100),
        fed(np.float32(20)),
        fed(np.float32(20000)),
    ),
    *(each.but(is_random=True) for each in RANDOM),
]
