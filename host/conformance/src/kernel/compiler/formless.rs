//! Problems that no kernel meets: ops that have no form, and what the host folds away before a form,
//! such as broadcasts and axes. A compiler gets each node as it is.

use plugbay::{Array, Attribute, DType};
use plugbay_api::raw::PLUGBAY_FAULT_INDEX;

use super::specimen::Rounding::{self, Each, Never};
use crate::kernel::elements::{from_integers, is_signed};
use crate::kernel::problem::{Maker, Problem, Set};

type Takes = fn(DType) -> bool;

const ANY: Takes = |_| true;
const NUMBERS: Takes = |dtype| dtype != DType::BOOL;
const WIDE: Takes = |dtype| dtype.is_float() || dtype.size() >= 4;
const FLOATS: Takes = DType::is_float;
/// ONNX lets a normalisation keep its statistics in `float32`.
const STASHED: Takes = |dtype| dtype.is_float() && dtype != DType::F64;
const SINGLE: Takes = |dtype| dtype == DType::F32;
const BOOLS: Takes = |dtype| dtype == DType::BOOL;
const BYTES: Takes = |dtype| matches!(dtype, DType::U8 | DType::I8);

/// Ops, the dtypes to try, how they round, and their problems with `|` between.
///
/// A problem is its inputs, its attributes as `name=value`, and `>N` for N outputs. An input is a
/// shape such as `2x3` or `()`, for ordinary values. After a letter, it has other values: `p`
/// positive ones, `w` those of a weight, `z` zeros and ones, `b` bools, `q` bytes of the other
/// sign, and `i` or `j` int64 or int32 indices from -2 to 1, where any four in a row differ. `[..]` is a
/// constant list of int64, `#N` one such scalar, `{..}` a list of float32, `%N` a float32 scalar,
/// `$N` a scalar of the dtype, and `_` an input that is left out.
const TABLE: &[(&str, Takes, Rounding, &str)] = &[
    ("Add Sub Mul", NUMBERS, Each, BROADCASTS),
    ("Max Min Less Greater LessOrEqual GreaterOrEqual Equal", NUMBERS, Never, BROADCASTS),
    ("And Or Xor", BOOLS, Never, BROADCASTS),
    ("Div", NUMBERS, Each, "2x3x4 p4 | 5x1 p1x7 | 3x4 p() | () p5"),
    ("Pow", FLOATS, Each, "p2x3x4 z4 | p3x4 $2 | 3x4 $3 | p3x4 $0.5 | $2 3x4"),
    ("Where", ANY, Never, "b3x1 3x4 () | b() 2x3 3 | b2x1x4 () 3x1"),
    ("Sum Mean", FLOATS, Each, "3x4 | 3x4 3x4 | 2x3x4 4 3x1"),
    ("MatMul", FLOATS, Each, "2x5x9 w9x7 | 9 w9x7 | 5x9 w9 | 9 w9 | 2x1x5x9 w3x9x4 | 5x9 w2x9x4"),
    (
        "Gemm",
        FLOATS,
        Each,
        "5x9 w9x7 | 5x9 w7x9 7 transB=1 | 9x5 w9x7 5x1 transA=1 alpha=0.5 beta=2.0 | \
         1x40 w33x40 1x33 transB=1 | 5x9 w9x7 () | 5x9 w9x7 7 beta=0.0",
    ),
    (
        "Einsum",
        FLOATS,
        Each,
        "5x9 w9x7 equation=ij,jk->ik | 2x3x4 equation=bij->bji | 2x5x8 w2x6x8 equation=bqd,bkd->bqk",
    ),
    ("ReduceSum ReduceMean ReduceL1 ReduceL2 ReduceSumSquare", FLOATS, Each, REDUCTIONS),
    ("ReduceLogSumExp", FLOATS, Each, REDUCTIONS),
    ("ReduceMax ReduceMin", WIDE, Never, REDUCTIONS),
    (
        "ArgMax ArgMin",
        FLOATS,
        Never,
        "3x9 axis=-1 | 7x2 axis=0 keepdims=0 | z4x9 axis=1 | 6 keepdims=0",
    ),
    ("Softmax LogSoftmax", FLOATS, Each, "3x9 | 2x3x4x5 | 2x3x4 axis=0 | 7"),
    (
        "Attention",
        STASHED,
        Each,
        "w2x4x5x8 2x4x6x8 2x4x6x8 | w1x4x6x8 1x2x6x8 1x2x6x8 is_causal=1 | \
         w2x2x3x8 2x2x7x8 2x2x7x4 3x7 scale=0.25 | w2x5x16 2x5x16 2x5x16 q_num_heads=2 kv_num_heads=2",
    ),
    ("RNN", STASHED, Each, "4x3x5 w1x4x5 w1x4x4 w1x8 hidden_size=4 >2"),
    ("Hardmax", SINGLE, Never, "3x9 | 2x3x4 axis=1"),
    ("LayerNormalization", STASHED, Each, "2x3x24 w24 w24 | 2x4x6 w4x6 axis=1 | 2x3x24 w24 w24 >3"),
    ("GroupNormalization", STASHED, Each, "2x6x5x4 w6 w6 num_groups=2 | 1x4x9 w4 w4 num_groups=4"),
    ("LRN", FLOATS, Each, "2x7x3x3 size=3 | 1x5x2x4 size=5 alpha=0.5 beta=0.5 bias=2.0"),
    ("Elu Selu Celu", SINGLE, Each, "() | 3x17 | 2x3x4 alpha=0.5"),
    ("Softplus Mish", FLOATS, Each, "() | 3x17 | 2x3x4x5"),
    ("PRelu", FLOATS, Each, "2x3x4x5 3x1x1 | 2x3x3 3 | 3x4 ()"),
    ("Clip", NUMBERS, Never, "3x17 $1 $2 | 3x17 _ $2 | 5 $1 | 9 $2 $1 | () $0 $6"),
    ("IsNaN", FLOATS, Never, "3x17"),
    ("Identity", ANY, Never, "() | 3x17"),
    ("GlobalAveragePool", FLOATS, Each, "2x3x7x7 | 1x5x9"),
    ("GlobalMaxPool", FLOATS, Never, "2x3x7x7 | 1x5x9"),
    (
        "Conv",
        FLOATS,
        Each,
        "1x3x8x9 w4x3x3x3 auto_pad=SAME_UPPER strides=[2,2] | 1x3x8x9 w4x3x2x2 4 auto_pad=SAME_LOWER",
    ),
    (
        "ConvTranspose",
        FLOATS,
        Each,
        "1x3x4x5 w3x2x3x3 | 2x4x3x3 w4x3x4x4 3 strides=[2,2] pads=[1,1,1,1] | \
         1x4x5 w4x2x3 group=2 strides=[3] output_padding=[1] | 1x2x3x3 w2x2x2x2 dilations=[2,2]",
    ),
    (
        "Resize",
        SINGLE,
        Each,
        "1x2x3x4 _ {1,1,2,2} | 1x2x3x4 _ {1,1,2,2} mode=linear | 1x2x8x6 _ _ [1,2,3,4] mode=linear | \
         1x2x3x4 _ _ [1,2,7,5] mode=linear coordinate_transformation_mode=align_corners | \
         1x1x4x4 _ {1,1,2,2} mode=cubic | \
         1x2x3x4 _ {1,1,2,4} coordinate_transformation_mode=asymmetric nearest_mode=floor",
    ),
    ("Reshape", ANY, Never, "2x3x4 [4,-1] | 2x3x4 [0,-1] | 1x1 [] | () [1,1] | 2x3x4 [0,0,2,2]"),
    ("Flatten", ANY, Never, "2x3x4 | 2x3x4 axis=0 | 2x3x4 axis=-1"),
    ("Squeeze", ANY, Never, "2x1x3 [1] | 1x3x1 [0,-1] | 1 [0]"),
    ("Unsqueeze", ANY, Never, "2x3 [1] | 2x3 [-1,0] | () [0]"),
    ("Transpose", ANY, Never, "5x7 | 2x3x4x5 perm=[0,2,1,3] | 2x3x4 perm=[2,0,1] | 35x67"),
    ("Concat", ANY, Never, "2x3 2x5 axis=1 | 1x4 3x4 2x4 axis=0 | 2x0x3 2x2x3 axis=-2 | 3 axis=0"),
    (
        "Split",
        ANY,
        Never,
        "2x7 [3,4] axis=1 >2 | 6x2 num_outputs=3 >3 | 2x7 axis=-1 num_outputs=3 >3",
    ),
    (
        "Slice",
        ANY,
        Never,
        "5x7 [1,2] [4,6] | 3x9 [-3] [9223372036854775807] [1] | 3x9 [1] [8] [-1] [3] | \
         3x9 [-1] [-9223372036854775807] [1] [-1] | 4x9 [7,0] [1,100] [1,0] [-2,2]",
    ),
    ("Expand", ANY, Never, "3x1 [2,1,4] | () [2,3] | 2x3 [1]"),
    ("Tile", ANY, Never, "2x3 [2,2] | 3 [4]"),
    (
        "Pad",
        NUMBERS,
        Never,
        "3x4 [1,0,2,3] | 3x4 [0,1,0,1] $7 | 3x5 [0,2,1,2] mode=reflect | 3x4 [2,0,0,3] mode=edge | \
         4x5 [-1,1,0,-2]",
    ),
    ("Trilu", WIDE, Never, "4x5 | 2x4x4 #-1 upper=0"),
    ("DepthToSpace", FLOATS, Never, "1x8x2x3 blocksize=2 | 2x8x2x3 blocksize=2 mode=CRD"),
    ("SpaceToDepth", FLOATS, Never, "1x2x4x6 blocksize=2"),
    ("Gather", ANY, Never, "7x5 i2x3 | 7x5 j3 | 3x4x5 i() axis=-1 | 7x5 #-1 | 300x8 i2x3"),
    ("GatherND", ANY, Never, "4x5x3 i3x2 | 2x4x3 i2x3x1 batch_dims=1"),
    ("ScatterND", WIDE, Never, "5x3 i4x1 4x3 | 4x5x2 i2x2 2x2"),
    ("ScatterElements", WIDE, Never, "3x6 i3x4 3x4 axis=1 | z3x6 i3x5 z3x5 axis=1 reduction=add"),
    ("TopK", SINGLE, Never, "3x9 [4] >2 | 7x2 [1] axis=0 largest=0 >2 | z3x9 [5] >2"),
    ("OneHot", SINGLE, Never, "i2x3 #5 {0,1} | i4 #3 {2,7} axis=0"),
    ("DequantizeLinear", BYTES, Never, "3x17 %0.25 $3 | 3x17 %0.5 | 2x3x4 {0.5,1,2} 3"),
    ("QuantizeLinear", SINGLE, Never, "3x17 %0.015625 | 3x17 %0.25 q() | 2x3x4 {0.5,1,2} q3"),
    ("ConvInteger", BYTES, Never, "1x3x5x5 4x3x3x3 | 1x8x5x5 q4x8x3x3 $3 pads=[1,1,1,1]"),
];

