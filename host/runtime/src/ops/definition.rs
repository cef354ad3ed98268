//! The definition of an op.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::part::Part;
use super::{Builder, Control, Numerics, Op, Site, Type, Types, Value, Values};
use crate::plugin::CustomOp;
use crate::tensor::Layout;
use crate::tensor::shape::Dims;
use crate::{Array, Attribute, Error, Result};

/// Checks a site's inputs, and gives its outputs' types; or none, if their rank is not known yet.
pub(crate) type Infer = fn(&Site<'_>) -> Result<Types>;

/// Writes an op in terms of others, or gives `None` to leave this use of it alone.
pub(crate) type Rewrite = fn(&mut Builder<'_>, &Op, &[Option<Value>]) -> Result<Option<Values>>;

/// One layout for each output.
pub(crate) type Layouts = SmallVec<[Layout; 1]>;

pub(crate) struct Definition {
    pub domain: String,
    pub name: String,
    /// The opset from which the op has had this meaning.
    pub form: u32,
    pub inputs: Vec<Parameter>,
    /// The most outputs that a node may ask for.
    pub outputs: usize,
    pub attributes: Vec<AttributeSpec>,
    /// Checks the attributes, and fills in those whose defaults depend on others.
    pub complete: Option<fn(&mut Op) -> Result<()>>,
    /// Applied to a model's node before this opset, where the op meant something else.
    /// Types may be unknown.
    pub upgrade: Option<(i64, Rewrite)>,
    /// Applied first, on every device, to the uses that the form does not cover.
    pub lower: Option<Rewrite>,
    /// Applied for a device that has no kernel.
    pub decompose: Option<Rewrite>,
    pub infer: Infer,
    pub action: Action,
    /// The form fixes the outputs' element type, so kernels need not list it.
    pub fixed_output: bool,
    /// `lower` needs no types, so it is applied even where they are unknown.
    pub untyped: bool,
    pub pure: bool,
    /// What it does to 16-bit floats, unless that follows from its action.
    pub numerics: Option<fn(&Op) -> Numerics>,
    /// The opset that it came with, if that is after [`TRACED_OPSET`](super::TRACED_OPSET).
    pub since: i64,
    /// For a use on inputs of these types, a later opset that it needs, if any.
    pub widened: Option<Widened>,
    pub traced: Traced,
    pub custom: Option<Arc<CustomOp>>,
    /// The bodies of one If or Loop node, which has a definition to itself.
    pub control: Option<Arc<Control>>,
    /// Likewise for a part that a compiler has taken.
    pub part: Option<Part>,
}

/// `None` stands for an input that is left out, or whose type is not known.
pub(crate) type Widened = fn(&Op, &[Option<Type>]) -> Option<i64>;

/// What a trace, and so a saved function, makes of an op.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Traced {
    AsItIs,
    /// It is saved as this op of ONNX's, which takes the same inputs and attributes.
    As(&'static str),
    /// A use that needs a later opset is a short formula of older ops, and is written so.
    LoweredIfLate,
    Lowered,
}

/// How an op is carried out.
#[derive(Clone, Copy)]
pub(crate) enum Action {
    /// By a kernel. The text is the form's documentation: what the kernel gets, and what it writes.
    Kernel(
        Arrange,
        #[cfg_attr(not(test), expect(dead_code, reason = "a test prints it"))] &'static str,
    ),
    /// Input 0's elements, in their order, take the output's shape and dtype.
    Reshape,
    /// Each output is a strided view of input 0, whose layout this gets.
    View(fn(&Site<'_>, &Layout, &[Type]) -> Result<Layouts>),
    /// The inputs are copied end to end along the attribute `axis`.
    Concat,
    /// Along one axis, each batch entry is a run of input 0, a run of input 1, whose layout this
    /// gets, and then zeros. It is a Concat where both are whole.
    Splice(fn(&Site<'_>, &Layout) -> Result<Splice>),
    /// The result depends only on shapes and host-valued inputs. `None` if those are not known yet.
    Describe(fn(&Site<'_>) -> Result<Option<Array>>),
    /// `lower` always rewrites it.
    Composite,
    /// It runs the definition's `control`.
    Control,
    /// The host keeps track of which tensors a sequence or an optional holds.
    Container(Holding),
}

/// Where new elements go in a cache whose first axis is the batch.
pub(crate) struct Splice {
    pub axis: usize,
    /// For each batch entry, what is taken of the cache and of the new elements.
    pub runs: SmallVec<[[Range<i64>; 2]; 1]>,
    /// Input 1, with the cache's axes.
    pub added: Layout,
}

/// What an op does with a sequence or an optional.
#[derive(Clone, Copy)]
pub(crate) enum Holding {
    Construct,
    At,
    Insert,
    Erase,
    Length,
    Split,
    Concat,
    Nothing,
    Has,
    Get,
}

/// How the host presents a node's inputs to a kernel.
#[derive(Clone, Copy)]
pub(crate) enum Arrange {
    AsIs,
    /// The op is elementwise: each input is broadcast to the output's shape.
    Broadcast,
    /// From the site and its output's shape. Ranks must not depend on sizes.
    With(fn(&Site<'_>, &[i64]) -> Result<Arrangement>),
}

pub(crate) struct Arrangement {
    /// Feed `i` is made from input `i`.
    pub inputs: SmallVec<[Feed; 4]>,
    /// The shape under which the kernel sees output 0.
    pub output: Dims,
}

/// One argument of a kernel.
pub(crate) enum Feed {
    /// The input, if it was given, after each of these steps that is present.
    Input { permute: Option<SmallVec<[usize; 4]>>, broadcast: Option<Dims>, reshape: Dims },
    /// A host-valued `int64` vector.
    Ints(Dims),
    /// A host-valued `float64` vector. NaN stands for a value that is not known yet.
    Numbers(Vec<f64>),
}

impl Feed {
    pub(super) fn reshape(shape: &[i64]) -> Self {
        Self::Input { permute: None, broadcast: None, reshape: shape.into() }
    }

    pub(crate) fn broadcast(to: Dims, reshape: &[i64]) -> Self {
        Self::Input { permute: None, broadcast: Some(to), reshape: reshape.into() }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// On the device, with a type that the kernel must list.
    Data,
    /// On the device, with a type that the form fixes.
    Fixed,
    /// Its values are needed on the host.
    Host,
}

/// One input of an op.
#[derive(Clone)]
pub(crate) struct Parameter {
    pub name: String,
    pub role: Role,
    pub optional: bool,
    /// It is the last, and stands for any number of inputs.
    pub variadic: bool,
    /// Before this opset, it was the attribute of the same name.
    pub attribute_before: i64,
    pub meaning: Meaning,
}

/// What an input's floats stand for, where that decides whether they may be rounded to 16 bits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Meaning {
    Values,
    /// Positions or boxes, which need all their digits.
    Coordinates,
    /// The input of a softmax, in which one very negative number is as good as another.
    Logits,
    /// It is added to the op's own logits.
    Mask,
}

pub(super) fn data(name: &str) -> Parameter {
    Parameter {
        name: name.into(),
        role: Role::Data,
        optional: false,
        variadic: false,
        attribute_before: 0,
        meaning: Meaning::Values,
    }
}

pub(super) fn fixed(name: &str) -> Parameter {
    Parameter { role: Role::Fixed, ..data(name) }
}

pub(super) fn host(name: &str) -> Parameter {
    Parameter { role: Role::Host, ..data(name) }
}

impl Parameter {
    pub(super) fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    pub(super) fn variadic(self) -> Self {
        Self { variadic: true, ..self }
    }

    pub(super) fn attribute_before(self, opset: i64) -> Self {
        Self { attribute_before: opset, ..self }
    }

    pub(super) fn meaning(self, meaning: Meaning) -> Self {
        Self { meaning, ..self }
    }
}

pub(crate) struct AttributeSpec {
    pub name: String,
    /// A value of the right kind.
    pub example: Attribute,
    pub presence: Presence,
    /// Kernels see it. The host has acted on the others.
    pub shown: bool,
    /// As the definition's.
    pub since: i64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Presence {
    /// The example is its default.
    Default,
    Optional,
    Required,
}

impl Definition {
    /// An op of ONNX's, or of the domain before the last dot of `name`.
    pub(super) fn new(
        name: &str,
        form: u32,
        inputs: impl Into<Vec<Parameter>>,
        infer: Infer,
        action: Action,
    ) -> Self {
        let (domain, name) = name.rsplit_once('.').unwrap_or(("", name));
        Self {
            domain: domain.into(),
            name: name.into(),
            form,
            inputs: inputs.into(),
            outputs: 1,
            attributes: Vec::new(),
            complete: None,
            upgrade: None,
            lower: None,
            decompose: None,
            infer,
            action,
            fixed_output: false,
            untyped: false,
            pure: true,
            numerics: None,
            since: 0,
            widened: None,
            traced: Traced::AsItIs,
            custom: None,
            control: None,
            part: None,
        }
    }

    /// An op that is always written in terms of others, and so has no form.
    pub(super) fn composite(name: &str, inputs: impl Into<Vec<Parameter>>, lower: Rewrite) -> Self {
        let infer: Infer = |_| Err(Error::unimplemented("this use of the op is not supported"));
        Self::new(name, 0, inputs, infer, Action::Composite).lower(lower)
    }

    pub(super) fn with(
        mut self,
        name: &str,
        presence: Presence,
        example: impl Into<Attribute>,
    ) -> Self {
        self.attributes.push(AttributeSpec {
            name: name.into(),
            example: example.into(),
            presence,
            shown: false,
            since: 0,
        });
        self
    }

    /// Adds an attribute with a default.
    pub(super) fn attribute(self, name: &str, default: impl Into<Attribute>) -> Self {
        self.with(name, Presence::Default, default)
    }

    /// Kernels see the attribute that was added last.
    pub(super) fn shown(mut self) -> Self {
        self.attributes.last_mut().into_iter().for_each(|last| last.shown = true);
        self
    }

    /// An attribute that came with a later opset than the op.
    pub(super) fn attribute_since(mut self, name: &str, opset: i64) -> Self {
        let spec = self.attributes.iter_mut().find(|spec| spec.name == name);
        spec.expect("the attribute has been added").since = opset;
        self
    }

    pub(super) fn since(self, since: i64) -> Self {
        Self { since, ..self }
    }

    pub(super) fn widened(self, widened: Widened) -> Self {
        Self { widened: Some(widened), ..self }
    }

    pub(super) fn traced(self, traced: Traced) -> Self {
        Self { traced, ..self }
    }

    pub(super) fn numerics(self, numerics: fn(&Op) -> Numerics) -> Self {
        Self { numerics: Some(numerics), ..self }
    }

    pub(super) fn outputs(self, outputs: usize) -> Self {
        Self { outputs, ..self }
    }

    pub(super) fn untyped(self) -> Self {
        Self { untyped: true, ..self }
    }

    pub(super) fn fixed_output(self) -> Self {
        Self { fixed_output: true, ..self }
    }

    pub(super) fn complete(self, complete: fn(&mut Op) -> Result<()>) -> Self {
        Self { complete: Some(complete), ..self }
    }

    pub(super) fn upgrade(self, before: i64, rewrite: Rewrite) -> Self {
        Self { upgrade: Some((before, rewrite)), ..self }
    }

    pub(super) fn lower(self, rewrite: Rewrite) -> Self {
        Self { lower: Some(rewrite), ..self }
    }

    pub(super) fn decompose(self, rewrite: Rewrite) -> Self {
        Self { decompose: Some(rewrite), ..self }
    }

    /// What input `index` is to the op.
    #[inline]
    pub(crate) fn role(&self, index: usize) -> Role {
        self.inputs.get(index).or(self.inputs.last()).map_or(Role::Data, |parameter| parameter.role)
    }

    pub(crate) fn meaning(&self, index: usize) -> Meaning {
        self.inputs.get(index).map_or(Meaning::Values, |parameter| parameter.meaning)
    }

    /// Whether the op's result depends on input `index` only through its shape.
    pub(crate) fn reads_only_shape(&self, index: usize) -> bool {
        matches!(self.action, Action::Describe(_)) && self.role(index) != Role::Host
    }

    /// Refuses too many inputs, or a missing one. `given` says which are present.
    pub(crate) fn check_inputs(&self, given: &[bool]) -> Result<()> {
        let variadic = self.inputs.last().is_some_and(|last| last.variadic);
        if given.len() > self.inputs.len() && !variadic {
            return Err(Error::invalid(format!(
                "takes at most {} inputs, but has {}",
                self.inputs.len(),
                given.len()
            )));
        }
        for index in 0..given.len().max(self.inputs.len()) {
            let parameter = &self.inputs[index.min(self.inputs.len() - 1)];
            if !parameter.optional && given.get(index) != Some(&true) {
                return Err(Error::invalid(format!(
                    "input {index} ({}) is missing",
                    parameter.name
                )));
            }
        }
        Ok(())
    }
}
