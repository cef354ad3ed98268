//! `plugbay.QuantizedLSTM`. Each row of X and of the state is rounded to bytes over its own range, so
//! no sequence depends on another, or on the number of threads. Constant weights are packed once.

use plugbay_api::{Code, DType, Error, Result};

use super::gemm::{Block, Product, ROWS, cost, for_products};
use super::panels::{Panels, Weights};
use super::runs::{Steps, quantize_bytes};
use super::{BYTES, bytes, flip, quantize};
use crate::disjoint::Disjoint;
use crate::kernels::{Call, Kernels, Node, Setup, Spec, input, sizes};
use crate::machine::Machine;
use crate::matmul::Matrix;
use crate::recurrent::lstm_cell;
use crate::room::ensure_room;
use crate::weights;

/// The inputs W and R.
const WEIGHTS: [usize; 2] = [1, 2];

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let simd = kernels.simd;
    let prepare = move |setup: &Setup| {
        let (machine, mut packed) = (&Machine { simd, pool: setup.host() }, None);
        let is_fixed = |at| setup.input(at).is_ok_and(|it| it.has_data() && it.count() > 0);
        if WEIGHTS.into_iter().all(is_fixed) {
            packed = Some(pack(machine, setup, |count| weights::retain(setup, count))?.0);
            WEIGHTS.into_iter().for_each(|at| setup.consume(at as u32));
        }
        Ok((simd, packed))
    };
    let spec = Spec::new("QuantizedLSTM", BYTES).domain("plugbay");
    kernels.registrar.prepared_kernel(&kernels.kind, spec, prepare, |(simd, packed), call| {
        let machine = &Machine { simd: *simd, pool: call.host() };
        match packed {
            Some(packed) => compute(machine, call, packed, weights::retained(call)?),
            None => {
                let (packed, units) =
                    pack(machine, call, |count| call.scratch(DType::I32, count)?.values())?;
                compute(machine, call, &packed, units)
            }
        }
    })
}

/// Each direction's W and then each one's R, with where its units start.
type Packed = Vec<(Panels, usize)>;

fn pack<'a>(
    machine: &Machine,
    node: &Node,
    allocate: impl FnOnce(usize) -> Result<&'a mut [i32]>,
) -> Result<(Packed, &'a [i32])> {
    let (mut packed, mut matrices, mut total) = (Vec::new(), Vec::new(), 0);
    for given in WEIGHTS.map(|at| node.input(at)) {
        let given = given?;
        let &[ways, terms, columns] = given.shape() else {
            return Err(Error::invalid("W and R must be [directions, width, 4 × hidden]"));
        };
        let [terms, columns] = [terms, columns].map(|size| size as usize);
        for way in 0..ways as usize {
            let values = Matrix::dense(&bytes(given)?[way * terms * columns..], terms, columns);
            let weights = Weights { values, flip: flip(given) ^ 0x80 };
            let panels = Panels::new(weights.kernel(machine.simd), terms, columns);
            let start = total;
            total += panels.units();
            packed.push((panels, start));
            matrices.push(weights);
        }
    }
    let units = allocate(total)?;
    for ((panels, start), weights) in packed.iter_mut().zip(matrices) {
        panels.pack(machine, weights, &mut units[*start..]);
    }
    Ok((packed, units))
}

/// One direction's W or R.
struct Factor<'a> {
    packed: (&'a Panels, &'a [i32]),
    scales: &'a [f32],
    zeros: Vec<i32>,
}

/// The scale and the zero point that spread a row's range, with 0 in it, over the bytes. The scale is
/// not finite if an element is not.
#[inline(always)]
fn range(row: &[f32]) -> (f32, i32) {
    // As integers, the sizes are in order and NaN is the largest.
    let (mut below, mut above) = (0, 0);
    for bits in row.iter().map(|x| x.to_bits() as i32) {
        (below, above) = (below.max(bits ^ i32::MIN), above.max(bits));
    }
    let [below, above] = [below, above].map(|bits| f32::from_bits(bits as u32) / 255.0);
    let scale = if below + above == 0.0 { 1.0 } else { below + above };
    (scale, quantize(255.0 * below / scale, 0, [0, 255]))
}

impl Factor<'_> {
    /// Adds the product of some rows and the weights to `sums`.
    fn add_product(&self, machine: &Machine, rows: &[&[f32]], sums: &mut [f32]) -> Result<()> {
        let (mut scales, mut zeros, simd) = (Vec::new(), Vec::new(), machine.simd);
        simd.run(
            #[inline(always)]
            |_| {
                for row in rows {
                    let (scale, zero) = range(row);
                    scales.push(scale);
                    zeros.push(zero);
                }
            },
        );
        let product = Product {
            rows: rows.len(),
            a: &|some, target, stride| {
                for (index, row) in some.enumerate() {
                    let (x, steps) = (rows[row], Steps { flip: 0, zero: zeros[row] as u8 });
                    quantize_bytes(
                        simd,
                        x,
                        (scales[row], steps),
                        &mut target[index * stride..][..x.len()],
                    );
                }
            },
            b: self.packed,
            a_zeros: &zeros,
            b_zeros: &self.zeros,
            bias: None,
        };
        let (y, n) = (Disjoint::new(sums), self.scales.len());
        product.compute(machine, &|Block { rows, columns, sums, offsets, .. }| {
            simd.run(
                #[inline(always)]
                |_| {
                    for (row, sums) in rows.zip(sums) {
                        // SAFETY: the blocks do not overlap.
                        let y = unsafe { y.slice(row * n + columns.start, columns.len()) };
                        let (own, terms) = (scales[row], sums.iter().zip(offsets));
                        let places = y.iter_mut().zip(&self.scales[columns.clone()]);
                        for ((y, scale), (sum, &offset)) in places.zip(terms) {
                            *y += sum.wrapping_add(offset) as f32 * (own * scale);
                        }
                    }
                },
            );
        })
    }
}

