//! `MatMulInteger`, `QLinearMatMul` and `plugbay.ScaledMatMul`, which differ in what they make of the
//! sums. A constant B is packed once.

use plugbay_api::Result;

use super::gemm::{Block, COLUMNS, Product, cost, for_products, own};
use super::panels::{Panels, Weights};
use super::tile::Kernel;
use super::{BYTES, Requantizer, bytes, flip};
use crate::activation::Activation;
use crate::disjoint::Disjoint;
use crate::kernels::{Call, Input, Kernels, Setup, Spec, input, output};
use crate::machine::Machine;
use crate::matmul::{Batch, Matrix};
use crate::room::ensure_room;
use crate::simd::Simd;
use crate::weights;

/// Where an op has B, A's zero point and B's.
type Places = [usize; 3];

/// Is given a block, and how many rows of the output come before its matrix.
type Finish<'a> = &'a (dyn Fn(usize, Block) + Sync);

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let scaled = Spec::new("ScaledMatMul", BYTES).domain("plugbay");
    type Compute = fn(&Prepared, &Call) -> Result<()>;
    let ops: [(_, _, Compute); 3] = [
        (Spec::new("MatMulInteger", BYTES).strided(), [1, 2, 3], integer),
        (Spec::new("QLinearMatMul", BYTES), [3, 2, 5], requantized),
        (scaled.supports(|node| Activation::of(node).map(drop)), [1, 5, 6], scaled_product),
    ];
    let simd = kernels.simd;
    for (spec, places, compute) in ops {
        let prepare = move |setup: &Setup| Prepared::new(simd, places, setup);
        kernels.registrar.prepared_kernel(&kernels.kind, spec, prepare, compute)?;
    }
    Ok(())
}

struct Prepared {
    simd: Simd,
    places: Places,
    /// If B was consumed, and its units lie in the retained memory.
    packed: Option<Panels>,
}

/// The zero points of the rows of one matrix of a batch, or of its columns, each XORed with `flip`.
fn zero_points(given: Option<Input>, index: usize, flip: u8) -> Result<Vec<u8>> {
    let Some(given) = given else { return Ok(vec![flip]) };
    if given.shape().len() < 2 {
        return Ok(bytes(given)?.iter().map(|zero| zero ^ flip).collect());
    }
    let all = Batch::<u8>::of(given)?.matrix(index);
    let all = if all.rows > 1 { all.transposed() } else { all };
    let count = if all.column_stride == 0 { 1 } else { all.columns };
    Ok((0..count).map(|at| all.at(0, at) ^ flip).collect())
}

/// Writes some rows of a matrix `stride` apart, as unsigned bytes.
fn copy_rows(a: Matrix<u8>, flip: u8, target: &mut [u8], stride: usize) {
    for row in 0..if a.columns > 0 { a.rows } else { 0 } {
        let target = &mut target[row * stride..][..a.columns];
        match a.row(row) {
            Some(values) if flip == 0 => target.copy_from_slice(values),
            Some(values) => target.iter_mut().zip(values).for_each(|(y, x)| *y = x ^ flip),
            None => target.iter_mut().enumerate().for_each(|(at, y)| *y = a.at(row, at) ^ flip),
        }
    }
}

impl Prepared {
    fn new(simd: Simd, places: Places, setup: &Setup) -> Result<Self> {
        let (b, mut packed) = (setup.input(places[0])?, None);
        if b.has_data() && b.count() > 0 && b.shape().len() == 2 {
            let b = Weights { values: Batch::of(b)?.first, flip: flip(b) ^ 0x80 };
            let panels =
                packed.insert(Panels::new(b.kernel(simd), b.values.rows, b.values.columns));
            let units = weights::retain(setup, panels.units())?;
            panels.pack(&Machine { simd, pool: setup.host() }, b, units);
            setup.consume(places[0] as u32);
        }
        Ok(Self { simd, places, packed })
    }

