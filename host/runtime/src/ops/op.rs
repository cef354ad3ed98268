//! An op with its attributes, checked and with their defaults filled in.

use std::fmt;
use std::sync::Arc;

use plugbay_api::kernel::Attribute as AbiAttribute;
use plugbay_api::raw::{PLUGBAY_KERNEL_UNARRANGED, PlugbayAttribute};

use super::definition::Presence;
use super::{Definition, qualified_name};
use crate::ir::Counter;
use crate::{Attribute, Error, Result, spelling};

/// The attributes of ONNX's that it defines for 0 and 1 alone, and whose other values ONNX Runtime
/// refuses, or does not take as 1.
const FLAGS: &[&str] = &[
    "allowzero",
    "center_point_box",
    "exclusive",
    "interleaved",
    "is_causal",
    "keepdims",
    "largest",
    "layout",
    "noop_with_empty_axes",
    "reverse",
    "sorted",
    "spatial",
    "storage_order",
    "training_mode",
];

#[derive(Clone)]
pub(crate) struct Op {
    pub definition: Arc<Definition>,
    /// In the definition's order.
    pub attributes: Vec<Option<Attribute>>,
    /// How many outputs are wanted.
    pub outputs: usize,
    /// Set for a seeded node of a model. Without it, a seed gives the first of its draws.
    pub draws: Option<Counter>,
}

impl Op {
    pub(crate) fn new<N: AsRef<str>>(
        definition: Arc<Definition>,
        given: &[(N, Attribute)],
        outputs: usize,
    ) -> Result<Self> {
        let specs = &definition.attributes;
        let mut attributes: Vec<_> = specs
            .iter()
            .map(|spec| (spec.presence == Presence::Default).then(|| spec.example.clone()))
            .collect();
        for (name, value) in given {
            let name = name.as_ref();
            let Some(index) = specs.iter().position(|spec| spec.name == name) else {
                let hint = spelling::suggest(
                    name,
                    "supported attributes",
                    specs.iter().map(|spec| &spec.name),
                );
                return Err(Error::unimplemented(format!(
                    "the attribute {name:?} is not supported; {hint}"
                )));
            };
            let (expected, actual) = (specs[index].example.kind(), value.kind());
            if expected != actual {
                return Err(Error::invalid(format!(
                    "the attribute {name} must be {expected}, but is {actual}"
                )));
            }
            match value {
                _ if definition.custom.is_some() => {}
                Attribute::Int(value @ (..0 | 2..)) if FLAGS.contains(&name) => {
                    let message = format!("the attribute {name} is {value}, but must be 0 or 1");
                    return Err(Error::invalid(message));
                }
                // Some exporters write this for the default.
                Attribute::String(text) if text.is_empty() && name == "auto_pad" => continue,
                _ => {}
            }
            attributes[index] = Some(value.clone());
        }
        let mut missing = specs.iter().zip(&attributes).filter(|(_, value)| value.is_none());
        if let Some((spec, _)) = missing.find(|(spec, _)| spec.presence == Presence::Required) {
            return Err(Error::invalid(format!("the attribute {} is required", spec.name)));
        }
        if !(1..=definition.outputs).contains(&outputs) {
            let most = definition.outputs;
            return Err(Error::unimplemented(format!(
                "{outputs} outputs were asked for, but it has at least 1 and at most {most} here"
            )));
        }
        // A custom op's kernel always writes every output.
        let outputs = if definition.custom.is_some() { definition.outputs } else { outputs };
        let mut op = Self { definition, attributes, outputs, draws: None };
        op.definition.complete.map_or(Ok(()), |complete| complete(&mut op))?;
        Ok(op)
    }

    /// As [`new`](Self::new), from attributes that a person typed, where 1 may stand for 1.0.
    pub(crate) fn as_typed(
        definition: Arc<Definition>,
        given: &[(&str, Attribute)],
        outputs: usize,
    ) -> Result<Self> {
        let widen = |(name, value): &(&str, Attribute)| {
            let spec = definition.attributes.iter().find(|spec| spec.name == *name);
            match (spec.map(|spec| &spec.example), value) {
                (Some(Attribute::Float(_)), &Attribute::Int(value)) => (value as f64).into(),
                (Some(Attribute::Floats(_)), Attribute::Ints(values)) => {
                    Attribute::Floats(values.iter().map(|&value| value as f64).collect())
                }
                _ => value.clone(),
            }
        };
        let given: Vec<_> = given.iter().map(|pair| (pair.0, widen(pair))).collect();
        Self::new(definition, &given, outputs)
    }

