//! `plugbay run`: loads a model, runs it on a device, and saves or summarises its outputs.

mod inputs;
mod profile;
mod random;
mod summary;
mod targets;
mod timeline;
mod verify;

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::Write;
use std::num::NonZeroUsize;
use std::time::Instant;

use plugbay::fs::Uri;
use plugbay::{
    Array, Device, Function, Plan, PlanOptions, Precision, Result, Runtime, RuntimeBuilder, formats,
};
use serde_json::json;
pub use timeline::Timeline;

use self::profile::Profile;
use crate::failure::{Failure, Outcome};
use crate::logging::say;
use crate::placement;
use crate::progress::Bar;
use crate::stdout;

#[derive(clap::Args)]
pub struct Args {
    /// The path or URI of an ONNX model
    model: OsString,
    /// A .npy or .pb file for the input NAME, or a .npz or .safetensors file of inputs by name; - is stdin (repeatable)
    #[arg(long = "input", value_name = "[NAME=]URI")]
    inputs: Vec<OsString>,
    /// A .npz or .safetensors file, or a folder for one .npy each. Without it, outputs are summarised
    #[arg(long, value_name = "URI")]
    output: Option<OsString>,
    /// The device to run on
    #[arg(long, value_name = "DEV", default_value = "cpu:0")]
    device: String,
    /// Run a float32 model's arithmetic in this type, where the device has kernels for it and that is safe
    #[arg(long, value_name = "TYPE", default_value_t, value_parser = placement::precisions())]
    precision: Precision,
    /// Fail if any node would fall back to the CPU
    #[arg(long)]
    strict: bool,
    /// List how each node ran
    #[arg(long)]
    explain: bool,
    /// First run each op on the CPU too, and fail at the first that differs, and name the first to make a NaN or an infinity. -v lists them
    #[arg(long, value_name = "TOLERANCE", num_args = 0..=1, require_equals = true)]
    verify: Option<Option<f64>>,
    /// Wait for each op, so that an error or a crash comes from the op that caused it
    #[arg(long)]
    sync: bool,
    /// The threads that an op may use [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// After the first run, time N more and report their median
    #[arg(long, value_name = "N")]
    repeat: Option<NonZeroUsize>,
    /// Then time each op of further runs (as many as --repeat, or 5), and list the time by op and by route
    #[arg(long)]
    profile: bool,
    /// Make up the inputs that are not given: floats from -1 to 1, and otherwise 0 or 1
    #[arg(long)]
    random_inputs: bool,
    /// The size of a named dimension of the made-up inputs (repeatable) [default: 1]
    #[arg(long = "dim", value_name = "NAME=N", value_parser = random::parse_dim, requires = "random_inputs")]
    dims: Vec<(String, i64)>,
    /// Write a timeline of ops, copies and file I/O, as JSON that Perfetto opens
    #[arg(long, value_name = "URI")]
    trace: Option<OsString>,
    /// Print one JSON object, with times and the count of fallback nodes
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn timeline(&self) -> Option<Timeline> {
        self.trace.as_ref().map(|_| Timeline::new())
    }
}

pub fn run(args: &Args, builder: RuntimeBuilder, timeline: Option<Timeline>) -> Outcome {
    let [output, trace] = [&args.output, &args.trace].map(|uri| uri.as_ref().map(Uri::from));
    if output.iter().chain(&trace).any(|uri| uri.as_bytes() == b"-") {
        let message =
            "--output and --trace cannot write to -; name a file, or ./- for one of that name";
        return Err(Failure::Usage(message.into()));
    }
    let builder = builder.synchronous(args.sync);
    let runtime = args.threads.into_iter().fold(builder, RuntimeBuilder::threads).build()?;
    let files = runtime.files();
    trace.iter().try_for_each(|uri| targets::check_trace(files, uri))?;
    let outcome = run_model(args, &runtime);
    // The timeline of a run that failed is wanted most of all.
    let written = timeline.zip(trace).map(|(timeline, uri)| {
        targets::write_trace(files, &uri, output.as_ref(), &timeline.finish())
    });
    outcome?;
    Ok(written.unwrap_or(Ok(()))?)
}

fn milliseconds<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    work().map(|result| (result, start.elapsed().as_secs_f64() * 1e3))
}

