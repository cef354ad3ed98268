//! Compares matrix products with plain loops in `f64`.

use plugbay_api::Element;

use super::*;
use crate::testing::{assert_close, extent, machines, noise, positions};

/// A strided tensor of noise.
struct Tensor<T> {
    shape: Vec<i64>,
    strides: Vec<i64>,
    positions: Vec<usize>,
    span: Vec<T>,
}

impl<T: Element> Tensor<T> {
    fn new(shape: &[i64], strides: &[i64], convert: fn(f32) -> T) -> Self {
        let positions = positions(shape, strides);
        let seed = shape.iter().chain(strides).fold(1, |seed: i64, part| seed * 3 + part);
        let span = noise(extent(&positions), seed as u64).into_iter().map(convert).collect();
        Self { shape: shape.into(), strides: strides.into(), positions, span }
    }

    fn batch(&self) -> Batch<'_, T> {
        let origin = self.positions.first().copied().unwrap_or(0);
        Batch::new((&self.span, origin), &self.shape, &self.strides).unwrap()
    }

    fn at(&self, index: usize) -> T {
        self.span[self.positions[index]]
    }
}

/// The terms of each element of the product.
fn terms<'a, T: Element>(
    a: &'a Tensor<T>,
    b: &'a Tensor<T>,
) -> impl Iterator<Item = impl Iterator<Item = (T, T)>> {
    let (Matrix { rows: m, columns: k, .. }, n) = (a.batch().first, b.batch().first.columns);
    let batch = a.shape.iter().rev().skip(2).product::<i64>() as usize;
    (0..batch * m * n).map(move |at| {
        let (row, column) = (at / n, at % n);
        (0..k).map(move |i| (a.at(row * k + i), b.at((row / m * k + i) * n + column)))
    })
}

fn plain_product<T: Element + Into<f64>>(a: &Tensor<T>, b: &Tensor<T>) -> Vec<f64> {
    terms(a, b).map(|terms| terms.map(|(a, b)| a.into() * b.into()).sum()).collect()
}

fn packed<T: Tiled + From<f32>>(machine: &Machine, b: Matrix<T>) -> Vec<T> {
    let width = T::microkernel(machine.simd).width;
    let mut packed = vec![T::from(1.0); pack::packed_len(b.rows, b.columns, width)];
    if b.rows > 0 {
        pack::pack_in_parallel(machine, b, width, &mut packed);
    }
    packed
}

/// Checks B as it is and, if it is one matrix, prepacked.
fn check<T: Tiled + Element + From<f32> + Into<f64>>(
    a: [&[i64]; 2],
    b: [&[i64]; 2],
    tolerance: f64,
) {
    let (a, b) = (Tensor::new(a[0], a[1], T::from), Tensor::new(b[0], b[1], T::from));
    let (want, first) = (plain_product(&a, &b), b.batch().first);
    for machine in machines() {
        let check_with = |right| {
            let mut y = vec![T::from(f32::NAN); want.len()];
            tiling::multiply(machine, a.batch(), right, first.columns, None, &mut y);
            assert_close(&y, &want, tolerance);
        };
        check_with(Right::Plain(b.batch()));
        if b.shape.len() == 2 {
            let packed = packed(machine, first);
            check_with(Right::Packed(&packed));
        }
    }
}

fn check_floats(a: [&[i64]; 2], b: [&[i64]; 2]) {
    check::<f32>(a, b, 1e-4);
    check::<f64>(a, b, 1e-12);
}

#[test]
fn every_edge_of_a_register_tile_is_right() {
    for m in 1..=13 {
        for n in [1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 48, 63, 64, 65] {
            check_floats([&[m, 5], &[5, 1]], [&[5, n], &[n, 1]]);
        }
    }
}

#[test]
fn products_larger_than_a_cache_block_are_right() {
    for [m, k, n] in [[1, 3100, 130], [37, 1537, 131], [301, 70, 19], [1000, 300, 1], [9, 1, 9000]]
    {
        check_floats([&[m, k], &[k, 1]], [&[k, n], &[n, 1]]);
    }
}

#[test]
fn transposed_reversed_and_broadcast_operands_need_no_copy() {
    for a in [[1, 23], [-41, 1], [0, 1], [1, 0], [90, -2]] {
        for b in [[1, 41], [80, 1], [0, 1], [1, 0], [-1, -41]] {
            check_floats([&[23, 41], &a], [&[41, 70], &b]);
        }
    }
}

#[test]
fn attention_heads_and_broadcast_batches_are_right() {
    let queries: [&[i64]; 2] = [&[2, 5, 33, 32], &[5280, 32, 160, 1]];
    check_floats(queries, [&[2, 5, 32, 33], &[5280, 32, 1, 160]]);
    check_floats(queries, [&[2, 5, 32, 20], &[0, 640, 20, 1]]);
}

#[test]
fn an_empty_inner_axis_gives_zeros() {
    check_floats([&[2, 3, 0], &[]], [&[2, 0, 4], &[]]);
}

