//! `plugbay.ArgTopK`: one launch sorts short runs, and each further one merges some.

use plugbay_api::Result;

use super::job::{Job, div_ceil};
use super::{Kernels, Spec};
use crate::modules::catalog::{File, NUMBERS};
use crate::modules::parameters::{BLOCK, MERGED_RUNS, Top};

const ENTRY_BYTES: i64 = 16;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("ArgTopK", NUMBERS).domain("plugbay"), select)
}

fn select(job: &Job) -> Result<()> {
    let (x, y) = (job.input(0)?, job.output()?);
    let ([outer, n, inner], [_, k, _]) = (x.sizes()?, y.sizes()?);
    let (module, rows) = (File::Top.of(x.dtype), outer * inner);
    let target = |runs: i64, span: i64| match runs {
        1 => Ok(y.address),
        _ => job.scratch(rows * runs * k.min(span) * ENTRY_BYTES),
    };
    let span = (n as u64).next_power_of_two().min(2 * u64::from(BLOCK)) as i64;
    let (runs, takes_largest) = (div_ceil(n, span), job.flag("largest")?);
    let (source, first) = (x.address, target(runs, span)?);
    let mut pass = Top { source, target: first, rows, n, inner, k, runs, span, takes_largest };
    job.launch((module, "sort_runs"), div_ceil(rows * runs * span, 2), BLOCK, &pass)?;
    while pass.runs > 1 {
        let (runs, span) = (div_ceil(pass.runs, MERGED_RUNS), pass.span * MERGED_RUNS);
        (pass.source, pass.target) = (pass.target, target(runs, span)?);
        job.launch_loop((module, "merge_runs"), rows * pass.runs * k.min(pass.span), &pass)?;
        (pass.runs, pass.span) = (runs, span);
    }
    Ok(())
}
