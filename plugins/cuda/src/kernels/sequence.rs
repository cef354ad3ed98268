//! Ops whose results run along an axis: Range, CumSum and CumProd.

use plugbay_api::{DType, Error, Result};

use super::job::{Job, WARP, div_ceil};
use super::{Kernels, Spec};
use crate::modules::catalog::{File, NUMBERS};
use crate::modules::parameters::{BLOCK, COMBINE_ADD, COMBINE_MUL, Range, Scan};

/// A thread's share of a row is not cut below this many elements.
const LEAST_SHARE: i64 = 32;
/// Fewer parts than this do not pay for two more launches and a second read.
const LEAST_PARTS: i64 = 8;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("CumSum", NUMBERS), |job| cumulative(job, COMBINE_ADD))?;
    kernels.add(Spec::new("CumProd", NUMBERS), |job| cumulative(job, COMBINE_MUL))?;
    kernels.add(Spec::new("Range", &[DType::F32, DType::I32, DType::I64]), range)
}

fn cumulative(job: &Job, combination: u32) -> Result<()> {
    let x = job.input(0)?;
    let [outer, n, inner] = x.sizes()?;
    let rows = Scan {
        x: x.address,
        y: job.output()?.address,
        rows: outer * inner,
        n,
        inner,
        combination,
        exclusive: job.flag("exclusive")?,
        reverse: job.flag("reverse")?,
        ..Scan::default()
    };
    scan(job, x.dtype, rows)
}

/// Queues a running sum or product. Rows that are too few to fill the GPU are cut into parts, each
/// of which starts from a scan of the parts' totals.
pub fn scan(job: &Job, dtype: DType, whole: Scan) -> Result<()> {
    let Scan { rows, n, inner, combination, .. } = whole;
    let (lanes, [total, scan_parts]) = if inner < WARP && n >= WARP / 2 {
        (WARP, ["total_by_warps", "scan_by_warps"])
    } else {
        (1, ["total_by_threads", "scan_by_threads"])
    };
    let parts = (job.resident_threads() / (rows * lanes)).min(n / lanes / LEAST_SHARE);
    // A part's own product can overflow where the running product, after a zero, does not.
    let is_cut = parts >= LEAST_PARTS && (combination == COMBINE_ADD || !dtype.is_float());
    let span = if is_cut { div_ceil(n, parts * lanes) * lanes } else { n };
    let parts = div_ceil(n, span);
    let mut parameters = Scan { parts, span, carries: 0, ..whole };
    let (module, threads) = (File::Sequence.of(dtype), rows * parts * lanes);
    if is_cut {
        let wide = if dtype.is_float() { DType::F32 } else { dtype };
        let bytes = rows * parts * wide.size() as i64;
        let (x, y) = (job.scratch(bytes)?, job.scratch(bytes)?);
        job.launch((module, total), threads, BLOCK, &Scan { carries: x, ..parameters })?;
        scan(job, wide, Scan { x, y, n: parts, exclusive: 1, reverse: 0, ..whole })?;
        parameters.carries = y;
    }
    job.launch((module, scan_parts), threads, BLOCK, &parameters)
}

fn range(job: &Job) -> Result<()> {
    let bits = |index| -> Result<u64> {
        let input = job.node.input(index)?;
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