#[test]
fn integer_products_wrap() {
    for strides in [[0, 50, 1], [2000, 1, 40]] {
        let a = Tensor::new(&[2, 31, 40], &[1240, 40, 1], f32::to_bits);
        let b = Tensor::new(&[2, 40, 50], &strides, f32::to_bits);
        let exact = terms(&a, &b).map(|terms| terms.map(|(a, b)| a as u128 * b as u128).sum());
        let want: Vec<u32> = exact.map(|sum: u128| sum as u32).collect();
        for machine in machines() {
            let mut y = vec![1; want.len()];
            integer::multiply(machine, a.batch(), b.batch(), &mut y);
            assert!(y == want);
        }
    }
}

#[test]
fn the_epilogue_runs_once_on_the_whole_sum() {
    type Exact = fn(f64) -> f64;
    let activations: [(&[u8], Exact); 4] = [
        (b"none", |x| x),
        (b"relu", |x| x.max(0.0)),
        (b"gelu", crate::math::double::gelu),
        (b"gelu_tanh", crate::math::double::gelu_tanh),
    ];
    let tensor = |shape: [i64; 2], strides: [i64; 2]| Tensor::new(&shape, &strides, |x| x);
    let cases = [
        ([20, 0, 150], [150, 1]),
        ([20, 9, 150], [1, 0]),
        ([20, 1600, 150], [150, 1]),
        ([7, 100, 24], [-30, 1]),
        ([530, 97, 35], [0, 1]),
    ];
    for ([m, k, n], residual_strides) in cases {
        let (a, b) = (tensor([m, k], [k, 1]), tensor([k, n], [n, 1]));
        let (bias, residual) = (tensor([m, n], [0, 1]), tensor([m, n], residual_strides));
        let addends = [Some(bias.batch().first), Some(residual.batch().first)];
        let product = plain_product(&a, &b);
        for (name, exact) in activations {
            let finished = |(at, sum)| exact(sum + f64::from(bias.at(at) + residual.at(at)));
            let want: Vec<f64> = product.iter().enumerate().map(finished).collect();
            let activation = Activation::named(name).unwrap();
            for machine in machines() {
                let packed = packed(machine, b.batch().first);
                for b in [Right::Plain(b.batch()), Right::Packed(&packed)] {
                    let (mut y, operands) =
                        (vec![f32::NAN; want.len()], (a.batch(), b, n as usize));
                    Epilogue { addends, activation }.multiply(machine, operands, &mut y);
                    assert_close(&y, &want, 1e-4);
                }
            }
        }
    }
}

#[test]
fn a_row_has_the_same_bits_whatever_the_threads_the_other_rows_and_the_packing() {
    for [m, k, n] in [[200, 1100, 70], [70, 1700, 130]] {
        let (a, b) = (noise(m * k, 1), noise(k * n, 2));
        let b = Matrix::dense(&b, k, n);
        for machine in machines() {
            let product = |machine, rows, b| {
                let mut y = vec![f32::NAN; rows * n];
                tiling::multiply(machine, Matrix::dense(&a, rows, k).into(), b, n, None, &mut y);
                y
            };
            let alone = machines().find(|it| it.simd.level() == machine.simd.level()).unwrap();
            let (want, packed) = (product(alone, m, Right::Plain(b.into())), packed(machine, b));
            for rows in [2, 17, m] {
                assert!(product(machine, rows, Right::Packed(&packed)) == want[..rows * n]);
            }
        }
    }
}

#[test]
fn stored_weights_give_the_bits_of_plain_ones_in_every_format() {
    type Rounding = fn(f32) -> f32;
    let roundings: [(_, Rounding); 3] = [
        (Format::F32, |x| x),
        (Format::F16, |x| half::f16::from_f32(x).to_f32()),
        (Format::BF16, |x| half::bf16::from_f32(x).to_f32()),
    ];
    for (format, round) in roundings {
        for [k, n] in [[1700, 130], [33, 601], [17_000, 1]] {
            let (a, b) = (noise(14 * k, 1), Vec::from_iter(noise(k * n, 2).into_iter().map(round)));
            let a =
                Matrix { column_stride: 2, row_stride: 2 * k as isize, ..Matrix::dense(&a, 7, k) };
            let b = Matrix::dense(&b, k, n);
            for machine in machines() {
                let simd = machine.simd;
                assert_eq!(stored::format_for(simd, b), format);
                let mut memory = vec![f32::NAN; stored::stored_len(simd, format, [k, n])];
                stored::store(machine, format, b, &mut memory);
                let stored = Stored::new(simd, format, [k, n], &memory);
                let [mut want, mut y] = [(); 2].map(|()| vec![f32::NAN; 7 * n]);
                tiling::multiply(machine, a.into(), Right::Plain(b.into()), n, None, &mut want);
                tiling::multiply(machine, a.into(), stored.right(), n, None, &mut y);
                assert!(y == want);
                let negate: Finish<f32> = &|_, _, y| y.iter_mut().for_each(|y| *y = -*y);
                for m in 1..=7 {
                    let mut y = vec![f32::NAN; m * n];
                    stored.multiply_few(machine, a.block(0..m, 0..k), Some(negate), &mut y);
                    assert!(y.iter().zip(&want).all(|(y, want)| -y == *want));
                }
            }
        }
    }
}

#[test]
fn an_unknown_activation_is_declined() {
    assert_eq!(Activation::named(b"swish").unwrap_err().code(), plugbay_api::Code::Unimplemented);
}
