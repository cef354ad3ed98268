//! The problems for each of the host's forms, by family.

pub(super) mod attention;
pub(super) mod coded;
mod elementwise;
pub(super) mod fused_elementwise;
mod indexing;
pub(super) mod norms;
mod numerical;
mod ordering;
mod placing;
mod products;
pub(super) mod quantized;
pub(super) mod recurrent;
mod reductions;
pub(super) mod resizing;
mod sampling;
mod scattering;
mod transposed;
mod uneven;
mod windows;

use plugbay::{Array, DType};

use super::elements::{Precision, from_floats, from_integers, range};
use super::problem::{Maker, Problem, Set};

/// Makes a set of problems for an op, in the maker's dtype, given all that the kernel lists.
type Generator = fn(op: &str, Set, &Maker, listed: &[DType]) -> Vec<Problem>;

/// The dtypes that an op takes.
type Takes = fn(DType) -> bool;

const ANY: Takes = |dtype| DType::ALL.contains(&dtype);
const BOOLS: Takes = |dtype| dtype == DType::BOOL;
const NUMBERS: Takes = |dtype| ANY(dtype) && !BOOLS(dtype);
const INTEGERS: Takes = |dtype| ANY(dtype) && dtype.is_integer();
const FLOATS: Takes = |dtype| ANY(dtype) && dtype.is_float();

/// Forms, spelled as in `docs/forms.md`, that share their problems.
const FAMILIES: &[(&str, Takes, Generator)] = &[
    ("Abs-6 Neg-6 Relu-6 Sign-9", NUMBERS, elementwise::unary),
    ("Ceil-6 Floor-6 Round-11 Reciprocal-6 Sqrt-6 Exp-6 Log-6", FLOATS, elementwise::unary),
    ("Sin-7 Cos-7 Tanh-6 Erf-9 Sigmoid-6 Gelu-20", FLOATS, elementwise::unary),
    ("Log1p-29 Expm1-29 Atan-7", FLOATS, elementwise::unary),
    ("Tan-7 Asin-7 Acos-7 Sinh-9 Cosh-9 Asinh-9 Acosh-9 Atanh-9", FLOATS, elementwise::unary),
    ("IsInf-10", FLOATS, elementwise::infinities),
    ("LeakyRelu-6 HardSigmoid-6 HardSwish-14", FLOATS, elementwise::activation),
    ("Softsign-1 ThresholdedRelu-10", FLOATS, elementwise::activation),
    ("Mod-28", NUMBERS, elementwise::remainder),
    ("BitwiseAnd-18 BitwiseOr-18 BitwiseXor-18 BitShift-28", INTEGERS, elementwise::bitwise),
    ("Not-1", BOOLS, elementwise::unary),
    ("Add-7 Sub-7 Mul-7 Div-7 Pow-7 Max-8 Min-8", NUMBERS, elementwise::binary),
    ("Less-7 Greater-7 LessOrEqual-12 GreaterOrEqual-12", NUMBERS, elementwise::binary),
    ("Equal-7", ANY, elementwise::binary),
    ("And-7 Or-7 Xor-7", BOOLS, elementwise::binary),
    ("Where-9", ANY, elementwise::select),
    ("Cast-6", ANY, elementwise::cast),
    ("plugbay.FusedElementwise-1", FLOATS, fused_elementwise::problems),
    ("plugbay.Copy-1", ANY, elementwise::copy),
    ("ReduceSum-13 ReduceMean-18 ReduceProd-18", NUMBERS, reductions::reduce),
    ("ReduceL1-18 ReduceL2-18 ReduceSumSquare-18", FLOATS, reductions::reduce),
    ("plugbay.ChannelSum-1", FLOATS, reductions::channel_sum),
    ("ReduceMax-18 ReduceMin-18", ANY, reductions::reduce),
    ("ArgMax-12 ArgMin-12", NUMBERS, reductions::position),
    ("Softmax-13 LogSoftmax-13", FLOATS, reductions::softmax),
    ("LayerNormalization-17", FLOATS, reductions::layer_norm),
    ("BatchNormalization-15 InstanceNormalization-6", FLOATS, norms::normalization),
    ("LpNormalization-1 RMSNormalization-23", FLOATS, norms::normalization),
    ("RotaryEmbedding-23", FLOATS, norms::rotation),
    ("plugbay.Attention-1", FLOATS, attention::problems),
    ("MatMul-1", NUMBERS, products::plain),
    ("MatMulInteger-10", quantized::is_byte, products::quantized),
    ("QLinearMatMul-10", quantized::is_byte, quantized::product),
    ("ConvInteger-10 QLinearConv-10", quantized::is_byte, quantized::convolution),
    ("plugbay.ScaledMatMul-1", quantized::is_byte, coded::scaled),
    ("plugbay.QLinearBinary-1", quantized::is_byte, coded::binary),
    ("plugbay.QuantizedLSTM-1", quantized::is_byte, coded::lstm),
    ("QuantizeLinear-13", quantized::is_quantized, quantized::linear),
    (
        "DequantizeLinear-13",
        |it| quantized::is_quantized(it) || it == DType::I32,
        quantized::linear,
    ),
    ("plugbay.PackedMatMul-1", FLOATS, quantized::packed),
    ("plugbay.FusedMatMul-1", FLOATS, products::fused),
    ("LSTM-14 GRU-14", FLOATS, recurrent::cells),
    ("Gather-1", ANY, indexing::gather),
    ("Conv-11 plugbay.FusedConv-1", FLOATS, windows::convolution),
    ("ConvTranspose-11", FLOATS, transposed::convolution),
    ("Resize-19", ANY, resizing::resize),
    ("MaxPool-10", NUMBERS, windows::pool),
    ("AveragePool-19", FLOATS, windows::pool),
    ("plugbay.ArgMaxPool-1", NUMBERS, placing::greatest),
    ("plugbay.OverlapAdd-1", NUMBERS, placing::overlap),
    ("plugbay.Pad-1", ANY, placing::pad),
    ("GridSample-20", FLOATS, sampling::grid),
    ("RoiAlign-16", FLOATS, sampling::regions),
    ("DeformConv-19", FLOATS, sampling::deformed),
    ("GatherElements-11", ANY, scattering::gather_elements),
    ("plugbay.Scatter-1", ANY, scattering::scatter),
    ("plugbay.Ravel-1", |dtype| dtype == DType::I64, scattering::ravel),
    ("CumSum-11 CumProd-26", NUMBERS, ordering::scan),
    ("LogCumSumExp-29", FLOATS, ordering::scan),
    ("plugbay.ArgTopK-1", NUMBERS, ordering::top),
    ("plugbay.DenseRank-1", ANY, ordering::dense_rank),
    ("NonMaxSuppression-11", FLOATS, indexing::suppression),
    ("DFT-20", FLOATS, numerical::transform),
    ("Det-11", FLOATS, numerical::determinant),
    ("GroupedMatMul-29", FLOATS, numerical::grouped),
    ("plugbay.Random-1", |dtype| matches!(dtype, DType::F32 | DType::F64), numerical::random),
    ("NonZero-9", ANY, indexing::non_zero),
    ("Range-11", NUMBERS, indexing::range),
];

