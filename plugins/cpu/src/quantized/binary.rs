//! `plugbay.QLinearBinary`, in one pass from bytes to bytes. It rounds as the separate ops would.

use plugbay_api::{Error, Result};

use super::runs::{RUN, Run, Steps, map_runs, with_runs};
use super::{BYTES, steps};
use crate::elementwise::operand::{Operand, Reader, next_block};
use crate::kernels::{Call, Kernels, Spec, input, output};
use crate::machine::Machine;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("QLinearBinary", BYTES).domain("plugbay").strided(), combine)
}

fn combine(machine: &Machine, call: &Call) -> Result<()> {
    let coding = |at: usize| -> Result<(f32, Steps)> {
        Ok((input(call, at)?[0], steps(call.input(at + 1)?)?))
    };
    let (left, mut right, result) = (coding(1)?, coding(4)?, coding(6)?);
    let operation = call.attribute("operation").string()?;
    match operation {
        b"Add" | b"Mul" => {}
        b"Sub" => right.0 = -right.0,
        _ => return Err(Error::invalid("operation must be Add, Sub or Mul")),
    }
    let (operands, is_product) =
        ([Operand::<u8>::of(call, 0)?, Operand::of(call, 3)?], operation == b"Mul");
    let y = output::<u8>(call)?;
    machine.for_rows(y, 1, 3 * y.len(), &|first, mut rest| {
        let [mut a, mut b] = operands.map(|operand| Reader::new(operand, first));
        while let Some(y) = next_block(&mut rest, a.limit().min(b.limit())) {
            let inputs = [a.next(y), b.next(y)];
            with_runs!(machine.simd, R => {
                let scales = [R::load(&[left.0; RUN]), R::load(&[right.0; RUN]), R::load(&[result.0; RUN])];
                map_runs(inputs, y, #[inline(always)] |a, b| {
                    let a = R::of_bytes(a, left.1).mul(scales[0]);
                    let b = R::of_bytes(b, right.1).mul(scales[1]);
                    (if is_product { a.mul(b) } else { a.add(b) }).div(scales[2]).bytes(result.1)
                });
            });
        }
    });
    Ok(())
}
