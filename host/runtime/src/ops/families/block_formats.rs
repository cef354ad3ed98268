//! DequantizePacked: GGUF's blocks of quantised weights, decoded with Gather and bitwise ops.
//!
//! In every format here a block is a run of codes, cut into equal groups. Each group has a scale
//! and perhaps an offset.

use super::*;
use crate::ir::{dtype_from_onnx, dtype_to_onnx};

/// A format, and the values and bytes in one of its blocks.
const FORMATS: &[(&str, i64, i64)] = &[
    ("gguf:q1_0", 128, 18),
    ("gguf:q2_0", 64, 18),
    ("gguf:q4_0", 32, 18),
    ("gguf:q4_1", 32, 20),
    ("gguf:q5_0", 32, 22),
    ("gguf:q5_1", 32, 24),
    ("gguf:q8_0", 32, 34),
    ("gguf:q8_1", 32, 36),
    ("gguf:q2_k", 256, 84),
    ("gguf:q3_k", 256, 110),
    ("gguf:q4_k", 256, 144),
    ("gguf:q5_k", 256, 176),
    ("gguf:q6_k", 256, 210),
    ("gguf:q8_k", 256, 292),
    ("gguf:iq4_nl", 32, 18),
    ("gguf:iq4_xs", 256, 136),
    ("gguf:tq1_0", 256, 54),
    ("gguf:tq2_0", 256, 66),
    ("gguf:mxfp4", 32, 17),
    ("gguf:nvfp4", 64, 36),
];

/// What the codes of the `iq4` formats stand for.
const UNEVEN: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the values of a 4-bit float.
const DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

pub(super) fn ops() -> Vec<Definition> {
    vec![
        Definition::composite("DequantizePacked", [data("x")], dequantize)
            .since(29)
            .with("format", Presence::Required, "")
            .with("shape", Presence::Required, Attribute::Ints(vec![]))
            .attribute("output_dtype", 1),
    ]
}

fn dequantize(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let names: Vec<_> = FORMATS.iter().map(|format| format.0).collect();
    let name = op.choice("format", &names)?;
    let &(_, size, bytes) = FORMATS.iter().find(|format| format.0 == name).expect("it was chosen");
    let (sizes, dtype) =
        (op.ints("shape").unwrap_or_default(), dtype_from_onnx(op.int("output_dtype"))?);
    let count = shape::byte_size(DType::F32, sizes)? as i64 / 4 / size;
    if b.dtype(required::<1>(inputs)[0])? != DType::U8 || !dtype.is_float() {
        return Err(Error::invalid("x must be uint8, and output_dtype a floating-point type"));
    }
    if sizes.last().is_none_or(|last| last % size != 0) {
        return Err(Error::invalid(format!(
            "the shape {sizes:?} must end in a multiple of {size}, the size of a block"
        )));
    }
    let rows = b.private_op(op, "blocks", inputs).given([count as usize, bytes as usize]).reshape(
        |site| {
            site.expect_shape(0, &[shape::product(site.numbers())])
                .and(site.reshaped(site.numbers()))
        },
    )?;
    let (codes, scales, offsets) = Blocks { b, rows }.decode(&name["gguf:".len()..], size)?;
    let groups = b.ty(scales)?.shape[1];
    let reshape = |b: &mut Builder<'_>, x, sizes: &[i64]| {
        let sizes = b.ints(sizes);
        b.call_with("Reshape", &[x, sizes], &[("allowzero", 1.into())])
    };
    let codes = reshape(b, codes, &[count, groups, size / groups])?;
    let mut y = formula!(b, Mul(codes, { b.with_axes(scales, 2, 1)? }))?;
    if let Some(offsets) = offsets {
        y = formula!(b, Add(y, { b.with_axes(offsets, 2, 1)? }))?;
    }
    gives(reshape(b, y, sizes).and_then(|y| b.cast(y, dtype)))
}

/// A run of fields within a block: its first byte, the bits in a field, and how many bytes give
/// their lowest field before the first gives its next.
type Run = [i64; 3];

/// Reads the same fields of every block. Each result has a row for each block.
struct Blocks<'a, 'b> {
    b: &'a mut Builder<'b>,
    rows: Value,
}

