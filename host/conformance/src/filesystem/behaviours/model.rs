//! Seeded random operations, whose results a model in memory predicts.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use plugbay::Code;
use plugbay::fs::{Capabilities as Can, WriteMode};

use super::Catalog;
use crate::filesystem::attempt::Attempt;
use crate::filesystem::compare::quoted;
use crate::filesystem::folder::Folder;
use crate::filesystem::samples::together;
use crate::{Stop, Verdict};

/// Few, so that operations meet, and alike, so that prefixes do.
const NAMES: [&str; 4] = ["a", "ab", "a.b", "c"];
const STEPS: usize = 250;
/// How many of the last operations a failure shows.
const SHOWN: usize = 8;

pub(super) fn add(all: &mut Catalog<'_>) {
    all.writes("one-directory", |fs| Model::new(fs, "flat", 1).run(STEPS)?.compare());
    all.writes("tree", |fs| Model::new(fs, "tree", 3).run(STEPS)?.compare());
    all.writes("trees-on-four-threads", |fs| {
        let run = |thread| {
            let own = fs.beside(fs.site.clone(), thread)?;
            Model::new(&own, &own.name, 2).run(STEPS / 2)?.compare()
        };
        together(4, run).map(drop)
    });
}

/// What is at a path.
#[derive(Clone, Copy, PartialEq)]
enum Found {
    File,
    Directory,
    /// Nothing, and a file could be made there.
    Free,
    MissingParent,
    BelowFile,
}

struct Model<'a> {
    fs: &'a Folder<'a>,
    rng: Rng,
    depth: usize,
    files: BTreeMap<String, Vec<u8>>,
    /// The directories that `make_directory` made.
    made: BTreeSet<String>,
    history: Vec<String>,
}

impl<'a> Model<'a> {
    fn new(fs: &'a Folder<'a>, purpose: &str, depth: usize) -> Self {
        let (files, made, history) = Default::default();
        Self { fs, rng: fs.rng(purpose), depth, files, made, history }
    }

    fn run(mut self, steps: usize) -> Result<Self, Stop> {
        for step in 1..=steps {
            if let Err(Stop::Fail { expected, happened }) = self.step() {
                let last = self.history[self.history.len().saturating_sub(SHOWN)..].join("\n  ");
                let happened =
                    format!("{happened}\nat step {step}; the last changes were:\n  {last}");
                return Err(Stop::fail(expected, happened));
            }
        }
        Ok(self)
    }

    fn compare(&self) -> Verdict {
        self.made.iter().try_for_each(|directory| self.fs.has_directory(directory))?;
        self.fs.holds_only(&self.files.iter().collect::<Vec<_>>())
    }

    fn children(&self, directory: &str) -> BTreeSet<&str> {
        (self.files.keys().chain(&self.made))
            .filter_map(|path| path.strip_prefix(directory)?.strip_prefix('/')?.split('/').next())
            .collect()
    }

    fn find(&self, path: &str) -> Found {
        if self.files.contains_key(path) {
            return Found::File;
        }
        if self.made.contains(path) || !self.children(path).is_empty() {
            return Found::Directory;
        }
        match path.rsplit_once('/').map(|(parent, _)| self.find(parent)) {
            None | Some(Found::Directory) => Found::Free,
            Some(Found::File | Found::BelowFile) => Found::BelowFile,
            Some(_) if self.fs.is_flat() => Found::Free,
            Some(_) => Found::MissingParent,
        }
    }

    /// A path that exists, one in a directory that does, or any at all.
    fn pick(&mut self) -> String {
        let existing: Vec<_> = self.files.keys().chain(&self.made).collect();
        let (how, name) = (self.rng.u8(..4), NAMES[self.rng.usize(..NAMES.len())]);
        match (how, self.rng.choice(existing), self.rng.choice(&self.made)) {
            (0 | 1, Some(path), _) => path.clone(),
            (2, _, Some(parent)) if parent.split('/').count() < self.depth => {
                format!("{parent}/{name}")
            }
            _ => {
                let depth = self.rng.usize(1..=self.depth);
                let parts: Vec<_> = (0..depth).filter_map(|_| self.rng.choice(NAMES)).collect();
                parts.join("/")
            }
        }
    }

