//! Ops whose results run along an axis: Range, CumSum and CumProd.

use plugbay_api::{DType, Error, Result};

use super::job::{Job, WARP};
use super::{Kernels, Spec};
use crate::modules::catalog::{File, NUMBERS};
use crate::modules::parameters::{BLOCK, COMBINE_ADD, COMBINE_MUL, Range, Scan};

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("CumSum", NUMBERS), |job| scan(job, COMBINE_ADD))?;
    kernels.add(Spec::new("CumProd", NUMBERS), |job| scan(job, COMBINE_MUL))?;
    kernels.add(Spec::new("Range", &[DType::F32, DType::I32, DType::I64]), range)
}

fn scan(job: &Job, combination: u32) -> Result<()> {
    let x = job.input(0)?;
    let [outer, n, inner] = x.sizes()?;
    let lanes = if inner < WARP && n >= WARP / 2 { WARP } else { 1 };
    let parameters = Scan {
        x: x.address,
        y: job.output()?.address,
        rows: outer * inner,
        n,
        inner,
        lanes: lanes as u32,
        combination,
        exclusive: job.flag("exclusive")?,
        reverse: job.flag("reverse")?,
    };
    job.launch((File::Sequence.of(x.dtype), "scan"), parameters.rows * lanes, BLOCK, &parameters)
}

fn range(job: &Job) -> Result<()> {
    let bits = |index| -> Result<u64> {
        let input = job.call.input(index)?;
        let value = match input.dtype().size() {
            8 => input.reinterpret(DType::U64)?.values::<u64>()?.first().copied(),
            _ => input.reinterpret(DType::U32)?.values::<u32>()?.first().map(|&bits| bits.into()),
        };
        value.ok_or_else(|| Error::invalid(format!("input {index} must be a scalar")))
    };
    let y = job.output()?;
    let parameters = Range { y: y.address, items: y.count(), start: bits(0)?, delta: bits(2)? };
    job.launch_loop((File::Sequence.of(y.dtype), "Range"), y.count(), &parameters)
}
