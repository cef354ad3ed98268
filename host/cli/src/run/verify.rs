//! `--verify`: checks each op of a run against the CPU.

use plugbay::wrappers::Inspector;
use plugbay::{Array, Device, Model, Precision, Result, Runtime};

use crate::logging::say;

/// Fails at the first op that differs. Names the first to make an infinity, and a NaN.
pub fn against_the_cpu(
    model: &Model,
    (device, precision): (&Device, Precision),
    inputs: &[(String, Array)],
    tolerance: Option<f64>,
) -> Result<()> {
    // It has the linked-in kernels alone, so a plugin's kernel for the CPU is not its own reference.
    let reference = Runtime::builder().discover(false).build()?.device("cpu:0")?;
    let inspector =
        Inspector::new().verify().against(&reference).log(|line| tracing::info!("{line}"));
    let inspector = tolerance.into_iter().fold(inspector, Inspector::tolerance);
    let device = inspector.wrap(device)?;
    let tensors = inputs.iter().map(|(name, array)| Ok((name, device.upload(array)?)));
    let is_optional = |name: &str| model.optional_inputs().iter().any(|input| input.name == name);
    let (optional, required): (Vec<_>, Vec<_>) =
        tensors.collect::<Result<Vec<_>>>()?.into_iter().partition(|(name, _)| is_optional(name));
    let given = |name: &String| required.iter().find(|pair| pair.0 == name).map(|pair| &pair.1);
    let ordered: Vec<_> = model.inputs().iter().filter_map(|input| given(&input.name)).collect();
    model.with_weights(&optional)?.with_precision(precision).call(&device, &ordered)?;

    let tally = inspector.tally();
    let rest = match tally.unchecked {
        0 => String::new(),
        count => format!("; {count} could not be checked, and -v says why"),
    };
    say(format_args!("verified: {} ops match the CPU{rest}", tally.matched));
    inspector.non_finite().iter().for_each(say);
    Ok(())
}
