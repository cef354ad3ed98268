//! `plugbay inspect`: a model's inputs, outputs and ops, and where each op would run.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};

use plugbay::fs::Uri;
use plugbay::{PlanOptions, Precision, RuntimeBuilder, ValueInfo, escape, probe};

use crate::failure::Outcome;
use crate::placement;
use crate::progress::Bar;
use crate::stdout;

/// The most characters of a value of metadata that are shown. One may be a whole vocabulary.
const SHOWN: usize = 200;

#[derive(clap::Args)]
pub struct Args {
    /// The path or URI of an ONNX model
    model: OsString,
    /// The device to plan it for
    #[arg(long, value_name = "DEV", default_value = "cpu:0")]
    device: String,
    /// The type to plan its float32 arithmetic in, as for `run`
    #[arg(long, value_name = "TYPE", default_value_t, value_parser = placement::precisions())]
    precision: Precision,
}

pub fn run(args: &Args, builder: RuntimeBuilder) -> Outcome {
    let runtime = builder.build()?;
    let device = runtime.device(&args.device)?;
    let uri = Uri::from(&args.model);
    let bar = Bar::new(&uri);
    let model = bar.load(runtime.files(), &uri)?;
    let mut options = PlanOptions::default();
    options.precision = args.precision;
    let placed = model.placement(&device, &options);
    drop(bar);
    let mut out = stdout::lock();

    let opset = |(domain, version): (&str, i64)| {
        if domain.is_empty() { format!("opset {version}") } else { format!("{domain} {version}") }
    };
    let producer = Some(model.producer())
        .filter(|name| !name.is_empty())
        .map(|name| format!("written by {name}"));
    let count = model.ops().count();
    let facts: Vec<_> = model
        .opsets()
        .map(opset)
        .chain([format!("{count} node{}", if count == 1 { "" } else { "s" })])
        .chain(producer)
        .collect();
    writeln!(out, "{uri}: {}", escape::name(&facts.join(", ")))?;
    values(&mut out, "Inputs", model.inputs())?;
    values(&mut out, "Inputs that have defaults", model.optional_inputs())?;
    values(&mut out, "Outputs", model.outputs())?;
    metadata(&mut out, model.metadata())?;

    match placed {
        Ok(nodes) => {
            writeln!(out, "\nOps on {}:", device.name())?;
            placement::summarize(&mut out, &nodes)?;
            writeln!(out)?;
            if let Some(opset) = probe::compiler_opset(&device) {
                let (name, taken) = (device.name(), placement::compiled(&nodes));
                writeln!(out, "{name} has a compiler, for opset {opset}, which takes {taken}.")?;
            }
            let (total, precision) = (nodes.len(), args.precision);
            writeln!(
                out,
                "{} of {total} nodes fall back to the CPU.",
                placement::fallbacks(&nodes)
            )?;
            if precision != Precision::default() {
                writeln!(
                    out,
                    "{} of {total} nodes run in {precision}.",
                    placement::narrowed(&nodes)
                )?;
            }
            Ok(())
        }
        Err(error) => {
            let mut counts = BTreeMap::new();
            model.ops().for_each(|op| *counts.entry(op).or_insert(0) += 1);
            let width = placement::column_width(counts.keys());
            writeln!(out, "\nOps:")?;
            counts.iter().try_for_each(|(op, count)| writeln!(out, "  {op:width$}  {count:>4}"))?;
            Err(error.context(uri).into())
        }
    }
}

fn values(out: &mut impl Write, title: &str, values: &[ValueInfo]) -> io::Result<()> {
    if values.is_empty() {
        return Ok(());
    }
    let names = Vec::from_iter(values.iter().map(|value| escape::name(&value.name)));
    let width = placement::column_width(names.iter());
    writeln!(out, "\n{title}:")?;
    names.iter().zip(values).try_for_each(|(name, value)| writeln!(out, "  {name:width$}  {value}"))
}

fn metadata(out: &mut impl Write, metadata: &BTreeMap<String, String>) -> io::Result<()> {
    if metadata.is_empty() {
        return Ok(());
    }
    let keys = Vec::from_iter(metadata.keys().map(|key| escape::name(key)));
    let width = placement::column_width(keys.iter());
    writeln!(out, "\nMetadata:")?;
    for (key, value) in keys.iter().zip(metadata.values()) {
        let shown = match value.char_indices().nth(SHOWN) {
            Some((end, _)) => format!("{}... ({} bytes)", escape::name(&value[..end]), value.len()),
            None => escape::name(value),
        };
        writeln!(out, "  {key:width$}  {shown}")?;
    }
    Ok(())
}
