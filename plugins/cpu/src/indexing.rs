//! `GatherElements`, `plugbay.Scatter` and `plugbay.Ravel`.

use plugbay_api::{DType, Element, Error, Result};

use crate::gather::{check_indices, from_start, out_of_range};
use crate::kernels::{Call, Kernels, Node, Spec, input, output, sizes, with_type};
use crate::machine::Machine;
use crate::number::{NUMBERS, Number};

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("GatherElements", DType::ALL), |machine, call| {
        with_type!(call.input(0)?.dtype(), width, T => gather_elements::<T>(machine, call))
    })?;
    let spec = Spec::new("Scatter", DType::ALL).domain("plugbay").in_place(0).supports(can_reduce);
    kernels.add(spec, |_, call| {
        let dtype = call.describe_output(0)?.dtype();
        match call.attribute("reduction").string()? {
            b"none" => with_type!(dtype, width, T => scatter::<T>(call, |_, new| new)),
            b"add" => with_type!(dtype, numbers, T => scatter::<T>(call, Number::add)),
            b"mul" => with_type!(dtype, numbers, T => scatter::<T>(call, Number::mul)),
            b"max" => with_type!(dtype, numbers, T => scatter::<T>(call, Number::maximum)),
            _ => with_type!(dtype, numbers, T => scatter::<T>(call, Number::minimum)),
        }
    })?;
    kernels.add(Spec::new("Ravel", &[DType::I64]).domain("plugbay"), |_, call| ravel(call))
}

fn gather_elements<T: Element>(machine: &Machine, call: &Call) -> Result<()> {
    let ([_, n, inner], [_, count, _]) = (sizes(call, 0)?, sizes(call, 1)?);
    let (x, indices, y) = (input::<T>(call, 0)?, input(call, 1)?, output::<T>(call)?);
    check_indices(indices, n)?;
    machine.for_rows(y, count * inner, 4 * indices.len(), &|first, y| {
        let slabs = x.chunks(n * inner).zip(indices.chunks(count * inner)).skip(first);
        for (y, (x, indices)) in y.chunks_mut(count * inner).zip(slabs) {
            if inner == 1 {
                y.iter_mut().zip(indices).for_each(|(y, &index)| *y = x[from_start(index, n)]);
                continue;
            }
            for (y, indices) in y.chunks_mut(inner).zip(indices.chunks(inner)) {
                for (column, (y, &index)) in y.iter_mut().zip(indices).enumerate() {
                    *y = x[from_start(index, n) * inner + column];
                }
            }
        }
    });
    Ok(())
}

/// Declining 16-bit floats has the host reduce them in `float32`.
fn can_reduce(node: &Node<'_>) -> Result<()> {
    let dtype = node.input(0)?.dtype();
    match NUMBERS.contains(&dtype) || node.attribute("reduction").string()? == b"none" {
        true => Ok(()),
        false => Err(Error::unimplemented(format!("it does no arithmetic on {dtype}"))),
    }
}

/// Applies the updates in order, so that a result does not depend on the number of threads.
fn scatter<T: Element>(call: &Call, combine: impl Fn(T, T) -> T) -> Result<()> {
    let (n, [_, count, inner]) = (call.describe_output(0)?.shape()[1] as usize, sizes(call, 2)?);
    let (indices, updates, y) = (input(call, 1)?, input::<T>(call, 2)?, output::<T>(call)?);
    check_indices(indices, n)?;
    if call.in_place().is_none() {
        y.copy_from_slice(input(call, 0)?);
    }
    for (y, updates) in y.chunks_mut(n * inner).zip(updates.chunks((count * inner).max(1))) {
        if inner == 1 {
            for (&index, &update) in indices.iter().zip(updates) {
                let y = &mut y[from_start(index, n)];
                *y = combine(*y, update);
            }
            continue;
        }
        for (&index, row) in indices.iter().zip(updates.chunks_exact(inner)) {
            let target = &mut y[from_start(index, n) * inner..][..inner];
            target.iter_mut().zip(row).for_each(|(y, &update)| *y = combine(*y, update));
        }
    }
    Ok(())
}

fn ravel(call: &Call) -> Result<()> {
    let (indices, sizes) = (input::<i64>(call, 0)?, input::<i64>(call, 1)?);
    let negative = call.attribute("negative").int()? != 0;
    for (at, y) in output::<i64>(call)?.iter_mut().enumerate() {
        *y = 0;
        for (&index, &size) in indices[at * sizes.len()..].iter().zip(sizes) {
            let position =
                if negative && index < 0 { index.wrapping_add(size.max(0)) } else { index };
            if !(0..size).contains(&position) {
                return Err(out_of_range(index, size));
            }
            *y = y.wrapping_mul(size).wrapping_add(position);
        }
    }
    Ok(())
}
