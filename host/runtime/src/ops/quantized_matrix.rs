//! A constant matrix behind a DequantizeLinear, and the products and gathers that read it without
//! its ever becoming floats.

use std::cell::OnceCell;

use super::families::packed_gather::Gathering;
use super::formula::formula;
use super::program::{optional, required};
use super::{Builder, Op, Value, builtin};
use crate::ir::dtype_to_onnx;
use crate::tensor::four_bit::{self, is_four_bit};
use crate::tensor::shape;
use crate::{Array, DType, Result};

/// The blocks that a product is given have at most this many codes. Longer ones repeat their scale.
const LONGEST_BLOCK: usize = 256;
/// How many codes of each row a transposition moves at a time, so that both sides stay in the cache.
const TILE: usize = 32;

/// The codes, scales and zero points of a MatMulNBits.
type Operands = [Option<Value>; 3];

#[derive(Clone)]
pub(crate) struct QuantizedMatrix {
    /// The DequantizeLinear.
    op: Op,
    codes: Array,
    scales: Array,
    zeros: Option<Array>,
    /// How many codes along each axis share a scale.
    steps: [usize; 2],
    /// The value is the transpose of what is stored.
    is_transposed: bool,
    /// For a product that sums over each stored axis. Products share them.
    operands: [OnceCell<Operands>; 2],
}

impl QuantizedMatrix {
    /// What a DequantizeLinear gives, if that is such a matrix: one of 4 bits, or of bytes in blocks.
    /// One that is wrong is left for the op to refuse.
    pub(crate) fn of(b: &Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Option<Self> {
        let constant = |value: Value| b.program.facts(value).constant.clone();
        let (codes, scales) = (constant(optional(inputs, 0)?)?, constant(optional(inputs, 1)?)?);
        let zeros = optional(inputs, 2).map_or(Some(None), |it| constant(it).map(Some))?;
        let &[rows @ 1..=0x7fff_ffff, columns @ 1..=0x7fff_ffff] = codes.shape() else {
            return None;
        };
        let (sizes, block) = ([rows as usize, columns as usize], op.int("block_size"));
        let is_plain_bytes = [DType::U8, DType::I8].contains(&codes.dtype())
            && inputs.iter().flatten().all(|&input| !b.is_four_bit(input));
        let fits = |it: &Array| (it.dtype(), it.shape()) == (codes.dtype(), scales.shape());
        if !(is_four_bit(codes.dtype()) || is_plain_bytes && block > 0)
            || ![DType::F32, DType::F16, DType::BF16].contains(&scales.dtype())
            || ![0, dtype_to_onnx(scales.dtype())].contains(&op.int("output_dtype"))
            || !zeros.as_ref().is_none_or(fits)
        {
            return None;
        }
        let mut steps = sizes;
        if !matches!(scales.shape(), [] | [1]) {
            let axis = shape::axis(op.int("axis"), 2).ok()?;
            let mut wanted = codes.shape().to_vec();
            if block == 0 {
                (steps[axis], wanted) = (1, vec![wanted[axis]]);
            } else {
                steps = [1; 2];
                steps[axis] = usize::try_from(block).ok()?.min(sizes[axis]);
                wanted[axis] = sizes[axis].div_ceil(steps[axis]) as i64;
            }
            (scales.shape() == wanted).then_some(())?;
        }
        let (op, operands) = (op.clone(), Default::default());
        Some(Self { op, codes, scales, zeros, steps, is_transposed: false, operands })
    }

    /// What a Transpose of it gives.
    pub(crate) fn transposed(&self, op: &Op) -> Option<Self> {
        let swaps = op.ints("perm").is_none_or(|order| order == [1, 0]);
        swaps.then(|| Self { is_transposed: !self.is_transposed, ..self.clone() })
    }

    /// The floats.
    pub(crate) fn dequantized(&self, b: &mut Builder<'_>) -> Result<Value> {
        let arrays = [Some(&self.codes), Some(&self.scales), self.zeros.as_ref()];
        let inputs = arrays.map(|array| array.map(|it| b.constant(it.clone())));
        let y = b.on_bytes(&self.op, &inputs)?;
        if !self.is_transposed {
            return Ok(y);
        }
        formula!(b, Transpose(y)).inspect(|_| b.release(y))
    }

    fn sizes(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.codes.shape()[axis] as usize)
    }

