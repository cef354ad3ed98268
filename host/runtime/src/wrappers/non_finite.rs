//! Finding the first op that makes an infinity, and the first that makes a NaN.

use std::collections::HashMap;

use half::f16;

use crate::{Array, DType};

/// The values past `float16`'s range whose source is remembered.
const MOST_SOURCES: usize = 4096;

/// What some floats hold.
#[derive(Clone, Copy, Default)]
struct Census {
    infinity: bool,
    nan: bool,
    /// The greatest size of a finite one.
    peak: f64,
}

impl Census {
    fn of(numbers: impl IntoIterator<Item = f64>) -> Self {
        numbers.into_iter().fold(Self::default(), |census, number| Self {
            infinity: census.infinity | number.is_infinite(),
            nan: census.nan | number.is_nan(),
            peak: census.peak.max(if number.is_finite() { number.abs() } else { 0.0 }),
        })
    }

    fn is_finite(self) -> bool {
        !self.infinity && !self.nan
    }

    fn is_past_half(self) -> bool {
        f16::from_f64(self.peak).is_infinite()
    }

    /// Whether these outputs have an infinity that the inputs do not account for, and such a NaN.
    fn adds_to(self, inputs: Self) -> [bool; 2] {
        [self.infinity && inputs.is_finite(), self.nan && !inputs.nan]
    }
}

/// [`Census::adds_to`] at any one position of an elementwise op, so that a mask hides nothing.
fn adds_anywhere(inputs: &[Array], output: &Array) -> [bool; 2] {
    let values: Vec<_> = inputs.iter().map(|input| (input.shape(), input.to_f64())).collect();
    let at = |mut position: usize, shape: &[i64]| {
        let (mut offset, mut stride) = (0, 1);
        for (&own, &size) in shape.iter().rev().zip(output.shape().iter().rev()) {
            offset += position % size as usize % own as usize * stride;
            (position, stride) = (position / size as usize, stride * own as usize);
        }
        offset
    };
    let suspects = output.numbers().enumerate().filter(|(_, number)| !number.is_finite());
    suspects.fold([false; 2], |found, (position, number)| {
        let given = Census::of(values.iter().map(|(shape, values)| values[at(position, shape)]));
        let [infinity, nan] = Census::of([number]).adds_to(given);
        [found[0] | infinity, found[1] | nan]
    })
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
    /// `given` are the inputs that hold floats.
    pub(super) fn note(
        &mut self,
        (node, is_elementwise): (Option<&str>, bool),
        [given, results]: [&[Array]; 2],
        signature: impl Fn() -> String,
    ) {
        let floats: Vec<_> = results.iter().filter(|array| array.dtype().is_float()).collect();
        let Some(first) = floats.first() else { return };
        let inputs = Census::of(given.iter().flat_map(Array::numbers));
        let outputs = Census::of(floats.iter().flat_map(|array| array.numbers()));
        if node.is_none() || node != self.node.as_deref() {
            self.settled = self.so_far();
            (self.node, self.made, self.was_given) = (node.map(String::from), Vec::new(), false);
        }
        let own = || node.map_or_else(&signature, |node| format!("{node}: {}", signature()));
        let source = self.sources.get(&inputs.peak.to_bits()).cloned();
        if outputs.is_past_half() && (source.is_some() || !inputs.is_past_half()) {
            if self.sources.len() == MOST_SOURCES {
                self.sources.clear();
            }
            self.sources.insert(outputs.peak.to_bits(), source.clone().unwrap_or_else(own));
        }
        if inputs.is_finite() && outputs.is_finite() {
            return;
        }
        let [infinity, nan] = match is_elementwise && !inputs.is_finite() {
            true => adds_anywhere(given, first),
            false => outputs.adds_to(inputs),
        };
        if infinity && !self.was_given {
            let line = match source.filter(|_| first.dtype() == DType::F16) {
                Some(source) => format!("{source} leaves float16's range, which makes an infinity"),
                None => format!("{} makes an infinity from finite inputs", own()),
            };
            self.made.push((Kind::Infinity, line));
        }
        if nan {
            let from = if inputs.infinity { "an infinity" } else { "finite inputs" };
            self.made.push((Kind::Nan, format!("{} makes a NaN from {from}", own())));
        } else if outputs.nan {
            let words = "is given a NaN that no op made, by an input or a constant";
            self.made.push((Kind::GivenNan, format!("{} {words}", own())));
        }
        self.was_given |= self.made.is_empty() && !inputs.is_finite();
        self.gives = outputs;
        // A loop's ops may all be of one node.
        self.made = first_of_each(self.made.drain(..));
    }

    fn so_far(&self) -> Vec<(Kind, String)> {
        let lasts = |(kind, _): &&(Kind, String)| match kind {
            Kind::Infinity => !self.gives.is_finite(),
            Kind::Nan | Kind::GivenNan => self.gives.nan,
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
