"""Ops that rearrange, join, repeat or fill. Each gives dense arrays, so a view is not free."""

import numpy as np
from onnx import numpy_helper

from op_cases.case import FEATURES, HIDDEN, case, fed, integers, normal

X = normal(*HIDDEN)
MAP = normal(*FEATURES)
HEADS = normal(16, 384, 12, 64)
FRAME = integers(0, 256, 1, 1080, 1920, 3, dtype=np.uint8)
END = np.iinfo(np.int64).max

CASES = [
    case("Identity", "", X),
    case("Dropout", "in inference", X),
    case("Reshape", "", X, [4, 384, 48, 64]),
    case("Flatten", "", MAP),
    case("Squeeze", "", normal(1, *HIDDEN), [0]),
    case("Unsqueeze", "", X, [1]),
    case("Transpose", "heads", HEADS, perm=[0, 2, 1, 3]),
    case("Transpose", "keys", HEADS, perm=[0, 2, 3, 1]),
    case("Transpose", "a matrix", normal(2048, 2048)),
    case("Transpose", "channels to last", MAP, perm=[0, 2, 3, 1]),
    case("Transpose", "3 channels to last", normal(1, 3, 1080, 1920), perm=[0, 2, 3, 1]),
    case("Transpose", "3 channels of uint8 to first", FRAME, perm=[0, 3, 1, 2]),
    case("Transpose", "float16", normal(2048, 2048).astype(np.float16)),
    case("Concat", "channels", *[normal(4, 64, 80, 80)] * 3, axis=1),
    case("Concat", "a cache and a token", normal(32, 1023, 128), normal(32, 1, 128), axis=1),
    case("Concat", "halves of heads", *[normal(16, 384, 12, 32)] * 2, axis=-1),
    case("Concat", "4 columns", *[normal(500_000, 1)] * 4, axis=-1),
    case("Split", "the last axis", X, outputs=3, axis=-1, num_outputs=3),
    case("Split", "channels", MAP, outputs=2, axis=1, num_outputs=2),
    case("Split", "4 columns", normal(500_000, 4), outputs=4, axis=-1, num_outputs=4),
    case("Slice", "half of each head", HEADS, [32], [64], [3]),
    case("Slice", "a crop", MAP, [8, 8], [104, 104], [2, 3]),
    case("Slice", "every other pixel", normal(8, 3, 640, 640), [0, 0], [END, END], [2, 3], [2, 2]),
    case("Slice", "reversed", X, [-1], [-END], [2], [-1]),
    case("Expand", "grouped heads", normal(8, 1, 1024, 128), [8, 4, 1024, 128]),
    case("Expand", "the last axis", normal(16, 384, 1), [16, 384, 768]),
    case("Tile", "a batch", normal(1, 900, 256), [16, 1, 1]),
    case("Tile", "the last axis", normal(32, 1024, 64), [1, 1, 2]),
    case("DepthToSpace", "DCR", normal(1, 256, 128, 128), blocksize=2),
    case("DepthToSpace", "CRD", normal(1, 48, 270, 480), blocksize=4, mode="CRD"),
    case("SpaceToDepth", "", normal(4, 3, 640, 640), blocksize=2),
    case("Pad", "zeros", MAP, [0, 0, 1, 1] * 2),
    case("Pad", "reflect", MAP, [0, 0, 3, 3] * 2, mode="reflect"),
    case("Pad", "edge", normal(1, 512, 8000), [0, 0, 6, 0, 0, 0], mode="edge"),
    case("CenterCropPad", "", normal(1080, 1920, 3), [1200, 1200], axes=[0, 1]),
    case("Trilu", "", normal(2048, 2048), upper=0),
    case("EyeLike", "", normal(2048, 2048)),
    case("ConstantOfShape", "", fed([2048, 2048]), value=numpy_helper.from_array(np.ones(1, "f"))),
    case("Range", "", fed(0), fed(1 << 20), fed(1)),
    case("ReverseSequence", "", normal(400, 16, 512), integers(200, 401, 16)),
]