    /// The shape of the scales, as a matrix.
    fn grid(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.sizes()[axis].div_ceil(self.steps[axis]))
    }

    /// A Gather from it, unless it is transposed.
    pub(crate) fn gather(
        &self,
        b: &mut Builder<'_>,
        op: &Op,
        indices: Value,
    ) -> Result<Option<Value>> {
        if self.is_transposed {
            return Ok(None);
        }
        let quantized = usize::from(self.steps[1] > 1);
        let (grid, mut wanted) = (self.grid().map(|size| size as i64), self.codes.shape().to_vec());
        wanted[quantized] = grid[quantized];
        let mut spread = |array: &Array| {
            let array = four_bit::unpacked(array)?;
            let own = b.constant(array.viewed(array.dtype(), &grid));
            if wanted == grid { Ok(own) } else { formula!(b, Expand(own, { b.ints(&*wanted) })) }
        };
        let (scales, zeros) = (spread(&self.scales)?, self.zeros.as_ref().map(spread).transpose()?);
        let gathering = Gathering {
            gather_axis: op.int("axis"),
            quantize_axis: quantized as i64,
            block_size: self.steps[quantized] as i64,
            is_checked: true,
        };
        let data = b.constant(self.codes.clone());
        gathering
            .add_for_codes(b, data, &[Some(data), Some(indices), Some(scales), zeros])
            .map(Some)
    }

    /// A MatMul or a Gemm whose B it is, if its blocks lie along the sum.
    pub(crate) fn product(
        &self,
        b: &mut Builder<'_>,
        op: &Op,
        inputs: &[Option<Value>],
    ) -> Result<Option<Value>> {
        let ([mut a], is_gemm) = (required(inputs), op.is("Gemm"));
        let depth = usize::from(self.is_transposed != (is_gemm && op.int("transB") != 0));
        let (k, n, step) = (self.sizes()[depth], self.sizes()[1 - depth], self.steps[depth]);
        let block =
            if step == k { k.next_power_of_two().max(16) } else { 1 << step.trailing_zeros() };
        let (block, mut addend) = (block.min(LONGEST_BLOCK), optional(inputs, 2));
        let fits = |value, shape: &dyn Fn(&[i64]) -> bool| {
            b.ty(value).is_ok_and(|ty| ty.dtype == self.scales.dtype() && shape(&ty.shape))
        };
        let is_row = |sizes: &[i64]| match *sizes {
            [] => true,
            [size] | [1, size] => size == 1 || size == n as i64,
            _ => false,
        };
        let suits = match is_gemm {
            true => fits(a, &|it| it.len() == 2) && addend.is_none_or(|it| fits(it, &is_row)),
            false => b.ty(a).is_err() || fits(a, &|it| !it.is_empty()),
        };
        if block < 16 || !suits {
            return Ok(None);
        }
        let [alpha, beta] = ["alpha", "beta"].map(|it| if is_gemm { op.float(it) } else { 1.0 });
        if is_gemm && op.int("transA") != 0 {
            a = formula!(b, Transpose(a))?;
        }
        let scaled = |b: &mut Builder<'_>, x, factor: f64| {
            if factor == 1.0 { Ok(x) } else { formula!(b, Mul(x, factor)) }
        };
        addend = addend.filter(|_| beta != 0.0).map(|it| scaled(b, it, beta)).transpose()?;
        let bias = addend
            .take_if(|it| alpha == 1.0 && b.ty(*it).is_ok_and(|ty| ty.shape[..] == [n as i64]));
        let [codes, scales, zeros] = match self.operands[depth].get() {
            Some(operands) => *operands,
            None => {
                let arrays = self.by_columns(depth, block)?;
                *self.operands[depth].get_or_init(|| arrays.map(|it| Some(b.constant(it?))))
            }
        };
        let attributes = [("K", k), ("N", n), ("bits", self.bits()), ("block_size", block)]
            .map(|(name, value)| (name, (value as i64).into()));
        let product = Op::new(builtin("com.microsoft.MatMulNBits"), &attributes, 1)?;
        let y = b.apply(product, &[Some(a), codes, scales, zeros, None, bias])?[0];
        let y = scaled(b, y, alpha)?;
        addend.map_or(Ok(y), |addend| formula!(b, Add(y, addend))).map(Some)
    }

    fn bits(&self) -> usize {
        if is_four_bit(self.codes.dtype()) { 4 } else { 8 }
    }

    /// The operands of a product that sums over the stored axis `depth`: a row for each of its
    /// columns, in blocks of `block`.
    fn by_columns(&self, depth: usize, block: usize) -> Result<[Option<Array>; 3]> {
        let (sizes, steps, bits) = (self.sizes(), self.steps, self.bits());
        let (k, n, blocks) = (sizes[depth], sizes[1 - depth], sizes[depth].div_ceil(block));
        let position = move |width: usize, along: usize, across: usize| match depth {
            0 => along * width + across,
            _ => across * width + along,
        };
        let width = self.grid()[1];
        let in_grid = move |column: usize, at: usize| {
            position(width, at * block / steps[depth], column / steps[1 - depth])
        };
        // Flipping the top bit of a signed code adds the zero point that a product assumes.
        let is_signed = four_bit::widened(self.codes.dtype()) == DType::I8;
        let packing = Packing { bits, flip: u8::from(is_signed) << (bits - 1) };

        let shape = [n, blocks, block * bits / 8].map(|size| size as i64);
        let codes = if depth == 1 && k % block == 0 && !is_signed {
            self.codes.viewed(DType::U8, &shape)
        } else {
            self.codes.derived(DType::U8, &shape, move |from, to| {
                packing.fill(from, to, [n, k], |column, at| position(sizes[1], at, column));
            })?
        };
        let (dtype, shape) = (self.scales.dtype(), [n as i64, blocks as i64]);
        let scales = self.scales.derived(dtype, &shape, move |from, to| {
            for (at, scale) in to.chunks_exact_mut(dtype.size()).enumerate() {
                let start = in_grid(at / blocks, at % blocks) * scale.len();
                scale.copy_from_slice(&from[start..][..scale.len()]);
            }
        })?;
        let shape = [n as i64, (blocks * bits).div_ceil(8) as i64];
        let zeros = match &self.zeros {
            Some(zeros) => Some(zeros.derived(DType::U8, &shape, move |from, to| {
                packing.fill(from, to, [n, blocks], in_grid);
            })?),
            None if is_signed => None,
            None => Some(Array::new(&shape, vec![0_u8; n * shape[1] as usize])?),
        };
        Ok([Some(codes), Some(scales), zeros])
    }
}

/// How codes are copied.
#[derive(Clone, Copy)]
struct Packing {
    bits: usize,
    /// The bits of each that are inverted.
    flip: u8,
}

impl Packing {
    /// Packs `length` codes into the start of each of the `rows` of `to`, which is zeros. `source`
    /// gives the position in `from` of a row's code.
    fn fill(
        self,
        from: &[u8],
        to: &mut [u8],
        [rows, length]: [usize; 2],
        source: impl Fn(usize, usize) -> usize,
    ) {
        let width = to.len() / rows;
        for start in (0..length).step_by(TILE) {
            for (row, bytes) in to.chunks_exact_mut(width).enumerate() {
                for at in start..length.min(start + TILE) {
                    let position = source(row, at);
                    if self.bits == 8 {
                        bytes[at] = from[position] ^ self.flip;
                    } else {
                        bytes[at / 2] |=
                            (four_bit::code(from, position) ^ self.flip) << (at % 2 * 4);
                    }
                }
            }
        }
    }
}
