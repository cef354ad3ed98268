"""Reductions, running sums and sorting."""

import numpy as np

from op_cases.case import FEATURES, HIDDEN, LOGITS, case, integers, mask, normal, uniform

X = normal(*HIDDEN)
MAP = normal(*FEATURES)
CLASSES = normal(1, 21, 512, 512)
NEAR_ONE = uniform(0.99, 1.01, *HIDDEN)
INPUTS = {
    f"Reduce{name}": X
    for name in ["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"]
}
INPUTS |= {"ReduceProd": NEAR_ONE, "ReduceLogSum": NEAR_ONE}

CASES = [
    *(case(op, "the last axis", x, [-1]) for op, x in INPUTS.items()),
    *(case(op, "a middle axis", x, [1]) for op, x in INPUTS.items()),
    case("ReduceSum", "every axis", NEAR_ONE).but(tolerance=1e-2),
    case("ReduceSum", "a last axis of 4", normal(1 << 20, 4), [-1]),
    case("ReduceSum", "int64", integers(0, 2, 2048, 1024), [-1]),
    case("ReduceMean", "each plane", normal(32, 2048, 7, 7), [2, 3]),
    case("ReduceMean", "all but the channels", uniform(0, 1, *FEATURES), [0, 2, 3]),
    case("ReduceMean", "float16", X.astype(np.float16), [-1]),
    case("ReduceMax", "every axis", X),
    case("ReduceMax", "all but the channels", MAP, [0, 2, 3]),
    case("ReduceMax", "80 classes", normal(8, 8400, 80), [-1]),
    case("ReduceMax", "uint8", integers(0, 256, 8, 3, 640, 640, dtype=np.uint8), [1]),
    *(case(op, "logits", normal(*LOGITS), axis=-1) for op in ["ArgMax", "ArgMin", "Hardmax"]),
    *(case(op, "channels", CLASSES, axis=1) for op in ["ArgMax", "ArgMin", "Hardmax"]),
    case("ArgMax", "int64", integers(0, 50_000, 4096, 512), axis=-1),
    *(case("ArgMax", f"{n} classes", normal(2_000_000 // n, n), axis=-1) for n in [2, 10, 32, 80]),
    case("CumSum", "the last axis", uniform(0, 1, *LOGITS), -1),
    case("CumSum", "a middle axis", uniform(0, 1, *HIDDEN), 1),
    case("CumSum", "int64", integers(0, 2, 256, 4096), 1),
    case("CumProd", "", NEAR_ONE, -1, opset=26),
    case("TopK", "50 of each row of logits", normal(*LOGITS), [50], outputs=2),
    case("TopK", "1 of each row of logits", normal(*LOGITS), [1], outputs=2),
    case("TopK", "2 of 64 experts", normal(16384, 64), [2], outputs=2),
    case("TopK", "1,000 of 700,000", normal(1, 700_000), [1000], outputs=2),
    case("TopK", "a whole sort", normal(4, 32000), [32000], outputs=2),
    case("TopK", "channels", normal(1, 21, 256, 256), [3], outputs=2, axis=1),
    case("Unique", "token ids", integers(0, 30_000, 100_000), outputs=4),
    case("Unique", "a few labels", integers(0, 21, 512, 512), outputs=4, sorted=0),
    case("Unique", "rows", integers(0, 20, 20_000, 3), outputs=4, axis=0),
    case("NonZero", "a sparse mask", mask(0.02, 4, 1024, 1024)),
    case("NonZero", "half of a map", normal(1024, 1024).then(lambda x: np.maximum(x, 0))),
    case("Compress", "rows", normal(8192, 768), mask(0.5, 8192), axis=0),
    case("Compress", "elements", normal(1 << 20), mask(0.5, 1 << 20)),
]
