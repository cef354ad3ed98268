//! Compares packed products with plain loops in `f64`.

use super::*;
use crate::simd::Level;
use crate::testing::{assert_close, machines, noise};

/// The inputs of the form.
struct Case {
    sizes: [usize; 3],
    bits: usize,
    block: usize,
    a: Vec<f32>,
    codes: Vec<u8>,
    scales: Vec<f32>,
    zeros: Option<Vec<u8>>,
    bias: Option<Vec<f32>>,
}

impl Case {
    /// With zero points it has a bias too.
    fn new([m, k, n]: [usize; 3], bits: usize, block: usize, has_zeros: bool) -> Self {
        let bytes = |count, seed| noise(count, seed).into_iter().map(|x| (x * 128.0 + 128.0) as u8);
        let blocks = k.div_ceil(block);
        Self {
            sizes: [m, k, n],
            bits,
            block,
            a: noise(m * k, 1),
            codes: bytes(n * blocks * block * bits / 8, 2).collect(),
            scales: noise(n * blocks, 3).iter().map(|x| x / (1 << bits) as f32).collect(),
            zeros: has_zeros.then(|| bytes(n * (blocks * bits).div_ceil(8), 4).collect()),
            bias: has_zeros.then(|| noise(n, 5)),
        }
    }

    fn product(&self, machine: &Machine, may_quantize: bool) -> Vec<f32> {
        let ([m, k, n], Self { bits, block, .. }) = (self.sizes, self);
        let given = Given {
            codes: &self.codes,
            scales: &self.scales,
            zeros: self.zeros.as_deref(),
            bits: *bits,
            block: *block,
            blocks: k.div_ceil(*block),
            columns: n,
        };
        let layout =
            Layout::new(machine.simd, &given, Format::narrowest(machine.simd, given.scales));
        let (mut memory, mut y) = (vec![f32::NAN; layout.words()], vec![f32::NAN; m * n]);
        layout.pack(machine, &given, &mut memory);
        let (a, weights) = (Matrix::dense(&self.a, m, k), Weights::new(layout, &memory));
        let product = Product { a, weights, bias: self.bias.as_deref() };
        multiply(machine, product, may_quantize, &mut y).unwrap();
        if let Some(tiles) = integer::tiles(machine.simd, *bits, false).filter(|_| may_quantize) {
            let mut without_vnni = vec![f32::NAN; m * n];
            integer::multiply(machine, tiles, product, &mut without_vnni).unwrap();
            let bits = |y: &[f32]| Vec::from_iter(y.iter().map(|y| y.to_bits()));
            assert!(bits(&y) == bits(&without_vnni));
        }
        y
    }

    fn plain_product(&self, a: &[f32]) -> Vec<f64> {
        let ([m, k, n], Self { bits, block, .. }) = (self.sizes, self);
        let code = |all: &[u8], column: usize, at: usize| {
            let byte = all[all.len() / n * column + at * bits / 8];
            f64::from((u32::from(byte) >> (at * bits % 8)) % (1 << bits))
        };
        let weight = |at: usize| {
            let (column, term) = (at / k, at % k);
            let zero = self.zeros.as_ref().map(|all| code(all, column, term / block));
            (code(&self.codes, column, term) - zero.unwrap_or(f64::from(1 << (bits - 1))))
                * f64::from(self.scales[column * k.div_ceil(*block) + term / block])
        };
        let weights: Vec<_> = (0..n * k).map(weight).collect();
        let output = |at: usize| {
            let terms = a[at / n * k..][..k].iter().zip(&weights[at % n * k..]);
            let bias = self.bias.as_ref().map_or(0.0, |bias| bias[at % n].into());
            terms.map(|(&a, w)| f64::from(a) * w).sum::<f64>() + bias
        };
        (0..m * n).map(output).collect()
    }

