//! Ops that find elements by index: Gather, GatherElements, Scatter and Ravel.

use plugbay_api::kernel::Node;
use plugbay_api::{DType, Error, Result};

use super::accumulate::accumulate;
use super::job::Job;
use super::map::{self, by_width};
use super::view::{PACK_BYTES, View};
use super::{Kernels, Spec};
use crate::device::Gpu;
use crate::modules::catalog::File;
use crate::modules::parameters::{self, Indexed, Ravel};

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("Gather", DType::ALL).faults(), |job| {
        let names = ["gather1", "gather2", "gather4", "gather8", "gather16"];
        move_slices(job, &names, job.input(0)?, job.output()?)
    })?;
    kernels.add(Spec::new("GatherElements", DType::ALL).faults(), |job| {
        let (data, names) = (job.input(0)?, ["elements1", "elements2", "elements4", "elements8"]);
        let parameters = indexed(job, data, job.output()?)?;
        job.launch_loop(
            by_width(File::Indexing, &names, data.width()),
            parameters.items,
            &parameters,
        )
    })?;
    let spec = Spec::new("Scatter", DType::ALL).domain("plugbay").faults().in_place(0);
    kernels.add(spec.supports(can_combine), scatter)?;
    kernels.add(Spec::new("Ravel", &[DType::I64]).domain("plugbay").faults(), ravel)
}

fn indexed(job: &Job, whole: View, picked: View) -> Result<Indexed> {
    let ([_, n, inner], [_, count, _]) = (whole.sizes()?, picked.sizes()?);
    Ok(Indexed {
        whole: whole.address,
        indices: job.input(1)?.address,
        picked: picked.address,
        fault: job.fault()?,
        n,
        count,
        inner,
        items: picked.count(),
        ..Indexed::default()
    })
}

/// Slices move in the widest units that their length and both addresses allow.
fn move_slices(job: &Job, names: &[&'static str], whole: View, picked: View) -> Result<()> {
    let mut parameters = indexed(job, whole, picked)?;
    let bytes = parameters.inner * whole.width();
    let unit = 1 << (whole.address | picked.address | (bytes | PACK_BYTES) as u64).trailing_zeros();
    (parameters.inner, parameters.items) = (bytes / unit, parameters.items * whole.width() / unit);
    job.launch_loop(by_width(File::Indexing, names, unit), parameters.items, &parameters)
}

/// Declining the 16-bit floats has the host combine them in float32, and round once.
fn can_combine(node: &Node<Gpu>) -> Result<()> {
    match node.input(0)?.dtype() {
        DType::F32 | DType::I32 | DType::I64 => Ok(()),
        _ if node.attribute("reduction").string()? == b"none" => Ok(()),
        dtype => Err(Error::unimplemented(format!("it does not combine {dtype}"))),
    }
}

fn scatter(job: &Job) -> Result<()> {
    let (y, updates) = (job.output()?, job.input(2)?);
    if job.call()?.in_place().is_none() {
        map::copy(job, y, job.input(0)?)?;
    }
    let combination = match job.node.attribute("reduction").string()? {
        _ if updates.count() == 0 => return Ok(()),
        b"none" => {
            let names = ["scatter1", "scatter2", "scatter4", "scatter8", "scatter16"];
            return move_slices(job, &names, y, updates);
        }
        b"add" => parameters::COMBINE_ADD,
        b"mul" => parameters::COMBINE_MUL,
        b"max" => parameters::COMBINE_MAX,
        _ => parameters::COMBINE_MIN,
    };
    accumulate(job, y.dtype, &Indexed { combination, ..indexed(job, y, updates)? })
}

fn ravel(job: &Job) -> Result<()> {
    let (y, sizes) = (job.output()?, job.node.input(1)?.values::<i64>()?);
    let mut parameters = Ravel {
        indices: job.input(0)?.address,
        y: y.address,
        fault: job.fault()?,
        items: y.count(),
        rank: sizes.len() as u32,
        takes_negative: job.flag("negative")?,
        ..Ravel::default()
    };
    (parameters.sizes.get_mut(..sizes.len()))
        .ok_or_else(|| Error::invalid("there are more sizes than a tensor has dimensions"))?
        .copy_from_slice(sizes);
    job.launch_loop((File::Indexing.untyped(), "Ravel"), y.count(), &parameters)
}
