//! The parts of a rewrite that follow from sizes, which may not be known until the op runs.
//!
//! Each is a private op that needs no kernel: a reshape, a view, a splice, or a table that the
//! host computes. Its rule is ordinary code over a [`Site`], so it checks the inputs as soon as
//! their sizes are known, and keeps whichever sizes are known before that.

use std::sync::Arc;

use super::definition::{Infer, Layouts, Parameter, Presence, Splice, data};
use super::program::{gives, required};
use super::{Action, Builder, Definition, Op, Role, Site, Type, Types, Value, Values, builtin};
use crate::ir::is_private;
use crate::tensor::Layout;
use crate::tensor::shape::{self, Dims, Shown};
use crate::{Array, Attribute, Code, Element, Error, Result};

/// A part of one use of an op.
///
/// Its site has that op's attributes. Its inputs have the roles of that op's, and any further ones
/// are data. A reshape or a view is of input 0, and reads only the shapes of the other data.
pub(super) struct PrivateOp<'a, 'b> {
    builder: &'a mut Builder<'b>,
    parent: &'a Op,
    /// Routes are cached by name, so no two parts of an op share one.
    name: &'a str,
    inputs: Vec<Option<Value>>,
    numbers: Vec<i64>,
}

/// An axis of a value.
pub(super) type Axis = (Value, usize);

impl<'b> Builder<'b> {
    pub(super) fn private_op<'a>(
        &'a mut self,
        parent: &'a Op,
        name: &'a str,
        inputs: &[Option<Value>],
    ) -> PrivateOp<'a, 'b> {
        PrivateOp { builder: self, parent, name, inputs: inputs.into(), numbers: Vec::new() }
    }

    /// Reshapes `x` so that each size is the product of those of a group of axes.
    pub(super) fn regroup(&mut self, x: Value, groups: &[Vec<Axis>]) -> Result<Value> {
        let (mut inputs, mut numbers) = (vec![Some(x)], Vec::new());
        for group in groups {
            numbers.push(group.len());
            for &(value, axis) in group {
                let known = inputs.iter().position(|&input| input == Some(value));
                numbers.extend([known.unwrap_or(inputs.len()), axis]);
                inputs.extend(known.is_none().then_some(Some(value)));
            }
        }
        let parent = Op::new::<&str>(builtin("Identity"), &[], 1)?;
        self.private_op(&parent, "regroup", &inputs).given(numbers).reshape(|site| {
            let (mut sizes, mut rest) = (Dims::new(), site.numbers());
            while let Some((&count, after)) = rest.split_first() {
                let group;
                (group, rest) = after.split_at(2 * count as usize);
                let size = |at: &[i64]| site.input(at[0] as usize).shape[at[1] as usize];
                sizes.push(shape::product(&group.chunks(2).map(size).collect::<Dims>()));
            }
            site.reshaped(&sizes)
        })
    }

    /// Merges runs of `x`'s axes, of these lengths. A run of none is an axis of size 1.
    pub(super) fn merge(&mut self, x: Value, runs: &[usize]) -> Result<Value> {
        let mut axes = (0..).map(|axis| (x, axis));
        let groups: Vec<_> = runs.iter().map(|&run| axes.by_ref().take(run).collect()).collect();
        self.regroup(x, &groups)
    }

    /// `x` in the shape of `like`.
    pub(super) fn shaped_as(&mut self, x: Value, like: Value) -> Result<Value> {
        let groups: Vec<_> = (0..self.rank_of(like)?).map(|axis| vec![(like, axis)]).collect();
        self.regroup(x, &groups)
    }
}

impl PrivateOp<'_, '_> {
    /// Makes `x` input 0, and moves the one that was there to just after the op's last.
    pub(super) fn of(mut self, x: Value) -> Self {
        let first = self.inputs[0].replace(x);
        self.inputs.resize(self.parent.definition.inputs.len(), None);
        self.inputs.push(first);
        self
    }

    /// Sets what [`Site::numbers`] gives.
    pub(super) fn given(self, numbers: impl IntoIterator<Item = usize>) -> Self {
        Self { numbers: numbers.into_iter().map(|number| number as i64).collect(), ..self }
    }