    /// Whether this is the ONNX op of that name.
    pub(crate) fn is(&self, name: &str) -> bool {
        self.definition.name == name && self.definition.domain.is_empty()
    }

    fn position(&self, name: &str) -> usize {
        let position = self.definition.attributes.iter().position(|spec| spec.name == name);
        position.expect("ops ask only for their own attributes")
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Attribute> {
        self.attributes[self.position(name)].as_ref()
    }

    pub(crate) fn set(&mut self, name: &str, value: impl Into<Attribute>) {
        let position = self.position(name);
        self.attributes[position] = Some(value.into());
    }

    /// The attributes that have a value.
    pub(crate) fn named_attributes(&self) -> impl Iterator<Item = (&str, &Attribute)> {
        let names = self.definition.attributes.iter().map(|spec| spec.name.as_str());
        names.zip(&self.attributes).filter_map(|(name, value)| Some((name, value.as_ref()?)))
    }

    /// The fewest attributes that give this op again: none that a default or another one implies.
    pub(crate) fn stated_attributes(&self) -> Vec<(String, Attribute)> {
        let mut stated: Vec<_> =
            self.named_attributes().map(|(name, value)| (name.to_owned(), value.clone())).collect();
        for index in (0..stated.len()).rev() {
            let attribute = stated.remove(index);
            let without = Self::new(Arc::clone(&self.definition), &stated, self.outputs);
            if !without.is_ok_and(|op| op.attributes == self.attributes) {
                stated.insert(index, attribute);
            }
        }
        stated
    }

    /// An integer attribute, or 0 if it is absent.
    pub(crate) fn int(&self, name: &str) -> i64 {
        if let Some(&Attribute::Int(value)) = self.get(name) { value } else { 0 }
    }

    /// A number attribute, or 0 if it is absent.
    pub(crate) fn float(&self, name: &str) -> f64 {
        if let Some(&Attribute::Float(value)) = self.get(name) { value } else { 0.0 }
    }

    pub(crate) fn ints(&self, name: &str) -> Option<&[i64]> {
        if let Some(Attribute::Ints(values)) = self.get(name) { Some(values) } else { None }
    }

    /// A string attribute that must be one of `choices`.
    pub(crate) fn choice(&self, name: &str, choices: &[&'static str]) -> Result<&'static str> {
        let value =
            if let Some(Attribute::String(value)) = self.get(name) { &value[..] } else { &[] };
        choices.iter().copied().find(|choice| choice.as_bytes() == value).ok_or_else(|| {
            Error::invalid(format!(
                "the attribute {name} is \"{}\", but must be one of {choices:?}",
                value.escape_ascii()
            ))
        })
    }

    /// As [`raw_attributes`](Self::raw_attributes), for a kernel with these flags.
    pub(crate) fn raw_attributes_for(&self, flags: u32) -> Vec<PlugbayAttribute> {
        if flags & PLUGBAY_KERNEL_UNARRANGED == 0 {
            return self.raw_attributes();
        }
        let stated = self.stated_attributes();
        (self.named_attributes().filter(|(name, _)| stated.iter().any(|it| it.0 == *name)))
            .map(|(name, value)| value.to_abi().to_raw(name))
            .collect()
    }

    /// The attributes that a plugin sees. They point into `self` and its definition, on the heap.
    pub(crate) fn raw_attributes(&self) -> Vec<PlugbayAttribute> {
        (self.definition.attributes.iter().zip(&self.attributes).filter(|(spec, _)| spec.shown))
            .map(|(spec, value)| {
                value.as_ref().map_or(AbiAttribute::Absent, Attribute::to_abi).to_raw(&spec.name)
            })
            .collect()
    }
}

impl fmt::Display for Op {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&qualified_name(&self.definition.domain, &self.definition.name))
    }
}
