//! `plugbay.ArgTopK` and `plugbay.DenseRank`. Elements of every type are compared as integer keys.

use half::{bf16, f16};
use plugbay_api::{DType, Element, Result};

use crate::kernels::{Call, Kernels, Spec, input, output, sizes, with_type};
use crate::machine::Machine;
use crate::room::ensure_room;
use crate::simd::Simd;

/// How many elements are turned into keys at a time.
const BLOCK: usize = 256;
/// Up to this k, inserting each candidate in its place is faster than selecting among many.
const FEW: usize = 8;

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
    ensure_room(most, 16 * machine.tasks_at_once(outer, 4 * x.len()))?;
    machine.for_rows(output::<i64>(call)?, k * inner, 4 * x.len(), &|first, y| {
        let mut least = Least { k, bar: u64::MAX, best: Vec::with_capacity(most) };
        let mut block = [0; BLOCK];
        for (y, x) in y.chunks_mut(k * inner).zip(x.chunks(n * inner).skip(first)) {
            for column in 0..inner {
                for start in (0..n).step_by(BLOCK) {
                    let (block, x) =
                        (&mut block[..BLOCK.min(n - start)], &x[start * inner + column..]);
                    let widen = |(wide, &bits): (&mut u64, &T)| *wide = bits.into();
                    match inner {
                        1 => block.iter_mut().zip(x).for_each(widen),
                        _ => block.iter_mut().zip(x.iter().step_by(inner)).for_each(widen),
                    }
                    least.consider(machine.simd, (order, flip), block, start as i64);
                }
                let places = y[column..].iter_mut().step_by(inner);
                places.zip(least.finish()).for_each(|(y, (_, index))| *y = index);
            }
        }
    });
    Ok(())
}

/// Finds the `k` least keys of a sequence, and their indices. `k` is at least 1.
struct Least {
    k: usize,
    /// No greater key can be among them. Before long, most keys fail this one comparison.
    bar: u64,
    /// For a small `k`, these are kept in order. Otherwise they are cut back whenever they double.
    best: Vec<(u64, i64)>,
}

impl Least {
    /// Takes the elements from index `first` on, whose keys are XORed with `flip`.
    #[inline(never)]
    fn consider(&mut self, simd: Simd, (order, flip): (Order, u64), block: &mut [u64], first: i64) {
        simd.run(
            #[inline(always)]
            move |_| {
                block.iter_mut().for_each(|bits| *bits = order.key(*bits) ^ flip);
                for (keys, first) in block.chunks(32).zip((first..).step_by(32)) {
                    let bar = self.bar;
                    let passes = |(at, &key): (usize, &u64)| u64::from(key <= bar) << at;
                    let mut passed = keys.iter().enumerate().map(passes).fold(0, |a, b| a | b);
                    while passed != 0 {
                        let at = passed.trailing_zeros();
                        if keys[at as usize] <= self.bar {
                            self.admit(keys[at as usize], first + i64::from(at));
                        }
                        passed &= passed - 1;
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn admit(&mut self, key: u64, index: i64) {
        self.best.push((key, index));
        if self.k <= FEW {
            let mut at = self.best.len() - 1;
            while at > 0 && self.best[at - 1].0 > key {
                self.best.swap(at - 1, at);
                at -= 1;
            }
            if self.best.len() >= self.k {
                self.keep_first();
            }
        } else if self.best.len() == 2 * self.k + 16 {
            self.cut();
        }
    }

    fn cut(&mut self) {
        self.best.select_nth_unstable(self.k - 1);
        self.keep_first();
    }

    /// Keeps the first `k`, which end with their greatest. A later key that equals it loses the tie.
    #[inline(always)]
    fn keep_first(&mut self) {
        self.best.truncate(self.k);
        self.bar = self.best[self.k - 1].0.saturating_sub(1);
    }

    /// Gives them in order, and starts anew.
    fn finish(&mut self) -> impl Iterator<Item = (u64, i64)> {
        if self.k > FEW {
            self.cut();
            self.best.sort_unstable();
        }
        self.bar = u64::MAX;
        self.best.drain(..)
    }
}

fn dense_rank(keys: &[u64], width: usize, y: &mut [i64]) {
    let (least, most) = keys.iter().fold((u64::MAX, 0), |(a, b), &key| (key.min(a), key.max(b)));
    if width == 1 && most.wrapping_sub(least) < keys.len() as u64 {
        // Labels and ids lie so close together that a table of them needs no sorting.
        let mut ranks = vec![0; (most - least) as usize + 1];
        keys.iter().for_each(|key| ranks[(key - least) as usize] = 1);
        ranks.iter_mut().fold(0, |below, rank| below + std::mem::replace(rank, below));
        return y.iter_mut().zip(keys).for_each(|(y, key)| *y = ranks[(key - least) as usize]);
    }
    let row = |&at: &usize| &keys[at * width..][..width];
    let mut order: Vec<_> = (0..y.len()).collect();
    order.sort_unstable_by_key(row);
    for (group, rank) in order.chunk_by(|a, b| row(a) == row(b)).zip(0..) {
        group.iter().for_each(|&at| y[at] = rank);
    }
}
