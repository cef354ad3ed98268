//! `plugbay.ArgTopK` and `plugbay.DenseRank`. Elements of every type are compared as integer keys.

use half::{bf16, f16};
use plugbay_api::{DType, Element, Result};

use crate::kernels::{Call, Kernels, Spec, input, output, sizes, with_type};
use crate::machine::Machine;
use crate::room::ensure_room;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let numbers: Vec<_> =
        DType::ALL.iter().copied().filter(|&dtype| dtype != DType::BOOL).collect();
    kernels.add(
        Spec::new("ArgTopK", &numbers).domain("plugbay"),
        |machine, call| with_type!(call.input(0)?.dtype(), width, T => top::<T>(machine, call)),
    )?;
    kernels.add(Spec::new("DenseRank", DType::ALL).domain("plugbay"), |_, call| {
        let (dtype, [_, width]) = (call.input(0)?.dtype(), sizes(call, 0)?);
        let (order, y) = (Order::of(dtype), output::<i64>(call)?);
        ensure_room(call.input(0)?.count() + y.len(), 8)?;
        let keys: Vec<_> = with_type!(dtype, width, T => {
            Ok(input::<T>(call, 0)?.iter().map(|&bits| order.key(bits)).collect())
        })?;
        dense_rank(&keys, width, y);
        Ok(())
    })
}

/// How the bits of a type are ordered.
#[derive(Clone, Copy)]
enum Order {
    Truth,
    /// `sign` is the sign bit, or 0 if there is none.
    Integer {
        sign: u64,
    },
    Float {
        sign: u64,
        infinity: u64,
    },
}

impl Order {
    fn of(dtype: DType) -> Self {
        let sign = 1 << (8 * dtype.size() - 1);
        match dtype {
            DType::BOOL => Self::Truth,
            DType::F16 => Self::Float { sign, infinity: f16::INFINITY.to_bits().into() },
            DType::BF16 => Self::Float { sign, infinity: bf16::INFINITY.to_bits().into() },
            DType::F32 => Self::Float { sign, infinity: f32::INFINITY.to_bits().into() },
            DType::F64 => Self::Float { sign, infinity: f64::INFINITY.to_bits() },
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => Self::Integer { sign },
            _ => Self::Integer { sign: 0 },
        }
    }

    /// The two zeros share a key, and all NaNs have the greatest.
    #[inline(always)]
    fn key(self, bits: impl Into<u64>) -> u64 {
        let bits = bits.into();
        match self {
            Self::Truth => bits.min(1),
            Self::Integer { sign } => bits ^ sign,
            Self::Float { sign, infinity } => match bits & !sign {
                size if size > infinity => u64::MAX,
                size => std::hint::select_unpredictable(bits == size, sign + size, sign - size),
            },
        }
    }
}

fn top<T: Element + Into<u64>>(machine: &Machine, call: &Call) -> Result<()> {
    let ([outer, n, inner], x) = (sizes(call, 0)?, input::<T>(call, 0)?);
    let (order, k) =
        (Order::of(call.input(0)?.dtype()), call.describe_output(0)?.shape()[1] as usize);
    let flip = if call.attribute("largest").int()? != 0 { u64::MAX } else { 0 };
    let most = n.min(2 * k + 16);
    ensure_room(most, 16 * machine.tasks_at_once(outer, 16 * x.len()))?;
    machine.for_rows(output::<i64>(call)?, k * inner, 16 * x.len(), &|first, y| {
        let mut best = Vec::with_capacity(most);
        for (y, x) in y.chunks_mut(k * inner).zip(x.chunks(n * inner).skip(first)) {
            for column in 0..inner {
                let keys = x[column..].iter().step_by(inner).map(|&bits| order.key(bits) ^ flip);
                least(keys, k, &mut best);
                y[column..].iter_mut().step_by(inner).zip(&best).for_each(|(y, best)| *y = best.1);
            }
        }
    });
    Ok(())
}

/// Starts `best` with the `k` least keys and their indices, in order. `k` is at least 1.
///
/// Candidates are cut back to `k` whenever they double, after which most keys fail one comparison.
fn least(keys: impl Iterator<Item = u64>, k: usize, best: &mut Vec<(u64, i64)>) {
    best.clear();
    let mut bar = u64::MAX;
    for (key, index) in keys.zip(0..) {
        if key <= bar {
            best.push((key, index));
            if best.len() == 2 * k + 16 {
                bar = cut(best, k);
            }
        }
    }
    cut(best, k);
    best.sort_unstable();
}

/// Keeps the `k` least, and gives the greatest of their keys.
fn cut(best: &mut Vec<(u64, i64)>, k: usize) -> u64 {
    let bar = best.select_nth_unstable(k - 1).1.0;
    best.truncate(k);
    bar
}

fn dense_rank(keys: &[u64], width: usize, y: &mut [i64]) {
    let row = |&at: &usize| &keys[at * width..][..width];
    let mut order: Vec<_> = (0..y.len()).collect();
    order.sort_unstable_by_key(row);
    for (group, rank) in order.chunk_by(|a, b| row(a) == row(b)).zip(0..) {
        group.iter().for_each(|&at| y[at] = rank);
    }
}
