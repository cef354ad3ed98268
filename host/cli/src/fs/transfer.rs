//! `cp` and `mv`: which name each source gets, by the rules of the coreutils.

use std::collections::HashSet;
use std::ffi::OsString;

use plugbay::fs::{Capabilities, EntryKind, Files, TransferOptions, Uri};
use plugbay::{Code, Error};

use super::stream;
use crate::failure::{Failure, Outcome, for_each};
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
        return stream::from_stdin(files, &target);
    }
    each_pair(files, operands, |source, target, options| {
        if !recursive && files.stat(source)?.kind == EntryKind::Directory {
            let error = Error::new(Code::FailedPrecondition, "is a directory; use -r to copy it");
            return Err(error.context(source));
        }
        files.copy_with(source, target, options.recursive(*recursive))
    })
}

pub fn mv(files: &Files, operands: &Operands) -> Outcome {
    if operands.uris.iter().any(|uri| uri == "-") {
        return Err(usage("mv cannot use stdin or stdout; use cp, or ./- for a file of that name"));
    }
    each_pair(files, operands, |source, target, options| files.rename_with(source, target, options))
}

fn usage(message: &str) -> Failure {
    Failure::Usage(message.into())
}

fn each_pair(
    files: &Files,
    operands: &Operands,
    transfer: impl Fn(&Uri, &Uri, TransferOptions<'_>) -> plugbay::Result<()>,
) -> Outcome {
    let (sources, target) = operands.split()?;
    let target = Uri::from(target);
    let into_folder = !operands.no_target_directory && is_folder(files, &target)?;
    if sources.len() > 1 && !into_folder {
        return Err(match operands.no_target_directory {
            true => usage("-T takes one source"),
            false => Error::new(
                Code::FailedPrecondition,
                "is not a directory, and there are several sources",
            )
            .context(target)
            .into(),
        });
    }
    let mut made = HashSet::new();
    for_each(sources, |source| {
        let source = Uri::from(source);
        let target = match source.file_name() {
            // A root, `.` and `..` have no name of their own, so what they hold goes in.
            b"" | b"." | b".." => target.clone(),
            name if into_folder && made.contains(name) => {
                let message = format!("{source} would overwrite what an earlier source put there");
                return Err(Error::new(Code::AlreadyExists, message)
                    .context(target.join(name))
                    .into());
            }
            name if into_folder => target.join(name),
            _ => target.clone(),
        };
        let bar = Bar::new(&source);
        let options = TransferOptions::new().progress(|now| bar.set(now.bytes, now.total_bytes));
        transfer(&source, &target, options)?;
        made.insert(source.file_name().to_vec());
        Ok(())
    })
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
