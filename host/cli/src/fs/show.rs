//! `ls`, `stat` and `glob`: the commands that print entries.

use std::ffi::OsString;
use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};

use clap::ArgAction;
use indicatif::HumanBytes;
use jiff::Timestamp;
use plugbay::fs::{Entry, EntryKind, Files, Uri};

use crate::failure::{Outcome, for_each};

#[derive(clap::Args)]
#[command(disable_help_flag = true, args_override_self = true)]
pub struct Ls {
    /// Show each entry's kind, size and time of last change
    #[arg(short)]
    long: bool,
    /// With -l, show sizes as 1.50 MiB
    #[arg(short, long)]
    human_readable: bool,
    /// List everything below each directory
    #[arg(short = 'R', short_alias = 'r', long)]
    recursive: bool,
    /// List a directory itself, not what it holds
    #[arg(short, long, conflicts_with = "recursive")]
    directory: bool,
    /// End each entry with NUL, not a newline
    #[arg(long)]
    zero: bool,
    /// Nothing is hidden, and there is always one entry a line
    #[arg(short, short_aliases = ['A', '1'], long, hide = true)]
    all: bool,
    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
    /// With more than one, entries are shown with their directory
    #[arg(default_value = ".", value_name = "URI")]
    uris: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct Glob {
    /// End each entry with NUL, not a newline
    #[arg(long)]
    zero: bool,
    /// *, ?, [a-z] and {a,b} match within a name, and ** across directories. Quote it
    #[arg(required = true, value_name = "PATTERN")]
    patterns: Vec<OsString>,
}

/// Prints names byte for byte, except to a terminal, which control characters could take over.
struct Names {
    out: BufWriter<StdoutLock<'static>>,
    escape: bool,
    end: u8,
}

impl Names {
    fn new(zero: bool) -> Self {
        let out = io::stdout().lock();
        Self {
            escape: out.is_terminal(),
            out: BufWriter::new(out),
            end: if zero { 0 } else { b'\n' },
        }
    }

    fn print(&mut self, name: &[u8]) -> io::Result<()> {
        match self.escape {
            true => write!(self.out, "{}", Uri::from(name))?,
            false => self.out.write_all(name)?,
        }
        self.out.write_all(&[self.end])
    }
}

pub fn ls(files: &Files, args: &Ls) -> Outcome {
    let mut names = Names::new(args.zero);
    for_each(&args.uris, |uri| {
        let entries = entries(files, args, &uri.into())?;
        let size = |entry: &Entry| match entry.size {
            Some(size) if args.human_readable => HumanBytes(size).to_string(),
            Some(size) => size.to_string(),
            None => "-".into(),
        };
        let width = entries.iter().map(|entry| size(entry).len()).max().unwrap_or(0);
        for entry in &entries {
            if args.long {
                let time = modified(entry).map_or_else(|| "-".into(), |time| format!("{time:.0}"));
                write!(names.out, "{} {:>width$} {time:20} ", letter(entry), size(entry))?;
            }
            names.print(&entry.name)?;
        }
        Ok(names.out.flush()?)
    })
}

/// What to show for one operand, named as it is to be shown.
fn entries(files: &Files, args: &Ls, uri: &Uri) -> Outcome<Vec<Entry>> {
    let entry = files.stat(uri)?;
    if entry.kind != EntryKind::Directory || args.directory {
        return Ok(vec![entry.named(without_secrets(uri))]);
    }
    let mut entries = match (args.recursive, args.long) {
        (true, _) => files.walk(uri)?,
        (false, true) => files.list(uri)?,
        (false, false) => files.list_names(uri)?,
    };
    if args.uris.len() > 1 {
        entries.iter_mut().for_each(|entry| entry.name = uri.join(&entry.name).as_bytes().into());
    }
    Ok(entries)
}

/// An operand, to be printed back.
fn without_secrets(uri: &Uri) -> Vec<u8> {
    if uri.has_secrets() { uri.to_string().into() } else { uri.as_bytes().into() }
}

fn letter(entry: &Entry) -> char {
    match entry.kind {
        _ if entry.is_link => 'l',
        EntryKind::File => '-',
        EntryKind::Directory => 'd',
        _ => '?',
    }
}

fn modified(entry: &Entry) -> Option<Timestamp> {
    entry.modified?.try_into().ok()
}

pub fn stat(files: &Files, uris: &[OsString]) -> Outcome {
    let (mut names, mut gap) = (Names::new(false), "");
    for_each(uris, |uri| {
        let uri = Uri::from(uri);
        let entry = files.stat(&uri)?;
        write!(names.out, "{gap}{:10}", "uri:")?;
        gap = "\n";
        names.print(&without_secrets(&uri))?;
        let kind = match entry.kind {
            EntryKind::File => "file",
            EntryKind::Directory => "directory",
            _ => "other",
        };
        let token = |token: &[u8]| (!token.is_empty()).then(|| Uri::from(token).to_string());
        let facts = [
            ("kind:", Some(if entry.is_link { format!("link to {kind}") } else { kind.into() })),
            ("size:", entry.size.map(|size| size.to_string())),
            ("modified:", modified(&entry).map(|time| time.to_string())),
            ("version:", token(&entry.version)),
            ("identity:", token(&entry.identity)),
        ];
        for (label, value) in facts {
            value.map_or(Ok(()), |value| writeln!(names.out, "{label:10}{value}"))?;
        }
        Ok(names.out.flush()?)
    })
}

pub fn glob(files: &Files, args: &Glob) -> Outcome {
    let mut names = Names::new(args.zero);
    for_each(&args.patterns, |pattern| {
        files.glob(pattern)?.iter().try_for_each(|uri| names.print(uri.as_bytes()))?;
        Ok(names.out.flush()?)
    })
}