impl Blocks<'_, '_> {
    /// `place` gives a field's byte, its lowest bit and its width.
    fn fields(&mut self, count: i64, place: impl Fn(i64) -> [i64; 3]) -> Result<Value> {
        let (b, places) = (&mut *self.b, (0..count).map(place).collect::<Vec<_>>());
        let bytes = b.ints(places.iter().map(|place| place[0]).collect::<Vec<_>>());
        let mut column = |each: fn(&[i64; 3]) -> u8| {
            b.constant(Array::vector(places.iter().map(each).collect::<Vec<_>>()))
        };
        let (shifts, masks) =
            (column(|place| place[1] as u8), column(|place| ((1 << place[2]) - 1) as u8));
        let bytes = b.along("Gather", &[self.rows, bytes], 1)?;
        let shifted =
            b.call_with("BitShift", &[bytes, shifts], &[("direction", "RIGHT".into())])?;
        formula!(b, BitwiseAnd(shifted, masks))
    }

    fn run(&mut self, count: i64, [start, width, lanes]: Run) -> Result<Value> {
        let depth = 8 / width;
        self.fields(count, |at| {
            [start + at / (depth * lanes) * lanes + at % lanes, at / lanes % depth * width, width]
        })
    }

    /// Numbers whose bits are in runs, lowest first, less `zero`.
    fn numbers(&mut self, count: i64, runs: &[Run], zero: f64) -> Result<Value> {
        let mut sum = self.b.constant(Array::scalar(0_u8));
        for &run in runs.iter().rev() {
            let (part, b) = (self.run(count, run)?, &mut *self.b);
            sum = formula!(b, Add(Mul(sum, { f64::from(1 << run[1]) }), part))?;
        }
        let sum = self.b.cast(sum, DType::F32)?;
        self.b.with_number("Sub", sum, zero)
    }

    /// Little-endian elements of a dtype of at most 32 bits.
    fn elements(&mut self, count: i64, start: i64, dtype: DType) -> Result<Value> {
        let size = dtype.size() as i64;
        let word = [DType::U8, DType::U16, DType::U32][size.ilog2() as usize];
        let mut sum = self.b.constant(Array::number(word, 0.0)?);
        for byte in (0..size).rev() {
            let (part, b) =
                (self.fields(count, |at| [start + at * size + byte, 0, 8])?, &mut *self.b);
            sum = formula!(b, Add(Mul(sum, 256.0), { b.cast(part, word)? }))?;
        }
        let typed = self.b.call_with("BitCast", &[sum], &[("to", dtype_to_onnx(dtype).into())])?;
        self.b.cast(typed, DType::F32)
    }

    fn half(&mut self, start: i64) -> Result<Value> {
        self.elements(1, start, DType::F16)
    }

    /// `x` times the block's `float16` at `start`.
    fn scaled(&mut self, x: Value, start: i64) -> Result<Value> {
        let factor = self.half(start)?;
        self.b.call("Mul", &[factor, x])
    }

    /// What the codes in a run stand for.
    fn meanings(&mut self, count: i64, run: Run, meaning: impl Fn(usize) -> f32) -> Result<Value> {
        let table =
            self.b.constant(Array::vector((0..1 << run[1]).map(meaning).collect::<Vec<_>>()));
        let (codes, b) = (self.run(count, run)?, &mut *self.b);
        formula!(b, Gather(table, { b.cast(codes, DType::I64)? }))
    }

    /// The eight 6-bit scales (0) or offsets (1) of `q4_k` and `q5_k`. The last four are in two pieces.
    fn six_bits(&mut self, which: i64) -> Result<Value> {
        let low = self.fields(8, |at| {
            if at < 4 { [4 + 4 * which + at, 0, 6] } else { [8 + at, 4 * which, 4] }
        })?;
        let high = self.fields(8, |at| [4 * which + at, 6, if at < 4 { 0 } else { 2 }])?;
        let b = &mut *self.b;
        let whole =
            formula!(b, Add(low, Mul(high, 16.0))).and_then(|whole| b.cast(whole, DType::F32))?;
        self.scaled(whole, 2 * which)
    }

    /// Base-3 digits, which lie in their bytes as fractions, most significant first.
    fn ternary(&mut self) -> Result<Value> {
        let mut parts = Vec::new();
        for (start, lanes, depth) in [(0, 32, 5), (32, 16, 5), (48, 4, 4)] {
            for digit in 0..depth {
                let meaning =
                    |byte: usize| (byte * 3_usize.pow(digit) % 256 * 3 / 256) as f32 - 1.0;
                parts.push(self.meanings(lanes, [start, 8, 1], meaning)?);
            }
        }
        self.b.along("Concat", &parts, 1)
    }