    fn op(&self, infer: Infer, action: Action) -> Op {
        let parent = &self.parent.definition;
        let parameter = |index| parent.inputs.get(index).cloned().unwrap_or_else(|| data("data"));
        let count = self.inputs.len().max(parent.inputs.len());
        let inputs: Vec<_> = (0..count).map(parameter).map(Parameter::optional).collect();
        let name = format!("{}/{}", parent.name, self.name);
        let definition = parent
            .attributes
            .iter()
            .fold(Definition::new(&name, 0, inputs, infer, action), |definition, spec| {
                definition.with(&spec.name, spec.presence, spec.example.clone())
            });
        let numbers = Attribute::Ints(self.numbers.clone());
        let definition = Arc::new(definition.with("numbers", Presence::Required, numbers.clone()));
        let mut op = self.parent.clone();
        (op.definition, op.outputs) = (definition, 1);
        op.attributes.push(Some(numbers));
        op
    }

    fn add(self, op: Op) -> Result<Value> {
        Ok(self.builder.apply(op, &self.inputs)?[0])
    }

    /// Input 0 in the shape that `infer` gives, by way of [`Site::reshaped`] or [`Site::unchanged`].
    pub(super) fn reshape(self, infer: Infer) -> Result<Value> {
        let op = self.op(infer, Action::Reshape);
        let settled = |site: &Site<'_>| site.is_settled().then(|| infer(site)).transpose();
        let types = self.builder.inspect(&op, &self.inputs, settled)?.unwrap_or_default();
        let (Some(x), Some(ty)) = (self.inputs[0], types.first()) else { return self.add(op) };
        if self.builder.ty(x)? == ty {
            return Ok(x);
        }
        let sizes = self.builder.ints(ty.shape.to_vec());
        self.builder.call_with("Reshape", &[x, sizes], &[("allowzero", 1.into())])
    }

