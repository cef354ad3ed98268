//! Times work whose inputs are already on a device, for the GPU bundle's benchmarks.
//!
//!     plugbay-measure DEVICE ROUNDS RUNS INPUTS [MODEL]...
//!
//! Prints a line for each model, or with none for uploading the inputs: the seconds of one run in
//! each round. A round is RUNS runs between two waits for the device, after one round to warm up.

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use plugbay::{Device, Model, PlanOptions, Result, Runtime, Tensor, formats};

fn print_rounds<T>(
    device: &Device,
    (rounds, runs): (u32, u32),
    work: impl Fn() -> Result<T>,
) -> Result<()> {
    let round = || {
        device.synchronize()?;
        let start = Instant::now();
        (0..runs).try_for_each(|_| work().map(drop))?;
        device.synchronize()?;
        Ok(start.elapsed().as_secs_f64() / f64::from(runs))
    };
    round()?;
    println!("{:?}", (0..rounds).map(|_| round()).collect::<Result<Vec<_>>>()?);
    Ok(())
}

fn main() -> ExitCode {
    measure()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn measure() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [device, rounds, runs, inputs, models @ ..] = &args[..] else {
        return Err("usage: plugbay-measure DEVICE ROUNDS RUNS INPUTS [MODEL]...".into());
    };
    let counts = (rounds.parse()?, runs.parse()?);
    let runtime = Runtime::new()?;
    let device = runtime.device(device)?;
    let arrays = formats::read_tensors(runtime.files(), inputs.as_str())?;
    let upload = || -> Result<Vec<(&str, Tensor)>> {
        arrays.iter().map(|(name, array)| Ok((name.as_str(), device.upload(array)?))).collect()
    };
    if models.is_empty() {
        return Ok(print_rounds(&device, counts, upload)?);
    }
    let tensors = upload()?;
    let mut options = PlanOptions::default();
    options.strict = true;
    for model in models {
        let plan = Model::load(&runtime, model.as_str())?.plan(&device, &options)?;
        print_rounds(&device, counts, || plan.run(&tensors))?;
    }
    Ok(())
}
