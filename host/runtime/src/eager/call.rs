//! Running one op now. It is routed as a model's node is, and the route is cached by the op, its
//! attributes, and its inputs' dtypes and ranks.

use std::sync::Arc;

use smallvec::SmallVec;

use super::route_cache::{Compiled, Entry, Key, Routes, ShortKey, short_length};
use super::tensor::Body;
use super::{Device, Operation, Origin, Scope, Tensor, Tensors};
use crate::executor::{Use, compile};
use crate::kernels::{
    Data, Datum, Dispatcher, OpContext, Route, Source, Sources, Target, widen_runs,
};
use crate::ops::{self, Builder, Facts, Op, Operand, Role, Type};
use crate::tensor::View;
use crate::tensor::shape::{Dims, MAX_RANK, UNKNOWN};
use crate::{Array, Attribute, DType, Error, Result};

impl Device {
    /// Runs an op that has one output, as ONNX's newest opset defines it. `op` is a name such as
    /// `Add`, or `com.example.Foo` in another domain. Inputs on other devices are copied here, as
    /// the [`Placement`](crate::Placement) policy allows.
    ///
    /// If the device has no kernel, the op runs as other ops or, failing that, on the CPU, which
    /// [`fallbacks`](Self::fallbacks) counts.
    pub fn call(
        &self,
        op: &str,
        inputs: &[&Tensor],
        attributes: &[(&str, Attribute)],
    ) -> Result<Tensor> {
        let short = ShortKey::of(self, op, inputs).filter(|_| attributes.is_empty());
        let Some(entry) = short.and_then(|key| self.routes().pinned(key)) else {
            return self.call_unpinned(op, inputs, attributes, short);
        };
        if !Scope::is_intercepted()
            && let Some(outcome) = self.try_dense(entry, inputs.iter().map(|&input| Some(input)))
        {
            return outcome;
        }
        let pair = [inputs.first().copied(), inputs.get(1).copied()];
        Ok(self.dispatch(entry, &pair[..inputs.len()])?.swap_remove(0))
    }

    #[inline(never)]
    fn call_unpinned(
        &self,
        op: &str,
        inputs: &[&Tensor],
        attributes: &[(&str, Attribute)],
        short: Option<ShortKey>,
    ) -> Result<Tensor> {
        let inputs: SmallVec<[_; 4]> = inputs.iter().map(|&input| Some(input)).collect();
        let entry = self.entry(op, &inputs, attributes, 1)?;
        short.into_iter().for_each(|key| self.routes().pin(key, &entry));
        Ok(self.dispatch(&entry, &inputs)?.swap_remove(0))
    }

    /// As [`call`](Self::call), with `None` for an optional input that is left out, and any number
    /// of outputs.
    pub fn call_many(
        &self,
        op: &str,
        inputs: &[Option<&Tensor>],
        attributes: &[(&str, Attribute)],
        outputs: usize,
    ) -> Result<Vec<Tensor>> {
        let entry = self.entry(op, inputs, attributes, outputs)?;
        Ok(self.dispatch(&entry, inputs)?.into_iter().take(outputs).collect())
    }

    /// A scalar constant here.
    pub(crate) fn number(&self, dtype: DType, value: f64) -> Result<Tensor> {
        let scope = Scope::current();
        if scope.traces() {
            return scope.constant(self, &Array::number(dtype, value)?);
        }
        if self.is_wrapper() {
            return self.broadcast(|member| member.number(dtype, value));
        }
        let (numbers, key) = (&self.routes().numbers, (dtype, value.to_bits()));
        Ok(self.tensor(match numbers.get(&key) {
            Some(view) => view,
            None => {
                numbers.insert(key, View::from_array(self.queue(), &Array::number(dtype, value)?)?)
            }
        }))
    }

    #[inline]
    pub(crate) fn finish(&self, datum: Datum) -> Result<Tensor> {
        Ok(self.tensor(match datum {
            Datum::View(view) => view,
            other => self.context().send(other.source(), self.target())?,
        }))
    }

    /// The route of a call by name.
    fn entry(
        &self,
        name: &str,
        inputs: &[Option<&Tensor>],
        attributes: &[(&str, Attribute)],
        outputs: usize,
    ) -> Result<Arc<Entry>> {
        let mut key = Key::default();
        key.start(
            self.target(),
            false,
            name,
            outputs,
            inputs.iter().map(|input| input.map(Tensor::operand)),
        );
        for (name, value) in attributes {
            key.bytes(name.as_bytes());
            key.attribute(value);
        }
        self.routes().entry(&key, || {
            (ops::find_named(self.registry(), name))
                .and_then(|found| Op::as_typed(found, attributes, outputs))
                .map_err(|error| error.context(name))
        })
    }

    #[inline(never)]
    fn dispatch(&self, entry: &Entry, inputs: &[Option<&Tensor>]) -> Result<Tensors> {
        Scope::current().place(&Operation {
            device: self,
            inputs,
            origin: Origin::default(),
            entry,
        })
    }