    /// A strided view of input 0.
    pub(super) fn view(
        self,
        infer: Infer,
        layout: fn(&Site<'_>, &Layout, &[Type]) -> Result<Layouts>,
    ) -> Result<Value> {
        let op = self.op(infer, Action::View(layout));
        self.add(op)
    }

    /// Input 0, a cache, with input 1 written into it where `place` says.
    pub(super) fn splice(
        self,
        infer: Infer,
        place: fn(&Site<'_>, &Layout) -> Result<Splice>,
    ) -> Result<Value> {
        let op = self.op(infer, Action::Splice(place));
        self.add(op)
    }

    /// An array that the host computes from shapes and host-valued inputs. `compute` gives `None`
    /// until it knows enough.
    pub(super) fn table(
        self,
        infer: Infer,
        compute: fn(&Site<'_>) -> Result<Option<Array>>,
    ) -> Result<Value> {
        let op = self.op(infer, Action::Describe(compute));
        self.add(op)
    }
}

impl Op {
    /// Whether it is a private op that only gives its input another shape.
    pub(crate) fn is_private_reshape(&self) -> bool {
        let definition = &self.definition;
        matches!(definition.action, Action::Reshape)
            && is_private(&definition.domain, &definition.name)
    }
}

/// Writes a private reshape in ONNX's ops, unless its rule has yet to check some size.
pub(crate) fn as_reshape(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let only_reshapes = op.definition.name == "Identity/regroup";
    let infer = |site: &Site<'_>| {
        (only_reshapes || site.is_settled()).then(|| (op.definition.infer)(site)).transpose()
    };
    let (x, types) = (required::<1>(inputs)[0], b.inspect(op, inputs, infer)?);
    let Some([ty]) = types.as_deref() else { return Ok(None) };
    let unknown = ty.shape.iter().filter(|&&size| size == shape::UNKNOWN).count();
    let sizes = if unknown == 0 || unknown == 1 && !ty.shape.contains(&0) {
        b.ints(ty.shape.to_vec())
    } else if only_reshapes {
        let (mut sizes, mut rest) = (Vec::new(), op.ints("numbers").unwrap_or_default());
        while let Some((&count, after)) = rest.split_first() {
            let (group, mut size);
            ((group, rest), size) = (after.split_at(2 * count as usize), None);
            for at in group.chunks(2) {
                let whole = b.call("Shape", &[inputs[at[0] as usize].expect("it was given")])?;
                let axis = b.ints([at[1]]);
                let own = b.call("Gather", &[whole, axis])?;
                size = Some(size.map_or(Ok(own), |size| b.call("Mul", &[size, own]))?);
            }
            sizes.push(size.unwrap_or_else(|| b.ints([1])));
        }
        b.call_with("Concat", &sizes, &[("axis", 0.into())])?
    } else {
        return Ok(None);
    };
    // ONNX does not let a size of -1 stand beside `allowzero`, which changes nothing there.
    let is_literal = b.program.facts(sizes).constant.is_none() || unknown == 0;
    gives(b.call_with("Reshape", &[x, sizes], &[("allowzero", i64::from(is_literal).into())]))
}

impl<'a> Site<'a> {
    /// What the private op was [`given`](PrivateOp::given).
    pub(super) fn numbers(&self) -> &'a [i64] {
        self.op.ints("numbers").unwrap_or_default()
    }

    /// Whether every size and every host-valued input is known.
    pub(super) fn is_settled(&self) -> bool {
        self.inputs.iter().enumerate().all(|(index, input)| {
            input.is_none_or(|input| match self.op.definition.role(index) {
                Role::Host => input.value.is_some(),
                _ => shape::is_known(input.shape),
            })
        })
    }

    /// The type of input 0.
    pub(super) fn unchanged(&self) -> Result<Types> {
        Type::one(self.input(0).dtype, self.input(0).shape)
    }

    /// The type of input 0 under another shape, which must hold as many elements.
    pub(super) fn reshaped(&self, sizes: &[i64]) -> Result<Types> {
        let x = self.input(0);
        match shape::unify(shape::product(x.shape), shape::product(sizes)) {
            Some(_) => Type::one(x.dtype, sizes),
            None => Err(Error::invalid(format!(
                "cannot reshape {} to {}",
                Shown(x.shape),
                Shown(sizes)
            ))),
        }
    }

    /// The type of input 0 with another size along one axis.
    pub(super) fn resized(&self, axis: usize, size: i64) -> Result<Types> {
        let mut types = self.unchanged()?;
        types[0].shape[axis] = size;
        Ok(types)
    }

    /// A host-valued input of one integer, unless it is absent or not known yet.
    pub(super) fn integer(&self, index: usize) -> Result<Option<i64>> {
        let Some(input) = self.optional(index) else { return Ok(None) };
        let single = shape::unify(shape::product(input.shape), 1).is_some();
        if !single || !matches!(input.dtype, crate::DType::I64 | crate::DType::I32) {
            let (name, shape) = (&self.op.definition.inputs[index].name, Shown(input.shape));
            let message = format!("{name} must be a single int64, but is {}{shape}", input.dtype);
            return Err(Error::invalid(message));
        }
        input.value.map(|array| Ok(array.to_indices()?[0])).transpose()
    }

    /// Refuses an input whose shape is not `wanted`.
    pub(super) fn expect_shape(&self, index: usize, wanted: &[i64]) -> Result<()> {
        let actual = self.optional(index).map_or(wanted, |input| input.shape);
        let mut sizes = actual.iter().zip(wanted);
        if actual.len() == wanted.len() && sizes.all(|(&a, &b)| shape::unify(a, b).is_some()) {
            return Ok(());
        }
        let (name, wanted, actual) =
            (&self.op.definition.inputs[index].name, Shown(wanted), Shown(actual));
        Err(Error::invalid(format!("{name} must have the shape {wanted}, but has {actual}")))
    }
}

/// The array whose element at each row-major position is `element` of it, if its shape is known.
pub(super) fn tabulate<T: Element>(
    sizes: &[i64],
    element: impl FnMut(i64) -> T,
) -> Result<Option<Array>> {
    if !shape::is_known(sizes) {
        return Ok(None);
    }
    let (count, mut values) = (shape::byte_size(T::DTYPE, sizes)? / size_of::<T>(), Vec::new());
    values.try_reserve_exact(count).map_err(|_| {
        Error::new(
            Code::ResourceExhausted,
            format!("there is no memory for a table of {count} values"),
        )
    })?;
    values.extend((0..count as i64).map(element));
    Array::new(sizes, values).map(Some)
}
