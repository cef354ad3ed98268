//! `plugbay plugins`: what loaded, from which file and with what offers, and what did not.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use plugbay::{KernelInfo, OptionInfo, PluginInfo, PluginStatus, RuntimeBuilder};
use serde_json::{Value, json};

use crate::failure::Outcome;
use crate::stdout;

const WIDTH: usize = 100;
const LABEL_WIDTH: usize = 11;

#[derive(clap::Args)]
pub struct Args {
    /// Print a JSON array, with every kernel's form and element types
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, builder: RuntimeBuilder) -> Outcome {
    let plugins = builder.build()?.plugins();
    let mut out = stdout::lock();
    if args.json {
        return Ok(writeln!(out, "{:#}", Value::from_iter(plugins.iter().map(to_json)))?);
    }
    let (loaded, others): (Vec<_>, Vec<_>) =
        plugins.iter().partition(|plugin| plugin.status == PluginStatus::Loaded);
    for (index, plugin) in loaded.iter().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        describe(&mut out, plugin)?;
    }
    if !others.is_empty() {
        writeln!(out, "\nNot in use:")?;
    }
    for plugin in others {
        let name = if plugin.name.is_empty() { String::new() } else { title(plugin) + ", " };
        let reason = plugin.notes.join("; ");
        row(&mut out, &plugin.status.to_string(), format!("{name}{}: {reason}", origin(plugin)))?;
    }
    Ok(())
}

fn title(plugin: &PluginInfo) -> String {
    format!("{} {}", plugin.name, plugin.version).trim_end().into()
}

fn origin(plugin: &PluginInfo) -> String {
    match &plugin.path {
        Some(path) if plugin.is_isolated => {
            format!("{} ({}, isolated)", path.display(), plugin.source)
        }
        Some(path) => format!("{} ({})", path.display(), plugin.source),
        None => "linked in".into(),
    }
}

fn describe(out: &mut impl Write, plugin: &PluginInfo) -> io::Result<()> {
    match plugin.description.as_str() {
        "" => writeln!(out, "{}", title(plugin))?,
        description => writeln!(out, "{}: {description}", title(plugin))?,
    }
    row(out, "from", origin(plugin))?;
    wrapped(out, "devices", "", &plugin.device_kinds)?;
    for scheme in &plugin.schemes {
        let abilities = ["read"].into_iter().chain(scheme.capabilities.names());
        wrapped(out, "scheme", &format!("{}:// ", scheme.name), abilities)?;
    }
    let mut kernels: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
    for KernelInfo { domain, op, device_kind, .. } in &plugin.kernels {
        let name = if domain.is_empty() { op.clone() } else { format!("{domain}.{op}") };
        kernels.entry(device_kind).or_default().insert(name);
    }
    for (device_kind, ops) in kernels {
        wrapped(out, "kernels", &format!("{} on {device_kind}: ", ops.len()), ops)?;
    }
    wrapped(out, "ops", "", BTreeSet::from_iter(&plugin.ops))?;
    for OptionInfo { key, description, value, .. } in &plugin.options {
        let value = value.as_ref().map_or_else(String::new, |value| format!("={value}"));
        row(out, "option", format!("{}.{key}{value}: {description}", plugin.name))?;
    }
    plugin.notes.iter().try_for_each(|note| row(out, "note", note))
}

fn row(out: &mut impl Write, label: &str, text: impl AsRef<str>) -> io::Result<()> {
    writeln!(out, "  {label:LABEL_WIDTH$}{}", text.as_ref())
}

/// A list after `lead`, over as many rows as it needs. Nothing if it is empty.
fn wrapped(
    out: &mut impl Write,
    mut label: &str,
    lead: &str,
    items: impl IntoIterator<Item = impl AsRef<str>>,
) -> io::Result<()> {
    let mut items = items.into_iter();
    let Some(first) = items.next() else { return Ok(()) };
    let mut line = format!("{lead}{}", first.as_ref());
    for item in items {
        line.push(',');
        if 2 + LABEL_WIDTH + line.len() + item.as_ref().len() + 2 > WIDTH {
            row(out, label, line.split_off(0))?;
            label = "";
        } else {
            line.push(' ');
        }
        line.push_str(item.as_ref());
    }
    row(out, label, line)
}

fn to_json(plugin: &PluginInfo) -> Value {
    let schemes = plugin.schemes.iter().map(|scheme| {
        json!({ "name": scheme.name, "capabilities": Value::from_iter(scheme.capabilities.names()) })
    });
    let kernels = plugin.kernels.iter().map(|kernel| {
        json!({
            "domain": kernel.domain,
            "op": kernel.op,
            "form": kernel.form,
            "device_kind": kernel.device_kind,
            "dtypes": Value::from_iter(kernel.dtypes.iter().map(ToString::to_string)),
        })
    });
    let options = plugin.options.iter().map(|option| {
        json!({ "key": option.key, "description": option.description, "value": option.value })
    });
    json!({
        "name": plugin.name,
        "version": plugin.version,
        "description": plugin.description,
        "path": plugin.path.as_ref().map(|path| path.to_string_lossy()),
        "source": plugin.source.to_string(),
        "isolated": plugin.is_isolated,
        "status": plugin.status.to_string(),
        "notes": plugin.notes,
        "device_kinds": plugin.device_kinds,
        "schemes": Value::from_iter(schemes),
        "kernels": Value::from_iter(kernels),
        "ops": plugin.ops,
        "options": Value::from_iter(options),
    })
}
