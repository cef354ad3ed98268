//! Reductions: one launch, or two where there are too few outputs to keep the GPU busy.

use plugbay_api::Result;

use super::job::{Job, div_ceil};
use super::view::PACK_BYTES;
use super::{Kernels, Spec};
use crate::modules::catalog::{FLOATS, File, NUMBERS};
use crate::modules::parameters::{
    BLOCK, PARTIAL_BYTES, Reduce, SOURCE_ELEMENTS, SOURCE_PACKS, SOURCE_PARTIALS,
};

/// A thread's share is not cut below this many elements to pay for a second launch.
const LEAST_SHARE: i64 = 64;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    for op in ["ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"] {
        kernels.add(Spec::new(op, NUMBERS), move |job| reduce(job, op, 0))?;
    }
    for op in ["ArgMax", "ArgMin"] {
        kernels.add(Spec::new(op, NUMBERS), move |job| {
            reduce(job, op, job.flag("select_last_index")?)
        })?;
    }
    kernels.add(Spec::new("ReduceMean", FLOATS), |job| reduce(job, "ReduceMean", 0))
}

/// The threads that share a row which takes this many loads.
fn lanes_for(loads: i64) -> u32 {
    (div_ceil(loads, 4).min(BLOCK.into()) as u32).next_power_of_two()
}

fn reduce(job: &Job, name: &'static str, prefer_last: u32) -> Result<()> {
    let (x, y) = (job.input(0)?, job.output()?);
    let [outer, n, inner] = x.sizes()?;
    let (outputs, pack) = (outer * inner, PACK_BYTES / x.width());
    let is_packed = inner == 1 && n % pack == 0 && x.address.is_multiple_of(PACK_BYTES as u64);
    // Along an outer axis, neighbouring threads take neighbouring outputs.
    let lanes = if inner > 1 { 1 } else { lanes_for(if is_packed { n / pack } else { n }) };
    let threads = outputs * i64::from(lanes);
    let parts = (job.resident_threads() / threads).min(n / i64::from(lanes) / LEAST_SHARE).max(1);
    let first = Reduce {
        x: x.address,
        y: if parts > 1 { job.scratch(outputs * parts * PARTIAL_BYTES)? } else { y.address },
        outputs,
        n,
        inner,
        parts,
        span: div_ceil(n, parts * pack) * pack,
        terms: n,
        lanes,
        source: if is_packed { SOURCE_PACKS } else { SOURCE_ELEMENTS },
        prefer_last,
    };
    let kernel = (File::Reduce.of(x.dtype), name);
    job.launch(kernel, threads * parts, BLOCK, &first)?;
    if parts == 1 {
        return Ok(());
    }
    let lanes = lanes_for(parts);
    let second = Reduce {
        x: first.y,
        y: y.address,
        n: parts,
        inner: 1,
        parts: 1,
        span: parts,
        lanes,
        source: SOURCE_PARTIALS,
        ..first
    };
    job.launch(kernel, outputs * i64::from(lanes), BLOCK, &second)
}