/// One of the host's forms.
#[derive(Clone, Copy)]
pub(super) struct Family {
    /// With its domain, if that is not ONNX's.
    pub op: &'static str,
    pub form: u32,
    pub takes: Takes,
    generator: Generator,
}

impl Family {
    pub fn all() -> impl Iterator<Item = Self> {
        FAMILIES.iter().flat_map(|&(forms, takes, generator)| {
            forms.split(' ').filter_map(move |name| {
                let (op, form) = name.split_once('-')?;
                Some(Self { op, form: form.parse().ok()?, takes, generator })
            })
        })
    }

    pub fn find(op: &str, form: u32) -> Option<Self> {
        Self::all().find(|family| family.op == op && family.form == form)
    }

    pub fn problems(&self, set: Set, maker: &Maker, listed: &[DType]) -> Vec<Problem> {
        match set {
            Set::Uneven => uneven::problems(self.op, maker),
            _ => (self.generator)(self.op, set, maker, listed),
        }
    }
}

/// The ends of a type's range, and the values that arithmetic treats specially. There is no
/// subnormal number, as a device may flush those to zero.
fn edges(dtype: DType) -> Array {
    if dtype.is_float() {
        let Precision { smallest_normal, largest, epsilon } = Precision::of(dtype);
        let whole = [0.5 - epsilon / 4.0, 1.0 / epsilon + 1.0];
        let sizes = [0.0, smallest_normal, 1e-3, 0.5, 1.0, 1.5, 2.5, 12.0, 80.0, 1000.0, largest];
        let sizes = sizes.into_iter().chain(whole).chain([f64::INFINITY]);
        let values: Vec<_> = sizes.flat_map(|size| [size, -size]).chain([f64::NAN]).collect();
        return from_floats(dtype, &[values.len() as i64], values);
    }
    // A bool is any byte. The other integers include those that a float or a half would round.
    let (least, most) = range(if dtype == DType::BOOL { DType::U8 } else { dtype }).into_inner();
    let values = [0, 1, 2, 7, -1, -7, 128, (1 << 24) + 1, (1 << 32) + 1, (1 << 53) + 1];
    let values = values.into_iter().chain([least, least + 1, most / 2 + 1, most - 1, most]);
    let values: Vec<_> = values.filter(|value| (least..=most).contains(value)).collect();
    from_integers(dtype, &[values.len() as i64], values)
}

/// The elements of `values` at some positions, as an array of this shape.
fn pick(values: &Array, shape: &[i64], positions: impl IntoIterator<Item = usize>) -> Array {
    let bits: Vec<_> = super::elements::integers(values).collect();
    from_integers(values.dtype(), shape, positions.into_iter().map(|at| bits[at % bits.len()]))
}

/// The elements of a vector that pass a test.
fn keep(values: &Array, wanted: impl Fn(f64) -> bool) -> Array {
    let numbers = values.to_f64();
    let positions: Vec<_> = (0..numbers.len()).filter(|&at| wanted(numbers[at])).collect();
    pick(values, &[positions.len() as i64], positions)
}

/// Two vectors that between them hold every pair of a vector's elements.
fn pairs(values: &Array) -> [Array; 2] {
    let count = values.shape()[0] as usize;
    let shape = [(count * count) as i64];
    [pick(values, &shape, (0..).map(|at| at / count)), pick(values, &shape, 0..)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_documented_form_has_problems() {
        let page = include_str!("../../../../../docs/forms.md");
        let table = page.split("| Op and form |").nth(1).unwrap().split("\n\n").next().unwrap();
        let names = table.lines().skip(2).flat_map(|row| row.split('|').nth(1).unwrap().split(','));
        let mut documented: Vec<_> = names.map(|name| name.trim().replace("\\*", "")).collect();
        let mut covered = Vec::new();
        for family in Family::all() {
            for &dtype in DType::ALL.iter().filter(|&&dtype| (family.takes)(dtype)) {
                let problems = family.problems(Set::Ordinary, &Maker::new(dtype, 0), DType::ALL);
                assert!(problems.len() >= 5, "{} on {dtype}", family.op);
            }
            covered.push(format!("{}-{}", family.op, family.form));
        }
        documented.sort();
        covered.sort();
        assert_eq!(covered, documented);
    }
}
