//! `MatMulInteger`. Both sides lose their zero points and are widened to pairs of `i16`, whose
//! products add up in 32 bits, so no intermediate saturates. A constant B is packed once.

use plugbay_api::{DType, Result};

use super::matrix::{Batch, Matrix};
use super::microkernel::Tiled;
use super::pack::packed_len;
use super::tiling::{self, Right};
use crate::kernels::{Call, Input, Kernels, Node, Setup, Spec, output};
use crate::machine::Machine;
use crate::simd::Simd;
use crate::weights;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let simd = kernels.simd;
    kernels.registrar.prepared_kernel(
        &kernels.kind,
        Spec::new("MatMulInteger", &[DType::U8, DType::I8]).strided(),
        move |setup| Ok((simd, prepack(simd, setup)?)),
        |&(simd, packed), call| compute(&Machine { simd, pool: call.host() }, packed, call),
    )
}

/// One side of the product, with K along its columns: A, or B transposed.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub values: Matrix<'a, u8>,
    /// One for each row.
    pub zero_points: Option<Matrix<'a, u8>>,
    /// Flipping the sign bit of both a signed value and its zero point keeps their difference.
    pub flip: u8,
}

impl<'a> Side<'a> {
    /// Input 0 or 1, at this position in the batch.
    fn of(node: &Node<'a>, input: usize, index: usize) -> Result<Self> {
        let matrix = |tensor: Input<'a>| {
            let matrix = Batch::<u8>::of(tensor)?.matrix(index);
            Ok::<_, plugbay_api::Error>(if input == 0 { matrix } else { matrix.transposed() })
        };
        Ok(Self {
            values: matrix(node.input(input)?)?,
            zero_points: node.optional_input(input + 2).map(matrix).transpose()?,
            flip: if node.input(input)?.dtype() == DType::I8 { 0x80 } else { 0 },
        })
    }

    fn pairs(&self) -> usize {
        self.values.columns.div_ceil(2)
    }

    #[inline(always)]
    fn zero_point(&self, row: usize) -> i16 {
        (self.zero_points.map_or(0, |points| points.at(row, 0)) ^ self.flip).into()
    }

    /// Writes A as rows of pairs.
    pub fn widen(&self, machine: &Machine, target: &mut [i32]) {
        let (pairs, flip) = (self.pairs(), self.flip);
        machine.for_rows(target, pairs, target.len(), &|first, target| {
            machine.simd.run(
                #[inline(always)]
                |_| {
                    for (row, target) in (first..).zip(target.chunks_mut(pairs)) {
                        target[pairs - 1] = 0;
                        let zero = self.zero_point(row);
                        let target =
                            &mut bytemuck::cast_slice_mut::<_, i16>(target)[..self.values.columns];
                        if let Some(values) = self.values.row(row) {
                            for (y, &x) in target.iter_mut().zip(values) {
                                *y = i16::from(x ^ flip) - zero;
                            }
                        } else {
                            for (column, y) in target.iter_mut().enumerate() {
                                *y = i16::from(self.values.at(row, column) ^ flip) - zero;
                            }
                        }
                    }
                },
            );
        });
    }

    /// Writes B as panels of pairs.
    pub fn pack(&self, machine: &Machine, packed: &mut [i32]) {
        let (b, flip, width) =
            (self.values.transposed(), self.flip, i32::microkernel(machine.simd).width);
        let panel_len = self.pairs() * width;
        let pair = move |low: u8, high: u8, zero: i16| {
            let [low, high] = [low, high].map(|x| i16::from(x ^ flip) - zero);
            i32::from(low as u16) | i32::from(high) << 16
        };
        machine.for_rows(packed, panel_len, 2 * packed.len(), &|first, packed| {
            for (panel, target) in (first..).zip(packed.chunks_mut(panel_len)) {
                let columns = panel * width..b.columns.min((panel + 1) * width);
                let zeros: Vec<_> = columns.clone().map(|column| self.zero_point(column)).collect();
                let b = b.block(0..b.rows, columns);
                for (index, target) in target.chunks_exact_mut(width).enumerate() {
                    // An odd K repeats its last row, which meets a zero of A.
                    let rows = [2 * index, (2 * index + 1).min(b.rows - 1)];
                    let (target, rest) = target.split_at_mut(b.columns);
                    rest.fill(0);
                    let target = target.iter_mut().zip(&zeros);
                    if let [Some(low), Some(high)] = rows.map(|row| b.row(row)) {
                        for ((y, &zero), (&low, &high)) in target.zip(low.iter().zip(high)) {
                            *y = pair(low, high, zero);
                        }
                    } else {
                        for (column, (y, &zero)) in target.enumerate() {
                            *y = pair(b.at(rows[0], column), b.at(rows[1], column), zero);
                        }
                    }
                }
            }
        });
    }

    pub fn packed_len(&self, simd: Simd) -> usize {
        packed_len(self.pairs(), self.values.rows, i32::microkernel(simd).width)
    }
}

/// Whether B was consumed, and lies packed in the retained memory.
fn prepack(simd: Simd, setup: &Setup) -> Result<bool> {
    let (b, zero_points) = (setup.input(1)?, setup.optional_input(3));
    let packs = b.has_data() && b.shape().len() == 2 && zero_points.is_none_or(|z| z.has_data());
    if packs {
        let b = Side::of(setup, 1, 0)?;
        let packed = weights::retain(setup, b.packed_len(simd))?;
        b.pack(&Machine { simd, pool: setup.host() }, packed);
        setup.consume(1);
    }
    Ok(packs)
}

fn compute(machine: &Machine, is_packed: bool, call: &Call) -> Result<()> {
    let y = output::<i32>(call)?;
    if call.input(0)?.count() == 0 {
        y.fill(0);
        return Ok(());
    }
    let first = Side::of(call, 0, 0)?;
    let (m, pairs) = (first.values.rows, first.pairs());
    let n = call.describe_output(0)?.shape().last().map_or(1, |&n| n as usize);
    let wide = call.scratch(DType::I32, m * pairs)?.values()?;
    let mut panels: &mut [i32] = &mut [];
    if !is_packed {
        panels =
            call.scratch(DType::I32, Side::of(call, 1, 0)?.packed_len(machine.simd))?.values()?;
    }
    for (index, y) in y.chunks_mut(m * n).enumerate() {
        Side::of(call, 0, index)?.widen(machine, wide);
        let b = if is_packed {
            weights::retained(call)?
        } else {
            Side::of(call, 1, index)?.pack(machine, panels);
            &*panels
        };
        tiling::multiply(
            machine,
            Matrix::dense(wide, m, pairs).into(),
            Right::Packed(b),
            n,
            None,
            y,
        );
    }
    Ok(())
}