    /// The codes for wanting an entry where there is none, or one of the other kind.
    fn lookup_codes(&self, found: Found) -> &'static [Code] {
        match found {
            Found::File | Found::Directory => &[Code::FailedPrecondition],
            Found::Free | Found::MissingParent => &[Code::NotFound],
            Found::BelowFile => self.fs.below_a_file(),
        }
    }

    /// The codes for putting a file there: none if it works. Nothing if a store may do either.
    fn target_codes(&self, found: Found) -> Option<&'static [Code]> {
        match found {
            Found::File | Found::Free => Some(&[]),
            _ if self.fs.is_flat() => None,
            _ => Some(self.lookup_codes(found)),
        }
    }

    /// Holds a change to the prediction, and says whether it was to succeed.
    fn expect(&mut self, attempt: Attempt<()>, codes: &[Code]) -> Result<bool, Stop> {
        if !codes.is_empty() {
            return attempt.fails_with(codes).map(|()| false);
        }
        self.history.push(attempt.call.clone());
        attempt.ok().map(|()| true)
    }

    fn step(&mut self) -> Verdict {
        let (fs, path) = (self.fs, self.pick());
        let found = self.find(&path);
        match self.rng.u8(..16) {
            0..=3 => self.write(path.clone(), found),
            4 | 5 if fs.can(Can::REMOVE) => self.remove(&path, found),
            6 | 7 if fs.can(Can::MAKE_DIRECTORY) && self.depth > 1 => {
                self.make_directory(path.clone(), found)
            }
            8 | 14 if fs.can(Can::RENAME) && found == Found::File => self.transfer(&path, false),
            9 | 15 if fs.can(Can::COPY) && found == Found::File => self.transfer(&path, true),
            10 if fs.can(Can::REMOVE_MANY) && found == Found::File => {
                self.remove_many(path.clone())
            }
            11 | 12 if fs.can(Can::LIST) => match found {
                Found::Directory => fs.lists(&path, &Vec::from_iter(self.children(&path))),
                _ => fs.list(&path).fails_with(self.lookup_codes(found)),
            },
            13 if found != Found::File => fs.open(&path).fails_with(self.lookup_codes(found)),
            _ => Ok(()),
        }?;
        self.observe(&path)
    }

    fn observe(&self, path: &str) -> Verdict {
        match self.find(path) {
            Found::File => self.fs.has(path, &self.files[path]),
            Found::Directory => self.fs.has_directory(path),
            found => self.fs.stat(path).fails_with(self.lookup_codes(found)),
        }
    }

    fn write(&mut self, path: String, found: Found) -> Verdict {
        let Some(mut codes) = self.target_codes(found) else { return Ok(()) };
        let modes: Vec<_> = self.fs.modes().collect();
        let mode = modes[self.rng.usize(..modes.len())];
        let longest = 1 << self.rng.u8(..15);
        let mut data = vec![0; self.rng.usize(..longest)];
        self.rng.fill(&mut data);
        if mode == WriteMode::CreateNew && matches!(found, Found::File | Found::Directory) {
            codes = &[Code::AlreadyExists];
        }
        let is_staged = matches!(mode, WriteMode::Replace | WriteMode::CreateNew);
        if is_staged && codes.is_empty() && self.rng.u8(..4) == 0 {
            self.history.push(format!("aborting {} ({mode:?})", quoted(&path)));
            return self.fs.create(&path, mode).ok()?.write(data).ok();
        }
        if self.expect(self.fs.store(&path, mode, &data), codes)? {
            let content = self.files.entry(path).or_default();
            if mode != WriteMode::Append {
                content.clear();
            }
            content.extend(data);
        }
        Ok(())
    }

    fn remove(&mut self, path: &str, found: Found) -> Verdict {
        let codes = match found {
            Found::File | Found::Directory if self.children(path).is_empty() => &[],
            _ => self.lookup_codes(found),
        };
        if self.expect(self.fs.remove(path), codes)? {
            self.files.remove(path);
            self.made.remove(path);
        }
        Ok(())
    }

    fn remove_many(&mut self, first: String) -> Verdict {
        let mut paths = vec![first, self.pick(), self.pick()];
        paths.retain(|path| matches!(self.find(path), Found::File | Found::Free));
        self.expect(self.fs.remove_many(&paths), &[])?;
        self.files.retain(|path, _| !paths.contains(path));
        Ok(())
    }

    fn make_directory(&mut self, path: String, found: Found) -> Verdict {
        let has_parent =
            path.rsplit_once('/').is_none_or(|(up, _)| self.find(up) == Found::Directory);
        let codes: &[_] = match found {
            Found::File | Found::Directory => &[Code::AlreadyExists],
            _ if has_parent => &[],
            _ if self.fs.is_flat() => return Ok(()),
            _ => self.lookup_codes(found),
        };
        if self.expect(self.fs.make_directory(&path), codes)? {
            self.made.insert(path);
        }
        Ok(())
    }

    fn transfer(&mut self, source: &str, keeps_source: bool) -> Verdict {
        let target = self.pick();
        let Some(codes) = self.target_codes(self.find(&target)).filter(|_| target != source) else {
            return Ok(());
        };
        let attempt = match keeps_source {
            true => self.fs.copy(source, &target),
            false => self.fs.rename(source, &target),
        };
        if self.expect(attempt, codes)? {
            self.files.insert(target.clone(), self.files[source].clone());
            self.files.retain(|path, _| keeps_source || path != source);
        }
        self.observe(&target)
    }
}
