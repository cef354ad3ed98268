//! The gradients of MaxPool and AveragePool, by a table of the positions in each window.

use std::hint::black_box;

use super::Keeps::{Inputs, Nothing};
use super::convolution::{Axis, axes};
use super::*;
use crate::eager::Scope;
use crate::tensor::shape;
use crate::{Array, Code, Error};

/// Any size but the batch must be known. Otherwise the op's decomposition is differentiated.
pub(super) fn find(name: &str, inputs: &[Option<&Tensor>]) -> Option<Rule> {
    let known =
        |x: &Tensor| x.shape().get(1..).is_some_and(shape::is_known) && !x.shape().contains(&0);
    match name {
        "MaxPool" => rule(Inputs, greatest),
        "AveragePool" => rule(Nothing, average),
        _ => None,
    }
    .filter(|_| inputs.first().copied().flatten().is_some_and(known))
}

/// A pool, with its spatial axes taken as one.
struct Windows {
    channels: i64,
    /// The positions of the input. One more, after them, stands for all the padding.
    size: i64,
    /// `[windows, elements]` positions.
    table: Tensor,
    count: i64,
    elements: i64,
    /// For each window, the elements in the input, and those in it or its padding.
    inside: Vec<[f64; 2]>,
}

/// Fails unless the lists of so many positions would fit in memory. Pads can make them any number.
fn ensure_room(positions: i64) -> Result<()> {
    let mut lists = Vec::<[i64; 12]>::new();
    black_box(&mut lists).try_reserve_exact(positions as usize).map_err(|_| {
        let message = format!("there is no memory for the {positions} positions of its windows");
        Error::new(Code::ResourceExhausted, message)
    })
}

impl Windows {
    fn of(s: &TapedOp<'_>) -> Result<Self> {
        let axes = axes(s, s.op.ints("kernel_shape").unwrap_or_default())?;
        let sizes: Vec<_> = axes.iter().flat_map(|axis| [axis.output, axis.kernel]).collect();
        ensure_room(shape::product(&sizes))?;
        // For each window, each element's position if it has one, and whether it is within the padding.
        let mut windows = vec![vec![(Some(0), true)]];
        for &Axis { size, kernel, output, stride, dilation, before, after } in &axes {
            let further = |window: &[(Option<i64>, bool)], start: i64| {
                let along = move |&(outer, padded): &(Option<i64>, bool)| {
                    (0..kernel).map(move |tap| start * stride + tap * dilation - before).map(
                        move |at| {
                            let position = outer
                                .filter(|_| (0..size).contains(&at))
                                .map(|outer| outer * size + at);
                            (position, padded && at < size + after)
                        },
                    )
                };
                window.iter().flat_map(along).collect::<Vec<_>>()
            };
            windows = windows
                .iter()
                .flat_map(|window| (0..output).map(|start| further(window, start)))
                .collect();
        }
        let size = axes.iter().map(|axis| axis.size).product();
        let (count, elements) =
            (windows.len() as i64, axes.iter().map(|axis| axis.kernel).product());
        let table: Vec<_> =
            windows.iter().flatten().map(|element| element.0.unwrap_or(size)).collect();
        let inside = |window: &Vec<(Option<i64>, bool)>| {
            [
                window.iter().filter(|it| it.0.is_some()).count(),
                window.iter().filter(|it| it.1).count(),
            ]
            .map(|n| n as f64)
        };
        let table = Scope::current().constant(s.device, &Array::new(&[count, elements], table)?)?;
        Ok(Self {
            channels: s.input(0).shape()[1],
            size,
            table,
            count,
            elements,
            inside: windows.iter().map(inside).collect(),
        })
    }
}

/// The first greatest element of each window gets its gradient.
fn greatest(s: &TapedOp<'_>, _: usize) -> Result<Tensor> {
    let Windows { channels, size, table, count, elements, .. } = Windows::of(s)?;
    let x = s.x(0).detach()?.reshape(&[-1, channels, size])?;
    let x = Tensor::concat(&[&x, &x.slice(2, ..1)?.full_like(f64::NEG_INFINITY)?], 2)?;
    let starts = Array::vector((0..count).map(|window| window * elements).collect::<Vec<_>>());
    let chosen = (x.gather(2, &table)?.argmax(3)? + Scope::current().constant(s.device, &starts))?;
    let (positions, g) =
        (table.reshape(&[-1])?.gather(0, &chosen)?, s.g().reshape(&[-1, channels, count])?);
    let attributes = [("axis", 2.into()), ("reduction", "add".into())];
    let sums = x.full_like(0.0)?.apply("ScatterElements", &[&positions, &g], &attributes)?;
    s.reshaped(sums.slice(2, ..size)?, 0)
}

fn average(s: &TapedOp<'_>, _: usize) -> Result<Tensor> {
    let Windows { channels, size, table, count, elements, inside } = Windows::of(s)?;
    let which = usize::from(s.op.int("count_include_pad") != 0);
    let divisors: Vec<_> = inside.iter().map(|counts| counts[which].max(1.0) as f32).collect();
    let divisors = Scope::current().constant(s.device, &Array::new(&[count, 1], divisors)?)?;
    let shares = (s.g().reshape(&[-1, channels, count, 1])? / divisors.cast(s.g().dtype()))?;
    let shares = shares.expand(&[elements])?.reshape(&[-1, channels, count * elements])?;
    let sums =
        indexing::scatter_along(&shares, 2, &table.reshape(&[-1])?, &table.ints([size + 1])?)?;
    s.reshaped(sums.slice(2, ..size)?, 0)
}
