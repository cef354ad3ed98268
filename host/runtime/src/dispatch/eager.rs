//! Running one op now. It is routed as a model's node is, and the route is cached by the op, its
//! attributes, and its inputs' dtypes and ranks.

use std::sync::Arc;

use super::binding::Binding;
use super::datum::{Data, Sources};
use super::route::find_kernel;
use super::route_cache::{CopyKernel, Entry, Key, short_length};
use super::{Datum, Device, Route, Runner, Source, Tensor, assemble};
use crate::ops::{self, Builder, Facts, Op, Operand, Role, Site, Type};
use crate::tensor::shape::{Dims, MAX_RANK, UNKNOWN};
use crate::{Array, Attribute, DType, Error, Result};

impl Device {
    /// Runs an op that has one output, as ONNX's newest opset defines it. `op` is a name such as
    /// `Add`, or `com.example.Foo` in another domain. Inputs on other devices are copied here.
    ///
    /// If the device has no kernel, the op runs as other ops or, failing that, on the CPU, which
    /// [`fallbacks`](Self::fallbacks) counts.
    pub fn call(
        &self,
        op: &str,
        inputs: &[&Tensor],
        attributes: &[(&str, Attribute)],
    ) -> Result<Tensor> {
        let tensors = inputs.iter().map(|&tensor| Some(tensor));
        let entry = self.entry(op, tensors.clone(), attributes, 1)?;
        if let Some(binding) = entry.dense.as_ref().filter(|binding| binding.takes_dense(inputs)) {
            return binding
                .run_dense(inputs)
                .map(|view| self.tensor(view))
                .map_err(|error| error.context(op));
        }
        self.finish(self.run_entry(&entry, tensors)?.swap_remove(0))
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
        let tensors = inputs.iter().copied();
        let data =
            self.run_entry(&*self.entry(op, tensors.clone(), attributes, outputs)?, tensors)?;
        data.into_iter().take(outputs).map(|datum| self.finish(datum)).collect()
    }

    #[inline]
    pub(crate) fn finish(&self, datum: Datum) -> Result<Tensor> {
        Ok(self.tensor(match datum {
            Datum::View(view) => view,
            other => Runner::new(self).send(other.source(), self)?,
        }))
    }

