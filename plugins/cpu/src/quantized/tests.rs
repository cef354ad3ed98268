//! Compares products of bytes with plain loops in `i64`, by every method that each level has.

use std::sync::Mutex;

use super::gemm::{Product, SLACK};
use super::panels::{Panels, Weights};
use super::tile::{Kernel, Method, emulated};
use super::windows::Windows;
use crate::matmul::Matrix;
use crate::simd::Simd;
use crate::testing::{machines, noise};
use crate::window::{axis, plain_windows};

/// Makes a byte from a number between -1 and 1.
type Spread = fn(f32) -> u8;

const ANYWHERE: Spread = |x| (x * 128.0).floor() as i8 as u8;
const ENDS: Spread = |x| [0, 127, 128, 255][(x * 2.0 + 2.0) as usize];
/// Mostly small as an `i8`, as trained weights are.
const PEAKED: Spread = |x| if x.abs() > 0.995 { ENDS(x / 2.0) } else { (x * 20.0) as i8 as u8 };

fn bytes(count: usize, seed: u64, spread: Spread) -> Vec<u8> {
    noise(count, seed).into_iter().map(spread).collect()
}

#[test]
fn every_method_is_exact_for_any_weights() {
    let spreads: [[Spread; 2]; 5] = [
        [|_| 255, |_| 128],
        [|_| 255, |_| 127],
        [ENDS, ENDS],
        [ANYWHERE, ANYWHERE],
        [ENDS, PEAKED],
    ];
    let sizes = [[1, 1, 1], [3, 0, 5], [13, 301, 70], [7, 64, 131], [150, 21, 40]];
    for (turn, ([m, k, n], spreads)) in
        sizes.into_iter().flat_map(|sizes| spreads.map(|it| (sizes, it))).enumerate()
    {
        let (a, b) = (bytes(m * k, 1, spreads[0]), bytes(k * n, 2, spreads[1]));
        let b = if turn % 2 == 0 {
            Matrix::dense(&b, k, n)
        } else {
            Matrix::dense(&b, n, k).transposed()
        };
        let a_zeros = bytes(if turn % 3 == 0 { m } else { 1 }, 3, ENDS);
        let b_zeros = if turn % 4 == 1 { vec![0] } else { bytes(n, 4, ENDS) };
        let a_zeros = &Vec::from_iter(a_zeros.into_iter().map(i32::from));
        let b_zeros = &Vec::from_iter(b_zeros.into_iter().map(|zero| i32::from(zero as i8)));
        let sum = |at: usize| -> i64 {
            let (row, column) = (at / n, at % n);
            let left = |term: usize| i32::from(a[row * k + term]) - a_zeros[row % a_zeros.len()];
            let right =
                |term| i32::from(b.at(term, column) as i8) - b_zeros[column % b_zeros.len()];
            (0..k).map(|term| i64::from(left(term) * right(term))).sum()
        };
        let want: Vec<_> = (0..m * n).map(sum).collect();
        for machine in machines() {
            let kernels = [&Kernel::all(machine.simd)[..1], Kernel::of(machine.simd, false)];
            for &kernel in kernels.into_iter().flatten().chain([&emulated::VNNI]) {
                let mut panels = Panels::new(kernel, k, n);
                let mut units = vec![-1; panels.units()];
                panels.pack(machine, Weights { values: b, flip: 0 }, &mut units);
                let a = &|rows: std::ops::Range<usize>, target: &mut [u8], stride: usize| {
                    target.fill(255);
                    for (index, row) in rows.enumerate() {
                        target[index * stride..][..k].copy_from_slice(&a[row * k..][..k]);
                    }
                };
                let product =
                    Product { rows: m, a, b: (&panels, &units), a_zeros, b_zeros, bias: None };
                let y = Mutex::new(vec![0; m * n]);
                let done = product.compute(machine, &|block| {
                    let mut y = y.lock().unwrap();
                    for (row, sums) in block.rows.zip(block.sums) {
                        for (at, column) in block.columns.clone().enumerate() {
                            y[row * n + column] +=
                                i64::from(sums[at].wrapping_add(block.offsets[at]));
                        }
                    }
                });
                done.unwrap();
                assert!(y.into_inner().unwrap() == want, "{:?}, {}", kernel.method, machine.simd);
            }
        }
    }
}

#[test]
fn products_are_added_in_16_bits_unless_many_weights_pass_the_limit() {
    let method = |spread| {
        let b = bytes(256 * 64, 5, spread);
        Weights { values: Matrix::dense(&b, 256, 64), flip: 0 }.kernel(Simd::EMULATED).method
    };
    assert_eq!(method(|x| (x * 30.0) as i8 as u8), Method::Quads);
    assert_eq!(method(|x| (x * 64.0) as i8 as u8), Method::Pairs);
    assert_eq!(method(ANYWHERE), Method::Words);
}

#[test]
fn windows_hold_the_zero_point_where_they_are_padded() {
    let (halving, dilated) = (axis([11, 3, 2, 1, 1, 1]), axis([9, 3, 1, 2, 2, 1]));
    let wide = axis([2, 7, 1, 1, 3, 9]);
    for axes in [&[halving][..], &[dilated, halving], &[halving, dilated], &[wide, dilated, wide]] {
        for channels in [1, 3, 40] {
            let pixels: usize = axes.iter().map(|axis| axis.input).product();
            let (image, plain) =
                (bytes(pixels * channels + SLACK, 6, ANYWHERE), plain_windows(axes));
            let pixel = |tap: &Option<usize>| match tap {
                Some(at) => image[at * channels..][..channels].to_vec(),
                None => vec![7; channels],
            };
            let want: Vec<_> = plain[2..].iter().flatten().flat_map(pixel).collect();
            let (mut got, stride) = (vec![0; want.len() + SLACK], plain[0].len() * channels);
            Windows::new(axes, channels).unwrap().copy(
                (&image, 7),
                2..plain.len(),
                &mut got,
                stride,
            );
            assert!(got[..want.len()] == want);
        }
    }
}
