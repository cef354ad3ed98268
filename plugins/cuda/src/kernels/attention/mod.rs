//! `plugbay.Attention`. From compute capability 8.0 most of it is one fused kernel, or two for a
//! few queries over many keys. The rest is two products and a softmax, in pieces.

mod fused;
mod pieces;

use plugbay_api::kernel::Node;
use plugbay_api::{Error, Result};

use super::job::Job;
use super::view::View;
use super::{Kernels, Spec};
use crate::device::Gpu;
use crate::modules::catalog::FLOATS;
use crate::modules::parameters::{Attention, GUARD_EMPTY, GUARD_NAN, GUARD_NONE};

const LENGTHS: usize = 5;
/// Beyond any key, and far from overflowing when a length is added.
const FAR: i64 = 1 << 61;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let spec = || Spec::new("Attention", FLOATS).domain("plugbay").strided();
    // Only lengths can be bad, and a fault word costs the host a read-back.
    let has_no_lengths = |node: &Node<Gpu>| match node.optional_input(LENGTHS) {
        Some(_) => Err(Error::unimplemented("it takes no lengths")),
        None => Ok(()),
    };
    kernels.add(spec().supports(has_no_lengths), |job| attend(job, 0))?;
    kernels.add(spec().faults(), |job| attend(job, job.fault()?))
}

/// The tensors of one call, each [batch, tokens, heads, width], and its terms.
struct Operands<'a> {
    q: View<'a>,
    k: View<'a>,
    v: View<'a>,
    y: View<'a>,
    bias: View<'a>,
    mask: View<'a>,
}

fn attend(job: &Job, fault: u64) -> Result<()> {
    let (q, k, v, y) = (job.input(0)?, job.input(1)?, job.input(2)?, job.output()?);
    let (bias, mask, sinks) =
        (job.optional_input(3)?, job.optional_input(4)?, job.optional_input(7)?);
    let ([_, queries, heads, width], [_, keys, kv_heads, _]) = (q.sizes()?, k.sizes()?);
    let past = match job.node.optional_input(6) {
        Some(past) => past.values::<i64>()?.first().copied(),
        None => None,
    };
    let end = |name, sign: i128| -> Result<i64> {
        let offset = match job.node.attribute(name).int()? {
            -1 => sign * i128::from(FAR),
            size => sign * i128::from(size) + i128::from(past.unwrap_or(0)),
        };
        Ok(offset.clamp((-FAR).into(), FAR.into()) as i64)
    };
    let number = |name| job.node.attribute(name).float();
    let by_heads = |view: &View| [0, 2, 1].map(|axis| view.step(axis));
    let parameters = Attention {
        q: q.address,
        k: k.address,
        v: v.address,
        y: y.address,
        bias: bias.address,
        mask: mask.address,
        lengths: job.optional_input(LENGTHS)?.arranged(job, &[1], 1)?.address,
        sinks: sinks.address,
        fault,
        q_strides: by_heads(&q),
        k_strides: by_heads(&k),
        v_strides: by_heads(&v),
        y_strides: by_heads(&y),
        bias_strides: [0, 1, 2, 3].map(|axis| bias.step(axis)),
        mask_strides: [0, 1, 2, 3].map(|axis| mask.step(axis)),
        sink_stride: sinks.step(0),
        queries,
        keys,
        heads,
        group: heads / kv_heads,
        first: end("left_window_size", -1)?,
        last: end("right_window_size", 1)?,
        has_past: past.is_some().into(),
        guard: match job.node.attribute("guard").string()? {
            b"none" => GUARD_NONE,
            b"empty" => GUARD_EMPTY,
            _ => GUARD_NAN,
        },
        scale: match number("scale")? {
            0.0 => (width.max(1) as f64).sqrt().recip(),
            scale => scale,
        } as f32,
        softcap: number("softcap")? as f32,
        // A finite value must stay so, or a wholly masked row would become an empty one.
        mask_value: match number("mask_value")? {
            value if value.is_finite() => value.clamp(f32::MIN.into(), f32::MAX.into()),
            value => value,
        } as f32,
        ..Attention::default()
    };
    let operands = Operands { q, k, v, y, bias, mask };
    if fused::attend(job, &operands, parameters)? {
        return Ok(());
    }
    pieces::attend(job, &operands, &parameters)
}