    /// The route of a call by name.
    #[inline]
    fn entry<'a>(
        &self,
        name: &str,
        tensors: impl Iterator<Item = Option<&'a Tensor>> + Clone,
        attributes: &[(&str, Attribute)],
        outputs: usize,
    ) -> Result<Arc<Entry>> {
        let inputs = tensors.map(|tensor| tensor.map(|tensor| Source::View(&tensor.view)));
        let mut key = Key::default();
        key.start(self, false, name, outputs, inputs.clone());
        for (name, value) in attributes {
            key.bytes(name.as_bytes());
            key.attribute(value);
        }
        if let Some(entry) = self.routes().ops.get(key.words()) {
            return Ok(entry);
        }
        let op = ops::find_named(self.registry(), name)
            .and_then(|found| Op::new(found, attributes, outputs));
        self.add_route(&key, op.map_err(|error| error.context(name))?, &inputs.collect::<Sources>())
    }

    #[inline(never)]
    fn run_entry<'a>(
        &self,
        entry: &Entry,
        tensors: impl Iterator<Item = Option<&'a Tensor>> + Clone,
    ) -> Result<Data> {
        let runner = Runner::new(self);
        let data = if tensors.clone().flatten().all(|tensor| tensor.view.is_on(self.queue())) {
            let inputs = tensors.map(|tensor| tensor.map(|tensor| Source::View(&tensor.view)));
            runner.follow(entry, &inputs.collect::<Sources>())
        } else {
            self.follow_from_elsewhere(&runner, entry, tensors)
        };
        if let Some(reason) = runner.fallback.take() {
            tracing::debug!("{} ran on the CPU: {reason}", entry.op);
            self.count_fallback();
        }
        data
    }

    #[cold]
    fn follow_from_elsewhere<'a>(
        &self,
        runner: &Runner<'_>,
        entry: &Entry,
        tensors: impl Iterator<Item = Option<&'a Tensor>>,
    ) -> Result<Data> {
        let bring = |index, tensor: &Tensor| match entry.op.definition.role(index) {
            Role::Host => tensor.to_array().map(Datum::Array),
            _ => tensor.to(self).map(|moved| Datum::View(moved.view)),
        };
        let moved = tensors
            .enumerate()
            .map(|(index, tensor)| tensor.map(|tensor| bring(index, tensor)).transpose());
        let moved = moved.collect::<Result<Vec<_>>>()?;
        runner.follow(
            entry,
            &moved.iter().map(|datum| datum.as_ref().map(Datum::source)).collect::<Sources>(),
        )
    }

    #[cold]
    fn add_route(&self, key: &Key, op: Op, inputs: &[Option<Source<'_>>]) -> Result<Arc<Entry>> {
        let fold = |op: &Op, inputs: &[Option<&Array>]| self.fold(op, inputs);
        let mut builder = Builder::new(&fold);
        let mut values = Vec::new();
        for (index, input) in inputs.iter().enumerate() {
            values.push(input.map(Source::operand).map(|Operand { dtype, shape, .. }| {
                let size = if op.definition.role(index) == Role::Host {
                    short_length(shape)
                } else {
                    UNKNOWN
                };
                builder.input(Facts {
                    ty: Some(Type { dtype, shape: Dims::from_elem(size, shape.len()) }),
                    ..Facts::default()
                })
            }));
        }
        let outputs = builder.apply(op.clone(), &values).map_err(|error| error.context(&op))?;
        let mut program = builder.program;
        if outputs.iter().any(|&output| program.facts(output).container.is_some()) {
            let message = format!("{op}: only a model can hold a sequence or an optional value");
            return Err(Error::unimplemented(message));
        }
        program.outputs = outputs.into_vec();
        program.prune();
        let (routine, decisions) = assemble(self, program, false, &|_| op.to_string())?;
        // All ranks are known here, unless a list of sizes or axes is longer than any rank.
        if matches!(&decisions[..], [only] if only.route == Route::Deferred) {
            return Err(Error::invalid(format!(
                "{op}: was given more than {MAX_RANK} sizes or axes, the most that a tensor has"
            )));
        }
        let dense = routine
            .sole_step(inputs.len())
            .and_then(|step| step.binding())
            .filter(|binding| binding.is_elementwise())
            .cloned();
        let fallback = decisions.into_iter().find_map(|decision| decision.reason);
        Ok(self
            .routes()
            .ops
            .insert(key.words().into(), Arc::new(Entry { op, routine, dense, fallback })))
    }

    /// Computes an op on constants, on the CPU.
    pub(crate) fn fold(&self, op: &Op, inputs: &[Option<&Array>]) -> Result<Vec<Array>> {
        self.fold_later(op, inputs)?.map_or_else(|| self.fold_now(op, inputs), |it| Ok(vec![it]))
    }

    pub(super) fn fold_now(&self, op: &Op, inputs: &[Option<&Array>]) -> Result<Vec<Array>> {
        let runner = Runner::new(self.cpu());
        let outputs = runner
            .apply(op, &inputs.iter().map(|input| input.map(Source::Array)).collect::<Sources>())?;
        outputs.iter().map(|datum| runner.to_array(datum.source())).collect()
    }

    /// The kernel that copies elements of this size and rank, and the dtype that it knows them as.
    pub(super) fn copy_kernel(&self, dtype: DType, rank: usize) -> Result<Option<CopyKernel>> {
        let key = (self.registry().revision(), dtype.size(), rank);
        if let Some(found) = self.routes().copies.get(&key) {
            return Ok(found);
        }
        let op = Op::new::<&str>(ops::builtin("plugbay.Copy"), &[], 1)?;
        // A kernel for bool may turn every value that is not 0 into 1.
        for &dtype in
            DType::ALL.iter().filter(|other| other.size() == dtype.size() && **other != DType::BOOL)
        {
            let ty = [Type { dtype, shape: Dims::from_elem(UNKNOWN, rank) }];
            if let Ok(callee) =
                find_kernel(self, &Site { op: &op, inputs: &[Some(Operand::of(&ty[0]))] }, &ty)?
            {
                let binding = Binding::new(
                    callee,
                    &Runner::new(self),
                    "Copy",
                    &[Some(Source::Described(&ty[0]))],
                    &ty,
                )?;
                return Ok(self.routes().copies.insert(key, Some((Arc::new(binding), dtype))));
            }
        }
        Ok(self.routes().copies.insert(key, None))
    }
}

impl Runner<'_> {
    /// Routes an op for these inputs, and runs it.
    pub(super) fn apply(&self, op: &Op, inputs: &[Option<Source<'_>>]) -> Result<Data> {
        let mut key = Key::default();
        key.start(self.device, true, &op.definition.name, op.outputs, inputs.iter().copied());
        key.bytes(op.definition.domain.as_bytes());
        // The entry keeps a custom op alive, so its address is not reused while the key is there.
        key.word(
            op.definition.custom.as_ref().map_or(0, |custom| Arc::as_ptr(custom).addr() as u64),
        );
        key.word(op.definition.control.as_ref().map_or(0, |own| Arc::as_ptr(own).addr() as u64));
        for value in &op.attributes {
            key.attribute(value.as_ref().unwrap_or(&Attribute::Other("absent")));
        }
        let cached = self.device.routes().ops.get(key.words());
        self.follow(
            &*cached.map_or_else(|| self.device.add_route(&key, op.clone(), inputs), Ok)?,
            inputs,
        )
    }

    #[inline]
    fn follow(&self, entry: &Entry, inputs: &[Option<Source<'_>>]) -> Result<Data> {
        if let Some(reason) = &entry.fallback {
            self.fall_back(reason.clone())?;
        }
        if let Some(step) = entry.routine.sole_step(inputs.len()) {
            return step.run(self, inputs, 0).map_err(|error| error.context(&step.label));
        }
        let outcome = entry.routine.run(
            self.device,
            inputs.iter().flatten().map(|source| source.to_datum()),
            None,
            self.strict,
        )?;
        outcome.fallbacks.into_iter().try_for_each(|(_, reason)| self.fall_back(reason))?;
        Ok(outcome.outputs)
    }
}
