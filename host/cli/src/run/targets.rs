//! Keeps what a run writes from replacing what it reads.

use std::cell::LazyCell;
use std::collections::HashMap;

use plugbay::fs::{EntryKind, Files, Uri};
use plugbay::{Code, Error, Model, Result, formats};

use super::inputs::Source;
use super::timeline;

/// Refuses an `--output` that cannot hold the outputs, or would replace the model or an input.
pub fn check_output(
    files: &Files,
    target: &Uri,
    (model, model_uri): (&Model, &Uri),
    inputs: &[Source],
) -> Result<()> {
    let outputs: Vec<_> =
        model.outputs().iter().map(|output| (output.name.as_str(), output.dtype)).collect();
    let mut read = vec![(model_uri, "the model")];
    read.extend(model.weight_files().iter().map(|uri| (uri, "the model's weights")));
    read.extend(inputs.iter().map(|(_, uri)| (uri, "an input")));
    let written = formats::check_target(files, target, &outputs)?;
    // A store may let someone write who cannot read, so a failure to look is no objection.
    let look = |uri| files.stat(uri).ok().map(|entry| (entry.size, entry.version));
    // Only files that look alike can be the same, which saves comparing every pair.
    let alike = LazyCell::new(|| {
        let mut alike = HashMap::<_, Vec<_>>::new();
        read.iter().for_each(|source| alike.entry(look(source.0)).or_default().push(source));
        alike
    });
    for uri in &written {
        let Some(sources) = look(uri).and_then(|looks| alike.get(&Some(looks))) else { continue };
        let is_same = |source: &Uri| files.is_same(uri, source).unwrap_or(false);
        if let Some((_, what)) = sources.iter().find(|(source, _)| is_same(source)) {
            return Err(Error::invalid(format!(
                "{uri}: holds {what}, which --output would replace; choose another name"
            )));
        }
    }
    Ok(())
}

/// Refuses a `--trace` that would replace a file of another kind, as `--trace model.onnx` would.
pub fn check_trace(files: &Files, target: &Uri) -> Result<()> {
    let has_content = || {
        (files.stat(target))
            .is_ok_and(|entry| entry.kind == EntryKind::File && entry.size > Some(0))
    };
    if target.file_name().ends_with(b".json") || !has_content() {
        return Ok(());
    }
    let mut start = [0; timeline::START.len()];
    files.open(target)?.read_at(0, &mut start)?;
    if start == timeline::START.as_bytes() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{target}: is not a timeline, and --trace would replace it; give --trace a name such as trace.json"
    )))
}

/// Saves a timeline, and makes its folder as `--output` does.
pub fn write_trace(files: &Files, target: &Uri, output: Option<&Uri>, trace: &[u8]) -> Result<()> {
    if output.is_some_and(|output| files.is_same(target, output).unwrap_or(false)) {
        let message =
            "is also the output, so the timeline was not saved; give --trace another name";
        return Err(Error::invalid(message).context(target));
    }
    match files.write(target, trace) {
        Err(error) if error.code() == Code::NotFound => {
            files.create_dir_all(target.parent())?;
            files.write(target, trace)
        }
        written => written,
    }
}