    /// A, with each run moved to multiples of its peak over 127.
    fn rounded(&self) -> Vec<f32> {
        let runs = self.a.chunks(self.sizes[1]).flat_map(|row| row.chunks(self.block.min(32)));
        let round = |run: &[f32]| {
            let peak = run.iter().fold(1e-20_f32, |peak, x| peak.max(x.abs()));
            Vec::from_iter(
                run.iter().map(|x| (x * (127.0 / peak)).round_ties_even() * peak / 127.0),
            )
        };
        runs.flat_map(round).collect()
    }

    fn check(&self) {
        let (exact, rounded) = (self.plain_product(&self.a), self.plain_product(&self.rounded()));
        for machine in machines() {
            assert_close(&self.product(machine, false), &exact, 1e-4);
            let want = if machine.simd.level() == Level::Portable { &exact } else { &rounded };
            assert_close(&self.product(machine, true), want, 1e-4);
        }
    }
}

#[test]
fn every_layout_and_every_edge_of_a_tile_is_right() {
    for (bits, has_zeros) in [(4, false), (4, true), (8, false), (8, true)] {
        for block in [16, 32, 128] {
            for sizes in [[1, 1, 1], [1, 96, 330], [2, 41, 17], [4, 160, 64], [7, 300, 65]] {
                Case::new(sizes, bits, block, has_zeros).check();
            }
        }
    }
}

#[test]
fn products_that_are_cut_into_tasks_and_blocks_are_right() {
    for sizes in [[1, 1000, 700], [35, 1700, 70], [133, 100, 90], [33, 300, 3]] {
        Case::new(sizes, 4, 64, true).check();
    }
}

#[test]
fn scales_that_fit_16_bits_give_the_same_product() {
    let roundings: [fn(f32) -> f32; 2] =
        [|x| half::f16::from_f32(x).to_f32(), |x| half::bf16::from_f32(x).to_f32()];
    for (round, has_zeros) in roundings.into_iter().zip([true, false]) {
        for m in [1, 5] {
            let mut case = Case::new([m, 100, 70], 4, 32, has_zeros);
            case.scales.iter_mut().for_each(|scale| *scale = round(*scale));
            case.check();
        }
    }
}

#[test]
fn the_largest_codes_do_not_saturate() {
    for bits in [4, 8] {
        let mut case = Case::new([5, 256, 20], bits, 256, true);
        case.codes.fill(u8::MAX);
        case.zeros.iter_mut().for_each(|zeros| zeros.fill(0));
        case.a.iter_mut().enumerate().for_each(|(at, a)| *a = [1.0, -1.0][at / 256 % 2]);
        case.check();
    }
}

#[test]
fn a_row_of_huge_numbers_does_not_overflow_before_it_is_scaled() {
    for bits in [4, 8] {
        let mut case = Case::new([1, 70, 40], bits, 32, false);
        let want = case.plain_product(&case.a);
        case.a.iter_mut().for_each(|a| *a *= 1e38);
        case.scales.iter_mut().for_each(|scale| *scale *= 1e-8);
        for (machine, may_quantize) in machines().zip([false, true].into_iter().cycle()) {
            let y = Vec::from_iter(case.product(machine, may_quantize).iter().map(|y| y * 1e-30));
            assert_close(&y, &want, 1e-4);
        }
    }
}

#[test]
fn a_row_that_cannot_be_quantised_is_multiplied_as_it_is() {
    let mut case = Case::new([6, 70, 40], 4, 32, false);
    for (row, stray) in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e35].into_iter().enumerate() {
        case.a[row * 70 + 66] = stray;
    }
    case.a[4 * 70..5 * 70].iter_mut().for_each(|a| *a *= 1e-34);
    case.a[5 * 70..].fill(0.0);
    let mut want = case.plain_product(&case.a);
    want[4 * 40..].iter_mut().for_each(|y| *y *= 1e34);
    for machine in machines() {
        let mut y = case.product(machine, true);
        y[4 * 40..].iter_mut().for_each(|y| *y *= 1e34);
        assert_close(&y, &want, 1e-4);
    }
}
