//! A problem: the inputs and attributes of one call, before its answer is known.

use std::cell::RefCell;

use plugbay::{Array, Attribute, DType};

use super::elements::{from_floats, from_integers, is_signed};

/// Inputs as the form presents them to a kernel.
#[derive(Clone)]
pub(super) struct Problem {
    pub inputs: Vec<Option<Array>>,
    /// A bit for each input that is host-valued.
    pub host_valued: u64,
    /// The node's, of which a kernel sees those that its form lists.
    pub attributes: Vec<(String, Attribute)>,
    /// The output's dtype, if an attribute chooses it.
    pub result: Option<DType>,
    pub spoiler: Option<Spoiler>,
    /// Whether it adds up small integers, which round in no order and no float type.
    pub is_exact: bool,
}

/// Values that take an input's place once the outputs' shapes are known, and have no right answer.
#[derive(Clone)]
pub(super) struct Spoiler {
    pub input: usize,
    pub values: Array,
    /// The `PLUGBAY_FAULT_` value that they call for. With none, any outcome in bounds will do.
    pub fault: Option<u32>,
    /// What is wrong with them, in words.
    pub flaw: String,
}

impl Problem {
    pub fn new(inputs: impl IntoIterator<Item = Array>) -> Self {
        Self::with_optional(inputs.into_iter().map(Some))
    }

    pub fn with_optional(inputs: impl IntoIterator<Item = Option<Array>>) -> Self {
        let mut inputs: Vec<_> = inputs.into_iter().collect();
        while inputs.pop_if(|last| last.is_none()).is_some() {}
        Self {
            inputs,
            host_valued: 0,
            attributes: Vec::new(),
            result: None,
            spoiler: None,
            is_exact: false,
        }
    }

    pub fn attribute(mut self, name: &str, value: impl Into<Attribute>) -> Self {
        self.attributes.push((name.into(), value.into()));
        self
    }

    pub fn host_valued(self, host_valued: u64) -> Self {
        Self { host_valued, ..self }
    }

    pub fn spoilt(self, input: usize, values: Array, fault: Option<u32>, flaw: &str) -> Self {
        Self { spoiler: Some(Spoiler { input, values, fault, flaw: flaw.into() }), ..self }
    }

    pub fn is_host_valued(&self, input: usize) -> bool {
        self.host_valued.unbounded_shr(input as u32) & 1 == 1
    }

    /// An input that the form requires.
    pub fn input(&self, index: usize) -> &Array {
        self.inputs[index].as_ref().expect("the form requires this input")
    }

    pub fn named_attributes(&self) -> Vec<(&str, Attribute)> {
        self.attributes.iter().map(|(name, value)| (name.as_str(), value.clone())).collect()
    }
}

/// A set of problems that every form has, though it may be empty.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Set {
    /// Ordinary values, in shapes on both sides of the widths of vectors and work groups.
    Ordinary,
    /// Enough elements to be split between threads or to need a second pass.
    Large,
    /// An input is empty, and an output is not.
    Empty,
    /// NaN, infinities, ties, and the ends of each type's range.
    Edges,
    /// Exact zeros, small integers and lone huge values, which expose a faster algorithm.
    Uneven,
    /// Data that the kernel must report.
    Bad,
}

/// Makes seeded arrays of one dtype.
pub(super) struct Maker {
    pub dtype: DType,
    random: RefCell<fastrand::Rng>,
}

impl Maker {
    pub fn new(dtype: DType, seed: u64) -> Self {
        Self { dtype, random: fastrand::Rng::with_seed(seed).into() }
    }

    /// A maker of another dtype.
    pub fn of(&self, dtype: DType) -> Self {
        Self::new(dtype, self.random.borrow_mut().u64(..))
    }

    /// Maps numbers that are spread evenly from 0 to 1.
    pub fn map(&self, shape: &[i64], value: impl Fn(f64) -> f64) -> Array {
        let mut random = self.random.borrow_mut();
        from_floats(self.dtype, shape, std::iter::repeat_with(|| value(random.f64())))
    }

    /// From `low` up to `high`.
    pub fn between(&self, shape: &[i64], low: f64, high: f64) -> Array {
        self.map(shape, |unit| low + unit * (high - low))
    }

    /// Values of both signs, if the type has them, and of no special interest.
    pub fn ordinary(&self, shape: &[i64]) -> Array {
        match self.dtype {
            DType::BOOL => self.between(shape, 0.0, 2.0),
            dtype if dtype.is_float() => self.between(shape, -3.0, 3.0),
            dtype if is_signed(dtype) => self.between(shape, -100.0, 100.0),
            _ => self.between(shape, 0.0, 200.0),
        }
    }

    /// Each element is one of `choices`, leaving out those that are negative if the type cannot be.
    pub fn among(&self, shape: &[i64], choices: &[f64]) -> Array {
        let fits = |value: &f64| {
            (is_signed(self.dtype) || *value >= 0.0) && (self.dtype != DType::BOOL || *value <= 1.0)
        };
        let choices: Vec<_> = choices.iter().copied().filter(fits).collect();
        self.map(shape, |unit| choices[(unit * choices.len() as f64) as usize])
    }

    /// Any bits at all; for bool, 0 or 1.
    pub fn bits(&self, shape: &[i64]) -> Array {
        let mut random = self.random.borrow_mut();
        let mask = if self.dtype == DType::BOOL { 1 } else { -1 };
        from_integers(self.dtype, shape, std::iter::repeat_with(|| random.i128(..) & mask))
    }

    /// `values`, over and over.
    pub fn cycle(&self, shape: &[i64], values: &[f64]) -> Array {
        from_floats(self.dtype, shape, values.iter().copied().cycle())
    }
}