const BROADCASTS: &str =
    "2x3x4 4 | 5x1 1x7 | 3x4 () | () 5 | 1 9 | 9 1 | 2x1x4 3x1 | 2x3x4x5 3x1x1 | 0x3 3";
const REDUCTIONS: &str = "2x3x4 | 2x3x4 keepdims=0 | 2x3x9 [-1] | 2x3x4x5 [0,2] keepdims=0 | 7 [0]";

/// The problems of one op.
#[derive(Clone, Copy)]
pub(super) struct Formless {
    takes: Takes,
    pub rounding: Rounding,
    text: &'static str,
}

pub(super) fn all() -> impl Iterator<Item = (&'static str, Formless)> {
    TABLE.iter().flat_map(|&(ops, takes, rounding, text)| {
        ops.split(' ').map(move |op| (op, Formless { takes, rounding, text }))
    })
}

impl Formless {
    /// Each with its number of outputs.
    pub fn problems(&self, op: &str, set: Set, maker: &Maker) -> Vec<(Problem, usize)> {
        let mut all = self.text.split('|').map(|text| parse(text, maker));
        match set {
            _ if !(self.takes)(maker.dtype) => Vec::new(),
            Set::Ordinary => all.collect(),
            Set::Bad if op.starts_with("Gather") || op.starts_with("Scatter") => {
                let (sound, outputs) = all.next().expect("each op has a problem");
                let spoilt = |index: i64| {
                    let values = std::iter::once(index.into()).chain(std::iter::repeat(0));
                    let values = from_integers(DType::I64, sound.input(1).shape(), values);
                    let flaw = format!("an index is {index}");
                    (sound.clone().spoilt(1, values, Some(PLUGBAY_FAULT_INDEX), &flaw), outputs)
                };
                // The last is in range once it is cut to 32 bits.
                [7, -8, (1 << 32) + 1].map(spoilt).into()
            }
            _ => Vec::new(),
        }
    }
}

