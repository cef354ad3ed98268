"""Functions of each element, arithmetic, logic and casts."""

import numpy as np
from onnx import TensorProto

from op_cases.case import (
    FEATURES,
    HIDDEN,
    SCORES,
    case,
    integers,
    mask,
    normal,
    uniform,
    weight,
)

f32 = np.float32
X = normal(*HIDDEN)
MAP = normal(*FEATURES)
POSITIVE = uniform(0.01, 10, *HIDDEN)
BITS = mask(0.5, *SCORES)
WORDS = integers(0, 1 << 30, *HIDDEN, dtype=np.int32)
IDS = integers(0, 50_000, 2048, 1024)
PIXELS = integers(0, 256, 1, 3, 1080, 1920, dtype=np.uint8)

OF_ANY_NUMBER = """Abs Neg Sign Ceil Floor Round Exp Erf Sin Cos Tan Atan Sinh Cosh Tanh Asinh IsNaN
    IsInf Relu LeakyRelu ThresholdedRelu Elu Selu Celu Sigmoid HardSigmoid HardSwish Softplus
    Softsign Mish Gelu Shrink"""
COMPARISONS = ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]

CASES = [
    *(case(op, "", X) for op in OF_ANY_NUMBER.split()),
    *(case(op, "", POSITIVE) for op in ["Log", "Sqrt", "Reciprocal"]),
    *(case(op, "", uniform(-0.99, 0.99, *HIDDEN)) for op in ["Asin", "Acos", "Atanh"]),
    case("Acosh", "", uniform(1, 10, *HIDDEN)),
    case("Gelu", "tanh", X, approximate="tanh"),
    case("Sigmoid", "float16", X.astype(np.float16)),
    case("Swish", "", X, opset=24),
    case("Clip", "0 to 6", normal(*FEATURES, scale=4), f32(0), f32(6)),
    case("Clip", "int64", IDS, 0, 30_000),
    case("PRelu", "a slope for each channel", MAP, weight(64, 1, 1)),
    *(case(op, "", X, POSITIVE) for op in ["Add", "Sub", "Mul", "Div", "Max", "Min"]),
    case("Add", "a bias", X, weight(3072)),
    case("Add", "a mask on scores", normal(*SCORES), normal(4, 1, 1, 384)),
    case("Add", "float16", X.astype(np.float16), X.astype(np.float16)),
    case("Add", "int64", IDS, IDS),
    case("Sub", "a mean for each of 3 last channels", normal(1080, 1920, 3), weight(3)),
    case("Mul", "a gate for each channel", normal(32, 2048, 7, 7), normal(32, 2048, 1, 1)),
    case("Mul", "a column by a row", normal(4096, 1), normal(1, 1024)),
    case("Div", "by a scalar", X, f32(8)),
    case("Div", "int64", IDS, 7),
    case("Pow", "squares", X, f32(2)),
    case("Pow", "cubes", X, f32(3)),
    case("Pow", "to 0.3", POSITIVE, f32(0.3)),
    case("Pow", "of 10,000", f32(10_000), uniform(0, 1, 4096, 256)),
    case("Mod", "int64", IDS, 7),
    case("Mod", "float32", normal(1024, 1024, scale=100), f32(2 * np.pi), fmod=1),
    *(case(op, "of 4", X, X, X, X) for op in ["Sum", "Mean", "Max", "Min"]),
    *(case(op, "", X, X) for op in COMPARISONS),
    case("Equal", "int64 and a scalar", IDS, 0),
    case("Less", "a column and a row of int64", integers(0, 99, 2048, 1), integers(0, 99, 2048)),
    case("Not", "", BITS),
    *(case(op, "", BITS, BITS) for op in ["And", "Or", "Xor"]),
    case("BitwiseNot", "", WORDS),
    *(case(op, "", WORDS, WORDS) for op in ["BitwiseAnd", "BitwiseOr", "BitwiseXor"]),
    case("BitShift", "uint8", PIXELS, np.uint8(4), direction="RIGHT"),
    case("BitShift", "uint32", WORDS.astype(np.uint32), np.uint32(4), direction="LEFT"),
    case("Where", "", mask(0.5, *HIDDEN), X, X),
    case("Where", "a causal mask", mask(1, 384, 384).then(np.tril), normal(*SCORES), f32(-1e9)),
    case("Cast", "float32 to float16", X, to=TensorProto.FLOAT16),
    case("Cast", "float16 to float32", X.astype(np.float16), to=TensorProto.FLOAT),
    case("Cast", "uint8 to float32", PIXELS, to=TensorProto.FLOAT),
    case("Cast", "float32 to uint8", uniform(0, 255, 1, 3, 1080, 1920), to=TensorProto.UINT8),
    case("Cast", "float32 to int64", normal(2048, 1024, scale=100), to=TensorProto.INT64),
    case("Cast", "int64 to float32", IDS, to=TensorProto.FLOAT),
    case("Cast", "int64 to bool", IDS, to=TensorProto.BOOL),
    case("Cast", "bool to float32", BITS, to=TensorProto.FLOAT),
    case("CastLike", "int32 to float32", WORDS, normal(1)),
    case("BitCast", "", X, to=TensorProto.INT32, opset=26),
]
