//! The mode `nearest`, which only moves elements.

use plugbay_api::{Error, Result};

use super::axis::Axis;
use super::{Rows, WIDE};
use crate::kernels::Node;
use crate::machine::Machine;
use crate::room::ensure_room;

#[derive(Clone, Copy)]
pub enum Rounding {
    Floor,
    Ceil,
    PreferFloor,
    PreferCeil,
}

impl Rounding {
    pub fn of(node: &Node) -> Result<Self> {
        match node.attribute("nearest_mode").string()? {
            b"floor" => Ok(Self::Floor),
            b"ceil" => Ok(Self::Ceil),
            b"round_prefer_floor" => Ok(Self::PreferFloor),
            b"round_prefer_ceil" => Ok(Self::PreferCeil),
            other => Err(Error::invalid(format!("there is no rounding {}", other.escape_ascii()))),
        }
    }

    /// The element that an output reads. A node's scale is a `f32`, so a position that misses a tie
    /// only by that rounding is the tie, as in ONNX Runtime.
    fn source(self, axis: &Axis, output: usize) -> usize {
        let is_rounded = axis.scale[1] == 1.0;
        let round = |exact: f64| {
            if is_rounded && exact < 65536.0 { f64::from(exact as f32) } else { exact }
        };
        let position = round(axis.position(output, round));
        let slack = if is_rounded { 1e-6 } else { 0.0 };
        let index = match self {
            Self::Floor => position.floor(),
            Self::Ceil => position.ceil(),
            Self::PreferFloor => (position - 0.5 - slack).ceil(),
            Self::PreferCeil => (position + 0.5 + slack).floor(),
        };
        (index as usize).min(axis.from - 1)
    }
}

pub fn resize<T: Copy + Send + Sync>(
    machine: &Machine,
    rows: &Rows,
    rounding: Rounding,
    x: &[T],
    y: &mut [T],
) -> Result<()> {
    let Rows { ref outer, last, inner } = *rows;
    let count = |axis: &Axis| if axis.is_idle() { 0 } else { axis.to };
    ensure_room(outer.iter().map(count).sum(), size_of::<usize>())?;
    let table = |axis: &Axis| (0..count(axis)).map(|at| rounding.source(axis, at)).collect();
    let tables: Vec<Vec<_>> = outer.iter().map(table).collect();
    let source_row = |mut row: usize| {
        let (mut source, mut step) = (0, last.from * inner);
        for (axis, table) in outer.iter().zip(&tables).rev() {
            source += step * table.get(row % axis.to).unwrap_or(&(row % axis.to));
            (row, step) = (row / axis.to, step * axis.from);
        }
        source
    };
    rows.for_parts(machine, y.len(), y, &|part| {
        let columns = part.columns.clone().take(if last.is_idle() { 1 } else { usize::MAX });
        let sources = columns.map(|at| rounding.source(&last, at) * inner);
        let each = if inner < WIDE { inner } else { 1 };
        let sources: Vec<_> = sources.flat_map(|first| first..first + each).collect();
        let doubles = sources.len().is_multiple_of(2)
            && sources.iter().enumerate().all(|(at, &source)| source == sources[0] + at / 2);
        machine.simd.run(
            #[inline(always)]
            |_| {
                let mut before: Option<(usize, &[T])> = None;
                for (row, y) in part.rows() {
                    let source = source_row(row);
                    let x = &x[source..];
                    match before {
                        Some((same, made)) if same == source => y.copy_from_slice(made),
                        _ if last.is_idle() => y.copy_from_slice(&x[sources[0]..][..y.len()]),
                        _ if inner >= WIDE => {
                            let runs = y.chunks_exact_mut(inner).zip(&sources);
                            runs.for_each(|(y, &at)| y.copy_from_slice(&x[at..][..inner]));
                        }
                        _ if doubles => {
                            let pairs = y.as_chunks_mut().0.iter_mut().zip(&x[sources[0]..]);
                            pairs.for_each(|(y, &x)| *y = [x; 2]);
                        }
                        _ => y.iter_mut().zip(&sources).for_each(|(y, &at)| *y = x[at]),
                    }
                    before = Some((source, y));
                }
            },
        );
    });
    Ok(())
}
