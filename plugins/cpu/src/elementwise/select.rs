//! `Where`: each element comes from one of two inputs.

use plugbay_api::{DType, Result};

use super::operand::{Operand, Reader, next_block};
use super::spec;
use crate::kernels::{Kernels, output, with_type};
use crate::machine::Machine;
use crate::number::Number;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(spec("Where", DType::ALL, 3), |machine, call| {
        with_type!(call.input(1)?.dtype(), width, T => {
            let choices = [Operand::of(call, 1)?, Operand::of(call, 2)?];
            select::<T>(machine, Operand::of(call, 0)?, choices, output(call)?);
            Ok(())
        })
    })
}

fn select<T: Number>(machine: &Machine, test: Operand<u8>, [a, b]: [Operand<T>; 2], y: &mut [T]) {
    machine.for_rows(y, 1, 2 * y.len(), &|start, mut y| {
        let mut test = Reader::new(test, start);
        let (mut a, mut b) = (Reader::new(a, start), Reader::new(b, start));
        while let Some(y) = next_block(&mut y, test.limit().min(a.limit()).min(b.limit())) {
            let (test, a, b) = (test.next(y), a.next(y), b.next(y));
            machine.simd.run(
                #[inline(always)]
                move |_| {
                    for (((y, &test), &a), &b) in y.iter_mut().zip(test).zip(a).zip(b) {
                        *y = std::hint::select_unpredictable(test != 0, a, b);
                    }
                },
            );
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::machines;

    #[test]
    fn a_broadcast_mask_chooses_between_a_tensor_and_a_scalar() {
        let shape = &[400, 101];
        let mask: Vec<u8> = (0..101).map(|column| column % 3).collect();
        let test = Operand::Strided { span: &mask, origin: 0, shape, strides: &[0, 1] };
        let scalar = Operand::Strided { span: &[u32::MAX], origin: 0, shape, strides: &[0, 0] };
        for machine in machines() {
            let mut y: Vec<u32> = (0..40_400).collect();
            select(machine, test, [Operand::InPlace, scalar], &mut y);
            let want = (0..40_400).map(|at| if at % 101 % 3 == 0 { u32::MAX } else { at });
            assert!(y.into_iter().eq(want));
        }
    }
}