fn compute(machine: &Machine, call: &Call, packed: &Packed, units: &[i32]) -> Result<()> {
    let ([steps, batch, width], [ways, hidden, gates]) = (sizes(call, 0)?, sizes(call, 2)?);
    let lengths = call.optional_input(4).map(|input| input.values::<i32>()).transpose()?;
    let is_wrong = |length: &&i32| usize::try_from(**length).map_or(true, |it| it > steps);
    if let Some(length) = lengths.into_iter().flatten().find(is_wrong) {
        let message =
            format!("sequence_lens has {length}, which is out of range for {steps} steps");
        return Err(Error::new(Code::OutOfRange, message));
    }
    let optional = |at| call.optional_input(at).map(|input| input.values::<f32>()).transpose();
    let (x, bias, peepholes) = (input::<f32>(call, 0)?, optional(3)?, optional(7)?);
    let initial = [optional(5)?, optional(6)?];
    let mut factors = Vec::new();
    for (index, (panels, start)) in packed.iter().enumerate() {
        let (which, own) = (index / ways, index % ways * gates..(index % ways + 1) * gates);
        let (zeros, scales) = (call.input(9 + 2 * which)?, input::<f32>(call, 8 + 2 * which)?);
        let signed = |zero: &u8| i32::from((zero ^ flip(zeros) ^ 0x80) as i8);
        let mut zeros: Vec<_> = bytes(zeros)?[own.clone()].iter().map(signed).collect();
        if zeros.iter().all(|&zero| zero == zeros[0]) {
            zeros.truncate(1);
        }
        factors.push(Factor { packed: (panels, &units[*start..]), scales: &scales[own], zeros });
    }
    let is_reverse = call.attribute("direction").string()? == b"reverse";
    let y = Disjoint::new(call.output(0)?.values::<f32>()?);
    let last = [Disjoint::new(call.output(1)?.values()?), Disjoint::new(call.output(2)?.values()?)];
    let length = |row: usize| lengths.map_or(steps, |all| all[row] as usize);
    let at_once = (ROWS / batch).max(1);
    ensure_room((at_once * batch).saturating_mul(gates + 8), 4 * ways)?;
    let sweep = |machine: &Machine, way: usize| {
        let size = batch * hidden;
        let [h, c] = [0, 1].map(|which| {
            // SAFETY: each direction is swept once, and has states of its own.
            let state: &mut [f32] = unsafe { last[which].slice(way * size, size) };
            match initial[which] {
                Some(all) => state.copy_from_slice(&all[way * size..][..size]),
                None => state.fill(0.0),
            }
            state
        });
        let both = bias.map(|all| all[2 * way * gates..].split_at(gates));
        let bias: Vec<_> = (0..gates).map(|at| both.map_or(0.0, |(w, r)| w[at] + r[at])).collect();
        let peepholes =
            peepholes.map(|all| [0, 1, 2].map(|gate| &all[(3 * way + gate) * hidden..][..hidden]));
        let step = |turn: usize| if is_reverse || way == 1 { steps - 1 - turn } else { turn };
        let mut sums = Vec::new();
        for first in (0..steps).step_by(at_once) {
            let turns = first..steps.min(first + at_once);
            let rows = turns.clone().flat_map(|turn| (step(turn) * batch..).take(batch));
            let rows: Vec<_> = rows.map(|row| &x[row * width..][..width]).collect();
            sums.clear();
            rows.iter().for_each(|_| sums.extend_from_slice(&bias));
            factors[way].add_product(machine, &rows, &mut sums)?;
            for (step, sums) in turns.map(step).zip(sums.chunks_mut(batch * gates)) {
                factors[ways + way].add_product(
                    machine,
                    &Vec::from_iter(h.chunks(hidden)),
                    sums,
                )?;
                let states = h.chunks_mut(hidden).zip(c.chunks_mut(hidden));
                for (row, (sums, (h, c))) in sums.chunks_mut(gates).zip(states).enumerate() {
                    // SAFETY: each direction has its own part of each step.
                    let y = unsafe { y.slice((step * ways + way) * size + row * hidden, hidden) };
                    if step >= length(row) {
                        y.fill(0.0);
                        continue;
                    }
                    let mut parts = sums.chunks_mut(hidden);
                    let gates = [(); 4].map(|()| parts.next().expect("there are four gates"));
                    machine.simd.run(
                        #[inline(always)]
                        |fma| lstm_cell(fma, gates, peepholes, c, h),
                    );
                    y.copy_from_slice(h);
                }
            }
        }
        for row in (0..batch).filter(|&row| lengths.is_some() && length(row) == 0) {
            h[row * hidden..][..hidden].fill(0.0);
            c[row * hidden..][..hidden].fill(0.0);
        }
        Ok(())
    };
    let cost = cost(batch, width + hidden, gates).saturating_mul(ways * steps);
    for_products(machine, (ways, cost), &|machine, mut ways| {
        ways.try_for_each(|way| sweep(machine, way))
    })
}