fn run_model(args: &Args, runtime: &Runtime) -> Outcome {
    let (files, device) = (runtime.files(), runtime.device(&args.device)?);
    let uri = Uri::from(&args.model);
    let bar = Bar::new(&uri);
    let (model, read_ms) = milliseconds(|| bar.load(files, &uri))?;
    let sources = inputs::locate(files, &model, &args.inputs);
    if let Some(target) = args.output.as_deref() {
        targets::check_output(files, &target.into(), (&model, &uri), &sources)?;
    }
    let mut inputs = inputs::read(files, &model, &sources)?;
    if args.random_inputs {
        random::fill(&mut inputs, &model, &args.dims)?;
    }

    let mut options = PlanOptions::default();
    (options.strict, options.precision) = (args.strict, args.precision);
    let optional = model.optional_inputs().iter().map(|input| input.name.clone());
    let given: HashSet<_> = inputs.iter().map(|(name, _)| name).collect();
    options.optional_inputs = optional.filter(|name| given.contains(name)).collect();
    let verified = args.verify.map(|tolerance| (model.clone(), tolerance));
    let plan = || Function::from(model).into_plan(&device, &options);
    let (plan, plan_ms) = milliseconds(plan).map_err(|error| error.context(&uri))?;
    drop(bar);
    if let Some((model, tolerance)) = verified {
        verify::against_the_cpu(&model, (&device, args.precision), &inputs, tolerance)?;
    }

    let (outputs, first_run_ms) = milliseconds(|| run_once(&plan, &device, &inputs))?;
    let repeats = (0..args.repeat.map_or(0, usize::from))
        .map(|_| milliseconds(|| run_once(&plan, &device, &inputs).map(drop)));
    let mut times =
        repeats.map(|timed| timed.map(|((), time)| time)).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    let median_run_ms = if times.is_empty() {
        first_run_ms
    } else {
        times[(times.len() - 1) / 2].midpoint(times[times.len() / 2])
    };
    // Lets a device report the times of its last ops.
    device.synchronize()?;

    let runs = args.repeat.map_or(profile::RUNS, usize::from);
    let profile = args.profile.then(|| Profile::take(&plan, &device, &inputs, runs)).transpose()?;

    let nodes = plan.nodes();
    let fallback_nodes = placement::fallbacks(&nodes);
    if fallback_nodes > 0 {
        let (total, device) = (nodes.len(), device.name());
        say(format_args!(
            "fallback: {fallback_nodes} of {total} nodes ran on the CPU, not on {device}; --explain says why"
        ));
    }
    if let Some(target) = args.output.as_deref() {
        formats::write_tensors(files, target, &outputs)?;
    }

    let (mut out, load_ms) = (stdout::lock(), read_ms + plan_ms);
    if args.json {
        let mut report = json!({
            "device": device.name(),
            "load_ms": load_ms,
            "first_run_ms": first_run_ms,
            "median_run_ms": median_run_ms,
            "fallback_nodes": fallback_nodes,
            "precision": args.precision.to_string(),
            "narrowed_nodes": placement::narrowed(&nodes),
            "outputs": outputs.iter().map(|(name, array)| summary::to_json(name, array)).collect::<Vec<_>>(),
        });
        if args.explain {
            report["nodes"] = placement::to_json(&nodes);
        }
        if let Some(profile) = profile {
            report["profile"] = profile.to_json();
        }
        return Ok(writeln!(out, "{report:#}")?);
    }
    if args.explain {
        writeln!(out, "Nodes on {}:", device.name())?;
        placement::list(&mut out, &nodes)?;
    }
    if args.output.is_none() {
        outputs.iter().try_for_each(|(name, array)| summary::print(&mut out, name, array))?;
    }
    if let Some(profile) = profile {
        profile.print(&mut out, device.name())?;
    }
    if let Some(count) = args.repeat {
        writeln!(
            out,
            "load {load_ms:.2} ms, first run {first_run_ms:.3} ms, median of {count} more {median_run_ms:.3} ms"
        )?;
    }
    Ok(())
}

/// From the host's memory to the host's memory, so that a device's time counts in full.
fn run_once(
    plan: &Plan,
    device: &Device,
    inputs: &[(String, Array)],
) -> Result<Vec<(String, Array)>> {
    let tensors = inputs.iter().map(|(name, array)| Ok((name.as_str(), device.upload(array)?)));
    let outputs = plan.run(&tensors.collect::<Result<Vec<_>>>()?)?;
    outputs.into_iter().map(|(name, tensor)| Ok((name, tensor.to_array()?))).collect()
}
