//! `--verify`: checks each op of a run against the CPU.

use plugbay::wrappers::Inspector;
use plugbay::{
    Array, Code, Device, Function, Model, Precision, Result, Runtime, Tensor, escape, probe,
};

use crate::logging::say;

/// The op that stands for a compiled part.
const PART: &str = "plugbay.Part";

/// Fails at the first op that differs. Names the first to make an infinity, and a NaN.
pub fn against_the_cpu(
    model: &Model,
    (device, precision): (&Device, Precision),
    inputs: &[(String, Array)],
    tolerance: Option<f64>,
) -> Result<()> {
    // It has the linked-in kernels alone, so a plugin's kernel for the CPU is not its own reference.
    let reference = Runtime::builder().discover(false).build()?.device("cpu:0")?;
    let inspector = Inspector::new().verify().against(&reference);
    let has_compiler = probe::compiler_opset(device).is_some();
    // A part's results are float32, whatever it was allowed to compute them in.
    let tolerance = tolerance.or(match precision {
        Precision::Float16 if has_compiler => Some(4e-3),
        Precision::BFloat16 if has_compiler => Some(3e-2),
        _ => None,
    });
    let inspector = tolerance.into_iter().fold(inspector, Inspector::tolerance);
    let silent = inspector.wrap(device)?;
    let inspector = inspector.log(|line| tracing::info!("{line}"));
    let device = inspector.wrap(device)?;
    let tensors = inputs.iter().map(|(name, array)| Ok((name, device.upload(array)?)));
    let is_optional = |name: &str| model.optional_inputs().iter().any(|input| input.name == name);
    let (optional, required): (Vec<_>, Vec<_>) =
        tensors.collect::<Result<Vec<_>>>()?.into_iter().partition(|(name, _)| is_optional(name));
    let given = |name: &String| required.iter().find(|pair| pair.0 == name).map(|pair| &pair.1);
    let ordered: Vec<_> = model.inputs().iter().filter_map(|input| given(&input.name)).collect();
    let function = model.with_weights(&optional)?.with_precision(precision);
    if let Err(error) = function.call(&device, &ordered) {
        if error.code() == Code::DataLoss && error.message().contains(PART) {
            first_difference((&function, precision), &silent, &ordered).into_iter().for_each(say);
        }
        return Err(error);
    }

    let tally = inspector.tally();
    let rest = match tally.unchecked {
        0 => String::new(),
        count => format!("; {count} could not be checked, and -v says why"),
    };
    let ops = if has_compiler { "ops and compiled parts" } else { "ops" };
    say(format_args!("verified: {} {ops} match the CPU{rest}", tally.matched));
    inspector.non_finite().iter().for_each(say);
    Ok(())
}

/// Narrows down a compiled part that differs, by compiling ever shorter starts of the model with
/// each value as an output.
fn first_difference(
    (function, precision): (&Function, Precision),
    device: &Device,
    inputs: &[&Tensor],
) -> Option<String> {
    let values: Vec<_> = function.values().collect();
    let differs = |count: usize| match function
        .with_outputs(&values[..count])
        .ok()?
        .with_precision(precision)
        .call(device, inputs)
    {
        Ok(_) => Some(false),
        Err(error) => (error.code() == Code::DataLoss).then_some(true),
    };
    if !differs(values.len())? {
        return Some(
            "no value differs once each is an output, so look at what the compiler fuses".into(),
        );
    }
    let (mut sound, mut wrong) = (0, values.len());
    while wrong - sound > 1 {
        let middle = sound.midpoint(wrong);
        *(if differs(middle)? { &mut wrong } else { &mut sound }) = middle;
    }
    Some(format!(
        "the first of the model's values to differ is \"{}\"",
        escape::name(values[sound])
    ))
}