    fn multiply(&self, call: &Call, finish: Finish) -> Result<()> {
        let [b, a_zero, b_zero] = self.places;
        let (a, b, y) = (call.input(0)?, call.input(b)?, call.describe_output(0)?);
        let (a_flip, b_flip, a) = (flip(a), flip(b) ^ 0x80, Batch::<u8>::of(a)?);
        let (m, k, n) = (a.first.rows, a.first.columns, columns(call)?);
        let count = y.count() / (m * n);
        let mut zeros = Vec::new();
        let (zero_inputs, machine) = (
            [a_zero, b_zero].map(|at| call.optional_input(at)),
            &Machine { simd: self.simd, pool: call.host() },
        );
        // Those of a batch are, as a rule, the same for each of its matrices.
        let varies = |it: &Input| it.strides().iter().rev().skip(2).any(|&stride| stride != 0);
        for index in 0..if zero_inputs.iter().flatten().any(varies) { count } else { 1 } {
            let a = zero_points(zero_inputs[0], index, a_flip)?.into_iter().map(i32::from);
            let b = zero_points(zero_inputs[1], index, b_flip)?.into_iter();
            zeros.push([a.collect::<Vec<_>>(), b.map(|zero| (zero as i8).into()).collect()]);
        }
        let one = |machine: &Machine, index: usize, b: (&Panels, &[i32])| {
            let (a, [a_zeros, b_zeros]) = (a.matrix(index), &zeros[index % zeros.len()]);
            let a = &|rows, target: &mut [u8], stride| {
                copy_rows(a.block(rows, 0..k), a_flip, target, stride);
            };
            let product = Product { rows: m, a, b, a_zeros, b_zeros, bias: None };
            product.compute(machine, &|block| finish(index * m, block))
        };
        if let Some(panels) = &self.packed {
            return one(machine, 0, (panels, weights::retained(call)?));
        }
        let b = Batch::<u8>::of(b)?;
        for_products(machine, (count, cost(m, k, n).saturating_mul(count)), &|machine, products| {
            let mut panels = Panels::new(Kernel::all(machine.simd)[0], k, n);
            ensure_room(panels.units() + 8 * n, 4)?;
            let mut units = vec![0; panels.units()];
            for index in products {
                panels.pack(machine, Weights { values: b.matrix(index), flip: b_flip }, &mut units);
                one(machine, index, (&panels, &units))?;
            }
            Ok(())
        })
    }
}

fn columns(call: &Call) -> Result<usize> {
    Ok(call.describe_output(0)?.shape().last().map_or(1, |&n| n as usize))
}

fn integer(prepared: &Prepared, call: &Call) -> Result<()> {
    let (n, y) = (columns(call)?, Disjoint::new(output::<i32>(call)?));
    prepared.multiply(call, &|top, Block { rows, columns, sums, offsets, .. }| {
        for (row, sums) in rows.zip(sums) {
            // SAFETY: the blocks do not overlap.
            let y = unsafe { y.slice((top + row) * n + columns.start, columns.len()) };
            for (y, (sum, &offset)) in y.iter_mut().zip(sums.iter().zip(offsets)) {
                *y = sum.wrapping_add(offset);
            }
        }
    })
}

fn requantized(prepared: &Prepared, call: &Call) -> Result<()> {
    let (n, y) = (columns(call)?, Disjoint::new(output::<u8>(call)?));
    let requantizer = Requantizer::new(call, n)?;
    prepared.multiply(call, &|top, mut block| {
        requantizer.block(prepared.simd, 0, &mut block);
        let Block { rows, columns, spare, .. } = block;
        for (row, results) in rows.zip(spare) {
            // SAFETY: the blocks do not overlap.
            let y = unsafe { y.slice((top + row) * n + columns.start, columns.len()) };
            y.copy_from_slice(&results[..columns.len()]);
        }
    })
}

fn scaled_product(prepared: &Prepared, call: &Call) -> Result<()> {
    let (n, y) = (columns(call)?, Disjoint::new(output::<f32>(call)?));
    let [bias, residual] = [2, 3].map(|at| call.optional_input(at).map(|it| it.values::<f32>()));
    let (bias, residual, scales) = (bias.transpose()?, residual.transpose()?, input(call, 4)?);
    let activation = Activation::of(call)?;
    prepared.multiply(call, &|_, Block { rows, columns, sums, offsets, .. }| {
        // Adding this changes nothing, not even the sign of a zero.
        let (mut factors, mut addends) = ([0.0_f32; COLUMNS], [-0.0; COLUMNS]);
        factors.iter_mut().zip(columns.clone()).for_each(|(it, at)| *it = own(scales, at));
        if let Some(bias) = bias {
            addends[..columns.len()].copy_from_slice(&bias[columns.clone()]);
        }
        prepared.simd.run(
            #[inline(always)]
            |fma| {
                for (row, sums) in rows.zip(sums) {
                    let (start, count) = (row * n + columns.start, columns.len().min(COLUMNS));
                    // SAFETY: the blocks do not overlap.
                    let y = unsafe { y.slice(start, count) };
                    for (at, y) in y.iter_mut().enumerate() {
                        *y = sums[at].wrapping_add(offsets[at]) as f32 * factors[at] + addends[at];
                    }
                    if let Some(residual) = residual {
                        y.iter_mut().zip(&residual[start..]).for_each(|(y, addend)| *y += addend);
                    }
                    activation.apply(fma, y);
                }
            },
        );
    })
}
