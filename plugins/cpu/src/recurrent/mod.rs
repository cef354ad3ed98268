//! `LSTM` and `GRU` on `f32`. Constant weights are packed once, when the node is prepared.

mod cells;
mod gates;
mod sweep;
#[cfg(test)]
mod tests;

use plugbay_api::{Code, DType, Error, Result};

use self::cells::Cell;
pub use self::cells::lstm as lstm_cell;
use self::gates::Gates;
use self::sweep::Recurrence;
use crate::kernels::{Call, Input, Kernels, Node, Setup, Spec, input, sizes};
use crate::machine::Machine;
use crate::simd::Simd;
use crate::weights;

/// The inputs W and R.
const WEIGHTS: [usize; 2] = [1, 2];

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let simd = kernels.simd;
    for op in ["LSTM", "GRU"] {
        kernels.registrar.prepared_kernel(
            &kernels.kind,
            Spec::new(op, &[DType::F32]),
            move |setup| Prepared::new(simd, op, setup),
            Prepared::compute,
        )?;
    }
    Ok(())
}

struct Prepared {
    simd: Simd,
    cell: Cell,
    /// Whether each direction goes backwards.
    backwards: &'static [bool],
    /// Where W and R lie in the retained memory, if they were consumed.
    packed: [Option<usize>; 2],
}

/// The layout of W or R, whose shape is known.
fn layout(simd: Simd, cell: Cell, weights: Input<'_>) -> Result<Gates> {
    match *weights.shape() {
        [ways, rows, depth] => {
            let [ways, rows, depth] = [ways, rows, depth].map(|size| size as usize);
            Ok(Gates::new(simd, [ways, cell.gates(), rows / cell.gates(), depth]))
        }
        _ => Err(Error::invalid("W and R must be [directions, gates × hidden, width]")),
    }
}

fn optional<'a>(node: &Node<'a>, index: usize) -> Result<Option<&'a [f32]>> {
    node.optional_input(index).map(|input| input.values()).transpose()
}

impl Prepared {
    fn new(simd: Simd, op: &str, setup: &Setup) -> Result<Self> {
        let cell = match op {
            "LSTM" => Cell::Lstm,
            _ if setup.attribute("linear_before_reset").int()? == 0 => Cell::GruResetFirst,
            _ => Cell::GruResetLast,
        };
        let backwards: &[bool] = match setup.attribute("direction").string()? {
            b"forward" => &[false],
            b"reverse" => &[true],
            _ => &[false, true],
        };
        let (mut packed, mut total) = ([None; 2], 0);
        for (start, index) in packed.iter_mut().zip(WEIGHTS) {
            let weights = setup.input(index)?;
            if weights.has_data() && weights.count() > 0 {
                *start = Some(total);
                total += layout(simd, cell, weights)?.packed_len();
            }
        }
        let memory = if total > 0 { weights::retain(setup, total)? } else { &mut [] };
        for (start, index) in packed.into_iter().zip(WEIGHTS) {
            let (Some(start), weights) = (start, setup.input(index)?) else { continue };
            let machine = &Machine { simd, pool: setup.host() };
            layout(simd, cell, weights)?.pack(machine, weights.values()?, &mut memory[start..]);
            setup.consume(index as u32);
        }
        Ok(Self { simd, cell, backwards, packed })
    }

    fn compute(&self, call: &Call) -> Result<()> {
        let machine = &Machine { simd: self.simd, pool: call.host() };
        let [steps, batch, _] = sizes(call, 0)?;
        let lengths = call.optional_input(4).map(|input| input.values::<i32>()).transpose()?;
        let is_wrong = |length: &&i32| usize::try_from(**length).map_or(true, |it| it > steps);
        if let Some(length) = lengths.into_iter().flatten().find(is_wrong) {
            let message =
                format!("sequence_lens has {length}, which is out of range for {steps} steps");
            return Err(Error::new(Code::OutOfRange, message));
        }
        let packed = |which: usize| {
            let gates = layout(self.simd, self.cell, call.input(WEIGHTS[which])?)?;
            let elements: &[f32] = match self.packed[which] {
                Some(start) => &weights::retained(call)?[start..],
                None if gates.packed_len() == 0 => &[],
                None => {
                    let memory = call.scratch(DType::F32, gates.packed_len())?.values()?;
                    gates.pack(machine, input(call, WEIGHTS[which])?, memory);
                    memory
                }
            };
            Ok::<_, Error>((gates, elements))
        };
        let recurrence = Recurrence {
            cell: self.cell,
            backwards: self.backwards,
            steps,
            batch,
            x: input(call, 0)?,
            w: packed(0)?,
            r: packed(1)?,
            bias: optional(call, 3)?,
            lengths,
            initial: [optional(call, 5)?, optional(call, 6)?],
            peepholes: optional(call, 7)?,
        };
        let (y, h) = (call.output(0)?.values()?, call.output(1)?.values()?);
        let c = if self.cell == Cell::Lstm { call.output(2)?.values()? } else { &mut [] };
        recurrence.compute(machine, y, [h, c])
    }
}
