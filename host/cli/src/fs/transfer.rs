//! `cp` and `mv`: their operands, and the standard streams among them.

use std::ffi::OsString;

use plugbay::fs::{Capabilities, EntryKind, Files, TransferOptions, Uri};
use plugbay::{Code, Error, Result};

use super::stream;
use crate::failure::{Failure, Outcome, for_each};
use crate::interrupt;
use crate::progress::Bar;

#[derive(clap::Args)]
pub struct Cp {
    /// Copy directories with all that they hold
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    #[command(flatten)]
    operands: Operands,
}

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Operands {
    /// Take TARGET as the new name, even if it is a directory
    #[arg(short = 'T', long)]
    no_target_directory: bool,
    /// Nothing is ever asked
    #[arg(short, long, hide = true)]
    force: bool,
    /// The sources, and then the target: their new name, or a directory to put them in
    // One list, since clap cannot tell two apart when options stand between their values.
    #[arg(required = true, value_name = "URI")]
    uris: Vec<OsString>,
}

impl Operands {
    /// The sources and the target.
    fn split(&self) -> Outcome<(&[OsString], &OsString)> {
        match self.uris.as_slice() {
            [sources @ .., target] if !sources.is_empty() => Ok((sources, target)),
            _ => Err(usage("the target is missing; give SOURCE... TARGET")),
        }
    }
}

pub fn cp(files: &Files, Cp { recursive, operands }: &Cp) -> Outcome {
    let (sources, target) = operands.split()?;
    if target == "-" || target == "/dev/stdout" {
        return for_each(sources, |source| stream::to_stdout(files, &source.into()));
    }
    if sources.iter().any(|source| source == "-") {
        let target = Uri::from(target);
        if sources.len() > 1 || is_folder(files, &target)? {
            let message = "stdin has no name to take in a directory; write cp - DIRECTORY/NAME";
            return Err(usage(message));
        }
        return interrupt::guard(files, |files| stream::from_stdin(files, &target));
    }
    let outcomes = each_source(files, operands, |files, sources, target, options| {
        let options = options.recursive(*recursive);
        match operands.no_target_directory {
            true => Ok(vec![files.copy_with(&sources[0], target, options)]),
            false => files.copy_many(sources, target, options),
        }
    })?;
    for_each(sources.iter().zip(outcomes), |(source, outcome)| match outcome {
        Err(error)
            if !recursive
                && error.code() == Code::FailedPrecondition
                && files.stat(source).is_ok_and(|entry| entry.kind == EntryKind::Directory) =>
        {
            let error = Error::new(Code::FailedPrecondition, "is a directory; use -r to copy it");
            Err(error.context(Uri::from(source)).into())
        }
        outcome => Ok(outcome?),
    })
}

pub fn mv(files: &Files, operands: &Operands) -> Outcome {
    if operands.uris.iter().any(|uri| uri == "-") {
        return Err(usage("mv cannot use stdin or stdout; use cp, or ./- for a file of that name"));
    }
    let outcomes = each_source(files, operands, |files, sources, target, options| match operands
        .no_target_directory
    {
        true => Ok(vec![files.rename_with(&sources[0], target, options)]),
        false => files.rename_many(sources, target, options),
    })?;
    for_each(outcomes, |outcome| Ok(outcome?))
}

fn usage(message: &str) -> Failure {
    Failure::Usage(message.into())
}

/// Runs `transfer` with a progress bar, until it ends or is interrupted.
fn each_source(
    files: &Files,
    operands: &Operands,
    transfer: impl FnOnce(&Files, &[Uri], Uri, TransferOptions<'_>) -> Result<Vec<Result<()>>>,
) -> Outcome<Vec<Result<()>>> {
    let (sources, target) = operands.split()?;
    if sources.len() > 1 && operands.no_target_directory {
        return Err(usage("-T takes one source"));
    }
    let sources: Vec<_> = sources.iter().map(Uri::from).collect();
    Ok(interrupt::guard(files, |files| {
        let bar = Bar::new(&sources[0]);
        transfer(files, &sources, target.into(), bar.options())
    })?)
}

/// In an object store a trailing slash is enough, since directories there need not be made first.
fn is_folder(files: &Files, uri: &Uri) -> Outcome<bool> {
    match files.stat(uri) {
        Ok(entry) => Ok(entry.kind == EntryKind::Directory),
        Err(error) if error.code() == Code::NotFound => Ok(uri.as_bytes().ends_with(b"/")
            && files.capabilities(uri)?.contains(Capabilities::IMPLICIT_DIRECTORIES)),
        Err(error) => Err(error.into()),
    }
}