    /// The `n` codes, the scales and the offsets, in `float32`.
    fn decode(mut self, format: &str, n: i64) -> Result<(Value, Value, Option<Value>)> {
        let (uneven, doubled) =
            (|code: usize| UNEVEN[code].into(), |code: usize| DOUBLED[code].into());
        let codes = match format {
            "q1_0" => self.meanings(n, [2, 1, 1], |bit| [-1.0, 1.0][bit]),
            "q2_0" => self.numbers(n, &[[2, 2, 1]], 1.0),
            "q4_0" => self.numbers(n, &[[2, 4, 16]], 8.0),
            "q4_1" => self.numbers(n, &[[4, 4, 16]], 0.0),
            "q5_0" => self.numbers(n, &[[6, 4, 16], [2, 1, 1]], 16.0),
            "q5_1" => self.numbers(n, &[[8, 4, 16], [4, 1, 1]], 0.0),
            "q8_0" => self.elements(n, 2, DType::I8),
            "q8_1" | "q8_k" => self.elements(n, 4, DType::I8),
            "q2_k" => self.numbers(n, &[[16, 2, 32]], 0.0),
            "q3_k" => self.numbers(n, &[[32, 2, 32], [0, 1, 32]], 4.0),
            "q4_k" => self.numbers(n, &[[16, 4, 32]], 0.0),
            "q5_k" => self.numbers(n, &[[48, 4, 32], [16, 1, 32]], 0.0),
            "q6_k" => self.numbers(n, &[[0, 4, 64], [128, 2, 32]], 32.0),
            "iq4_nl" => self.meanings(n, [2, 4, 16], uneven),
            "iq4_xs" => self.meanings(n, [8, 4, 16], uneven),
            "tq1_0" => self.ternary(),
            "tq2_0" => self.numbers(n, &[[0, 2, 32]], 1.0),
            "mxfp4" => self.meanings(n, [1, 4, 16], doubled),
            _ => self.meanings(n, [4, 4, 8], doubled),
        }?;
        let scales = match format {
            "q8_k" => self.elements(1, 0, DType::F32),
            "q2_k" => self
                .meanings(16, [0, 8, 1], |byte| (byte % 16) as f32)
                .and_then(|x| self.scaled(x, 80)),
            "q3_k" => {
                self.numbers(16, &[[96, 4, 8], [104, 2, 4]], 32.0).and_then(|x| self.scaled(x, 108))
            }
            "q4_k" | "q5_k" => self.six_bits(0),
            "q6_k" => self.elements(16, 192, DType::I8).and_then(|x| self.scaled(x, 208)),
            "iq4_xs" => {
                self.numbers(8, &[[4, 4, 1], [2, 2, 1]], 32.0).and_then(|x| self.scaled(x, 0))
            }
            "tq1_0" => self.half(52),
            "tq2_0" => self.half(64),
            "mxfp4" => self.meanings(1, [0, 8, 1], |byte| 2_f64.powi(byte as i32 - 128) as f32),
            "nvfp4" => self.meanings(4, [0, 8, 1], half_of_float8),
            _ => self.half(0),
        }?;
        let subtracted = match format {
            "q4_1" | "q5_1" => return Ok((codes, scales, Some(self.half(2)?))),
            "q2_k" => self
                .meanings(16, [0, 8, 1], |byte| (byte / 16) as f32)
                .and_then(|x| self.scaled(x, 82))?,
            "q4_k" | "q5_k" => self.six_bits(1)?,
            _ => return Ok((codes, scales, None)),
        };
        Ok((codes, scales, Some(self.b.call("Neg", &[subtracted])?)))
    }
}

/// Half of an unsigned float of four exponent bits and three of fraction. Its NaN reads as 0.
fn half_of_float8(byte: usize) -> f32 {
    match (byte / 8 % 16, byte % 8) {
        _ if byte == 127 => 0.0,
        (0, fraction) => fraction as f32 / 1024.0,
        (exponent, fraction) => ((8 + fraction) << exponent) as f32 / 2048.0,
    }
}
