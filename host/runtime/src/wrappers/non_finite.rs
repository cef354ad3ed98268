//! Finding the first op that makes an infinity, and the first that makes a NaN.

use std::collections::HashMap;

use half::f16;

use crate::{Array, DType};

/// The values past `float16`'s range whose source is remembered.
const MOST_SOURCES: usize = 4096;

/// What the floats of some tensors hold.
#[derive(Clone, Copy, Default)]
pub(super) struct Census {
    floats: bool,
    halves: bool,
    /// The shares of each tensor's elements, added up. Broadcasting does not change them.
    infinite: f64,
    nan: f64,
    /// The greatest size of a finite one.
    peak: f64,
}

impl Census {
    pub(super) fn of(arrays: &[Array]) -> Self {
        let mut census = Self::default();
        for array in arrays.iter().filter(|array| array.dtype().is_float()) {
            let (mut infinite, mut nan, mut count) = (0_u64, 0_u64, 0_u64);
            for number in array.numbers() {
                count += 1;
                infinite += u64::from(number.is_infinite());
                nan += u64::from(number.is_nan());
                census.peak = census.peak.max(if number.is_finite() { number.abs() } else { 0.0 });
            }
            (census.floats, census.halves) = (true, census.halves || array.dtype() == DType::F16);
            census.infinite += infinite as f64 / count.max(1) as f64;
            census.nan += nan as f64 / count.max(1) as f64;
        }
        census
    }

    fn non_finite(self) -> f64 {
        self.infinite + self.nan
    }

    fn is_past_half(self) -> bool {
        f16::from_f64(self.peak).is_infinite()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Infinity,
    Nan,
    GivenNan,
}

/// One node of a model may be several ops, and those may make an infinity or a NaN that they then
/// discard. So what a node makes counts only if the last of its ops to meet one still gives one.
#[derive(Default)]
pub(super) struct Findings {
    settled: Vec<(Kind, String)>,
    node: Option<String>,
    /// What that node's ops have made, and what the last of them to meet such a value gave.
    made: Vec<(Kind, String)>,
    gives: Census,
    /// One of those ops was given what none of them made.
    was_given: bool,
    /// A run of `float16` ops is computed in `float32`, and overflows only when it is cast back. So
    /// this has the op that left the range for each value outside it, which is known by its peak.
    sources: HashMap<u64, String>,
}

impl Findings {
    pub(super) fn note(
        &mut self,
        (node, is_elementwise): (Option<&str>, bool),
        (inputs, outputs): (Census, Census),
        signature: impl Fn() -> String,
    ) {
        if !outputs.floats {
            return;
        }
        if node.is_none() || node != self.node.as_deref() {
            self.settled = self.so_far();
            (self.node, self.made, self.was_given) = (node.map(String::from), Vec::new(), false);
        }
        let own = || node.map_or_else(&signature, |node| format!("{node}: {}", signature()));
        let source = self.sources.get(&inputs.peak.to_bits()).cloned();
        if outputs.is_past_half() {
            if self.sources.len() == MOST_SOURCES {
                self.sources.clear();
            }
            self.sources.insert(outputs.peak.to_bits(), source.clone().unwrap_or_else(own));
        }
        if inputs.non_finite() + outputs.non_finite() == 0.0 {
            return;
        }
        // An elementwise op that gives more of them than it takes has made some beside a mask.
        let exceeds = |made: f64, taken: f64| {
            if is_elementwise { made > taken * (1.0 + 1e-12) } else { made > 0.0 && taken == 0.0 }
        };
        if exceeds(outputs.infinite, inputs.non_finite()) && !self.was_given {
            let line = match source.filter(|_| outputs.halves) {
                Some(source) => format!("{source} leaves float16's range, which makes an infinity"),
                None => format!("{} makes an infinity from finite inputs", own()),
            };
            self.made.push((Kind::Infinity, line));
        }
        if exceeds(outputs.nan, inputs.nan) {
            let from = if inputs.infinite > 0.0 { "an infinity" } else { "finite inputs" };
            self.made.push((Kind::Nan, format!("{} makes a NaN from {from}", own())));
        } else if outputs.nan > 0.0 {
            let words = "is given a NaN that no op made, by an input or a constant";
            self.made.push((Kind::GivenNan, format!("{} {words}", own())));
        }
        self.was_given |= self.made.is_empty() && inputs.non_finite() > 0.0;
        self.gives = outputs;
        // A loop's ops may all be of one node.
        self.made = first_of_each(self.made.drain(..));
    }

    fn so_far(&self) -> Vec<(Kind, String)> {
        let lasts = |(kind, _): &&(Kind, String)| match kind {
            Kind::Infinity => self.gives.non_finite() > 0.0,
            Kind::Nan | Kind::GivenNan => self.gives.nan > 0.0,
        };
        first_of_each(self.settled.iter().chain(self.made.iter().filter(lasts)).cloned())
    }

    /// In the order in which the ops ran.
    pub(super) fn lines(&self) -> Vec<String> {
        self.so_far().into_iter().map(|(_, line)| line).collect()
    }
}

/// A NaN that comes after one was made is taken to be that one.
fn first_of_each(findings: impl Iterator<Item = (Kind, String)>) -> Vec<(Kind, String)> {
    let mut kept: Vec<(Kind, String)> = Vec::new();
    for (kind, line) in findings {
        if !kept.iter().any(|it| it.0 == kind || (it.0, kind) == (Kind::Nan, Kind::GivenNan)) {
            kept.push((kind, line));
        }
    }
    kept
}
