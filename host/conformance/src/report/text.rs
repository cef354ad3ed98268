//! A report as text: the failures, the counts, and then the advice.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use super::{CaseReport, Failure, NOTHING_CHECKED, Outcome, Report, Tally};

impl Display for Report {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        for (name, failure) in self.failures() {
            writeln!(out, "FAILED {name}\n{failure}")?;
        }
        let mut groups: Vec<&str> = Vec::new();
        for group in self.cases.iter().map(CaseReport::group) {
            if !groups.contains(&group) {
                groups.push(group);
            }
        }
        let width = groups.iter().map(|group| group.len()).max().unwrap_or_default();
        for group in groups {
            let cases = || self.cases.iter().filter(|case| case.group() == group);
            writeln!(out, "{group:width$}  {}", Tally::of(cases()))?;
            let mut skips: BTreeMap<&str, usize> = BTreeMap::new();
            for case in cases() {
                if let Outcome::Skipped(reason) = &case.outcome {
                    *skips.entry(reason).or_default() += 1;
                }
            }
            for (reason, count) in skips {
                writeln!(out, "  {count} skipped: {}", printable(reason))?;
            }
        }
        let plugin = match self.name.is_empty() {
            true => self.path.display().to_string(),
            false => format!("{} {}", self.name, self.version),
        };
        let (plugin, seconds) = (plugin.trim_end(), self.duration.as_secs_f64());
        match self.checked_nothing() {
            true => writeln!(out, "\n{plugin}: {NOTHING_CHECKED}")?,
            false => writeln!(out, "\n{plugin}: {} in {seconds:.1} s", Tally::of(&self.cases))?,
        }
        if !self.advice.is_empty() {
            writeln!(out, "\n{}", self.advice.join("\n"))?;
        }
        Ok(())
    }
}

impl Display for Failure {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Self { expected, happened, output, rerun } = self;
        let parts = [
            ("expected:", expected),
            ("happened:", happened),
            ("output:", output),
            ("rerun:", rerun),
        ];
        for (mut label, text) in parts {
            for line in text.lines() {
                writeln!(out, "  {label:9} {}", printable(line))?;
                label = "";
            }
        }
        Ok(())
    }
}

impl Display for Tally {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        write!(out, "{} passed", self.passed)?;
        [(self.failed, "failed"), (self.skipped, "skipped")]
            .iter()
            .filter(|(count, _)| *count > 0)
            .try_for_each(|(count, word)| write!(out, ", {count} {word}"))
    }
}

/// Spells out the characters that would upset a terminal or an XML parser.
pub(super) fn printable(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        match character {
            '\n' | '\t' => shown.push(character),
            '\u{fffe}' | '\u{ffff}' => shown.extend(character.escape_default()),
            _ if character.is_control() => shown.extend(character.escape_default()),
            _ => shown.push(character),
        }
    }
    shown
}