fn list<T: std::str::FromStr>(text: &str) -> Vec<T> {
    text.split(|c| "[]{}(),x".contains(c)).filter_map(|it| it.parse().ok()).collect()
}

fn parse(text: &str, maker: &Maker) -> (Problem, usize) {
    let (mut problem, mut outputs) = (Problem::new([]), 1);
    for word in text.split_whitespace() {
        if let Some((name, value)) = word.split_once('=') {
            let value: Attribute = match (value.parse::<i64>(), value.parse::<f64>()) {
                (Ok(integer), _) => integer.into(),
                (_, Ok(number)) => number.into(),
                _ if value.starts_with('[') => list::<i64>(value).into(),
                _ => value.into(),
            };
            problem = problem.attribute(name, value);
        } else if let Some(count) = word.strip_prefix('>') {
            outputs = list(count)[0];
        } else {
            let is_constant = word.starts_with(['[', '#', '{', '%', '$']);
            problem.host_valued |= u64::from(is_constant) << problem.inputs.len();
            problem.inputs.push((word != "_").then(|| operand(word, maker)));
        }
    }
    (problem, outputs)
}

fn operand(word: &str, maker: &Maker) -> Array {
    let (letter, rest) = word.split_at(1);
    let shape = list::<i64>(rest);
    let indices = |dtype| maker.of(dtype).cycle(&shape, &[1.0, -2.0, 0.0, -1.0]);
    match letter {
        "[" => Array::vector(shape),
        "#" => Array::scalar(shape[0]),
        "{" => Array::vector(list::<f32>(rest)),
        "%" => Array::scalar(list::<f32>(rest)[0]),
        "$" => maker.cycle(&[], &list(rest)),
        "p" => maker.between(&shape, 1.0, 4.0),
        "w" => maker.between(&shape, -0.5, 0.5),
        "z" => maker.among(&shape, &[0.0, 1.0]),
        "b" => maker.of(DType::BOOL).ordinary(&shape),
        "q" if is_signed(maker.dtype) && !maker.dtype.is_float() => {
            maker.of(DType::U8).ordinary(&shape)
        }
        "q" => maker.of(DType::I8).ordinary(&shape),
        "i" => indices(DType::I64),
        "j" => indices(DType::I32),
        _ => maker.ordinary(&list(word)),
    }
}