    /// Runs an elementwise op the short way, if its inputs allow.
    #[inline(always)]
    fn try_dense<'a>(
        &self,
        entry: &Entry,
        inputs: impl Iterator<Item = Option<&'a Tensor>>,
    ) -> Option<Result<Tensor>> {
        let binding = entry.compiled.get()?.dense.as_ref()?;
        let outcome = binding.run_dense(
            inputs.map(|input| input?.view()),
            #[inline(always)]
            |queue, size| self.routes().spare.take(queue, size),
            #[inline(always)]
            |dtype, like, storage| match like.rebaser() {
                Some(layout) => Tensor::made(
                    self,
                    #[inline(always)]
                    || Body::Concrete(View { dtype, layout: layout(), storage }),
                ),
                None => self.tensor(View { dtype, layout: like.rebased(), storage }),
            },
            Tensor::view,
        )?;
        Some(outcome.map_err(|error| error.context(&entry.op)))
    }

    /// Inputs that are elsewhere are host-valued, or come from a wrapper's own code.
    #[inline(never)]
    fn run_entry(&self, entry: &Entry, inputs: &[Option<&Tensor>]) -> Result<Tensors> {
        let is_here = |tensor: &Tensor| tensor.view().is_some_and(|view| view.is_on(self.queue()));
        let mut fetched = SmallVec::<[_; 1]>::new();
        let mut sources = Sources::new();
        for (index, input) in inputs.iter().enumerate() {
            if let Some(tensor) = input.filter(|tensor| !is_here(tensor)) {
                if entry.op.definition.role(index) != Role::Host {
                    return Err(tensor.unreadable().context(&entry.op));
                }
                fetched.push((index, tensor.to_array().map_err(|error| error.context(&entry.op))?));
            }
            sources.push(input.and_then(Tensor::view).map(Source::View));
        }
        fetched.iter().for_each(|(index, array)| sources[*index] = Some(Source::Array(array)));
        let context = self.context();
        let data = entry.run(&context, &sources);
        if let Some(reason) = context.fallback.take() {
            tracing::debug!(target: "plugbay::fallback", "{} ran on the CPU: {reason}", entry.op);
            self.count_fallback();
        }
        let mut outputs = Tensors::new();
        for datum in data?.into_iter().take(entry.op.outputs) {
            outputs.push(self.finish(datum)?);
        }
        Ok(outputs)
    }
}

impl Operation<'_> {
    /// Runs it on its device, below every tape.
    #[inline]
    pub(super) fn execute(&self) -> Result<Tensors> {
        if self.device.is_wrapper() {
            return self.execute_wrapped();
        }
        match self.device.try_dense(self.entry, self.inputs.iter().copied()) {
            Some(outcome) => outcome.map(|output| SmallVec::from_buf([output])),
            None => self.device.run_entry(self.entry, self.inputs),
        }
    }
}

impl Scope {
    /// Runs an op that is already checked, through these interceptors.
    pub(crate) fn apply(
        &self,
        device: &Device,
        op: &Op,
        inputs: &[Option<&Tensor>],
        origin: Origin<'_>,
    ) -> Result<Tensors> {
        let mut key = Key::default();
        key.of_op(device.target(), op, inputs.iter().map(|input| input.map(Tensor::operand)));
        let entry = device.routes().entry(&key, || Ok(op.clone()))?;
        self.place(&Operation { device, inputs, origin, entry: &entry })
    }
}

impl Dispatcher for Routes {
    fn apply(
        &self,
        context: &OpContext<'_>,
        op: &Op,
        inputs: &[Option<Source<'_>>],
    ) -> Result<Data> {
        let mut key = Key::default();
        key.of_op(context.device, op, inputs.iter().map(|input| input.map(Source::operand)));
        self.entry(&key, || Ok(op.clone()))?.run(context, inputs)
    }
}

impl Entry {
    #[inline]
    fn run(&self, context: &OpContext<'_>, inputs: &[Option<Source<'_>>]) -> Result<Data> {
        // It is compiled with no lock held. If another thread was quicker, this one's is dropped.
        if self.compiled.get().is_none() {
            _ = self.compiled.set(compile_op(context.device, &self.op, inputs)?);
        }
        let compiled = self.compiled.get().expect("it was just set");
        if let Some(reason) = &compiled.fallback {
            context.fall_back(reason.clone())?;
        }
        compiled.executable.apply(context, inputs)
    }
}

#[cold]
fn compile_op(device: &Target, op: &Op, inputs: &[Option<Source<'_>>]) -> Result<Compiled> {
    let fold = |op: &Op, inputs: &[Option<&Array>]| device.fold(op, inputs);
    let mut builder = Builder::new(&fold);
    let mut values = Vec::new();
    for (index, input) in inputs.iter().enumerate() {
        values.push(input.map(Source::operand).map(|Operand { dtype, shape, .. }| {
            let size =
                if op.definition.role(index) == Role::Host { short_length(shape) } else { UNKNOWN };
            builder.input(Facts {
                ty: Some(Type { dtype, shape: Dims::from_elem(size, shape.len()) }),
                ..Facts::default()
            })
        }));
    }
    let outputs = builder.apply(op.clone(), &values).map_err(|error| error.context(op))?;
    let mut program = builder.program;
    if outputs.iter().any(|&output| program.facts(output).container.is_some()) {
        let message = format!("{op}: only a model can hold a sequence or an optional value");
        return Err(Error::unimplemented(message));
    }
    program.outputs = outputs.into_vec();
    program.prune();
    if program.nodes.len() > 1 {
        widen_runs(&mut program, device)?;
    }
    let (executable, decisions) = compile(device, program, Use::Op, false, &|_| op.to_string())?;
    // All ranks are known here, unless a list of sizes or axes is longer than any rank.
    if matches!(&decisions[..], [only] if only.route == Route::Deferred) {
        return Err(Error::invalid(format!(
            "{op}: was given more than {MAX_RANK} sizes or axes, the most that a tensor has"
        )));
    }
    let dense =
        executable.sole_kernel(inputs.len()).filter(|binding| binding.is_elementwise()).cloned();
    let fallback = decisions.into_iter().find_map(|decision| decision.reason);
    Ok(Compiled { executable, dense, fallback })
}
