//! The opset that a traced op needs. The host's ops have their newest meaning, which other runtimes
//! may not know yet.

use crate::DType;
use crate::ir::is_private;
use crate::ops::{Op, Type};

/// The opset of a traced function, unless one of its ops came later and has no other spelling.
pub(super) const OPSET: i64 = 23;

/// The ops, and the attributes of older ops, that came after [`OPSET`].
const LATER: &[(&str, &str, i64)] = &[
    ("Attention", "left_window_size", 25),
    ("Attention", "right_window_size", 25),
    ("BitCast", "", 26),
    ("Cast", "round_mode", 24),
    ("CastLike", "round_mode", 24),
    ("CausalConvWithState", "", 27),
    ("CausalConvWithState", "dilation", 29),
    ("CumProd", "", 26),
    ("DequantizePacked", "", 29),
    ("Expm1", "", 29),
    ("GeGLU", "", 29),
    ("GroupedMatMul", "", 29),
    ("HammingWindow", "alpha", 29),
    ("HammingWindow", "beta", 29),
    ("LinearAttention", "", 27),
    ("LinearAttention", "v_num_heads", 29),
    ("Log1p", "", 29),
    ("LogCumSumExp", "", 29),
    ("MeanVarianceNormalization", "epsilon", 29),
    ("Pack", "", 29),
    ("Range", "stash_type", 27),
    ("SpaceToDepth", "mode", 28),
    ("SwiGLU", "", 28),
    ("Swish", "", 24),
    ("TensorScatter", "", 24),
    ("Unpack", "", 29),
];

/// The later ops and uses that are short formulas of older ones.
const SPELLED_OUT: &[&str] = &["Expm1", "GeGLU", "Gemm", "Log1p", "SwiGLU", "Swish"];

/// The least opset, from [`OPSET`] on, that has this use of one of ONNX's ops. `inputs` has the type
/// of each that is given and known.
pub(super) fn opset(op: &Op, inputs: &[Option<Type>]) -> i64 {
    let stated = op.stated_attributes();
    let applies =
        |attribute: &str| attribute.is_empty() || stated.iter().any(|(name, _)| name == attribute);
    let later = LATER.iter().filter(|(name, attribute, _)| op.is(name) && applies(attribute));
    let is = |index: usize, test: fn(&Type) -> bool| {
        inputs.get(index).and_then(Option::as_ref).is_some_and(test)
    };
    let is_bf16 = |ty: &Type| ty.dtype == DType::BF16;
    let widened = match op.definition.name.as_str() {
        "Attention" if is(6, |_| true) => 24,
        "BitShift"
            if is(0, |ty| matches!(ty.dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64)) =>
        {
            28
        }
        "Celu" if is(0, |ty| ty.dtype != DType::F32) => 28,
        "GatherND" if is(1, |ty| ty.dtype == DType::I32) => 29,
        "ScatterND" if is(1, |ty| ty.dtype == DType::I32) => 29,
        "Gemm" if is(0, |ty| ty.shape.len() != 2) => 29,
        "HammingWindow" => 29,
        "Mod" if op.int("fmod") == 0 && is(0, |ty| ty.dtype.is_float()) => 28,
        "Range" if is(0, |ty| ty.dtype.is_float() && ty.dtype.size() == 2) => 27,
        "ScatterElements" | "ScatterND" if op.choice("reduction", &["mean"]).is_ok() => 29,
        "TopK" if is(0, is_bf16) => 24,
        "Compress" | "Einsum" | "OneHot" | "ReverseSequence" | "Unique"
            if is(0, is_bf16) || is(2, is_bf16) =>
        {
            28
        }
        _ => OPSET,
    };
    later.map(|entry| entry.2).fold(widened, i64::max)
}

/// Whether a trace keeps the op as it is. The others are written as older ones, if they can be.
pub(super) fn is_kept(op: &Op, inputs: &[Option<Type>]) -> bool {
    let is_later = SPELLED_OUT.iter().any(|name| op.is(name)) && opset(op, inputs) > OPSET;
    let is_public = !is_private(&op.definition.domain, &op.definition.name) || is_padding(op);
    is_public && !is_later && !op.is("Upsample")
}

/// Whether it is `plugbay.Pad`, which is saved as the Pad that it is a case of.
pub(super) fn is_padding(op: &Op) -> bool {
    op.definition.domain == "plugbay" && op.definition.name == "Pad"
}
