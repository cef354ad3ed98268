//! Running one op now. It is routed as a model's node is, and the route is cached by the op, its
//! attributes, and its inputs' dtypes and ranks.

use std::hash::Hash;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::RwLock;
use smallvec::SmallVec;

use super::binding::Binding;
use super::datum::{Data, Sources};
use super::route::find_kernel;
use super::{Datum, Device, Routine, Runner, Source, Tensor, assemble};
use crate::ops::{self, Builder, Facts, Op, Operand, Role, Site, Type};
use crate::plugin::PerProcess;
use crate::tensor::shape::{Dims, UNKNOWN};
use crate::{Array, Attribute, DType, Result};

/// A cache with this many routes is emptied. That takes attributes that keep changing.
const MOST_ROUTES: usize = 4096;

/// One stream's cached routes. Keys start with the registry's revision, so a new plugin is seen.
#[derive(Default)]
pub(super) struct Routes {
    ops: Cache<Box<[u8]>, Arc<Entry>>,
    /// By element size and rank.
    copies: Cache<(u64, usize, usize), Option<CopyKernel>>,
}

/// A `Copy` kernel, and the dtype to call it with.
type CopyKernel = (Arc<Binding>, DType);

struct Cache<K, V>(PerProcess<RwLock<HashMap<K, V>>>);

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(PerProcess::default())
    }
}

impl<K: Hash + Eq + Send + Sync, V: Clone + Send + Sync> Cache<K, V> {
    #[inline]
    fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: std::borrow::Borrow<Q>,
    {
        self.0.get().read().get(key).cloned()
    }

    fn insert(&self, key: K, value: V) -> V {
        let mut map = self.0.get().write();
        let evicted = (map.len() >= MOST_ROUTES).then(|| std::mem::take(&mut *map));
        let replaced = map.insert(key, value.clone());
        // Dropping a route can call its plugin, which must not happen under the lock.
        drop(map);
        drop((evicted, replaced));
        value
    }
}

struct Entry {
    op: Op,
    routine: Routine,
    /// Why it falls back, if it does.
    fallback: Option<String>,
}

/// A cache key. Every part states its own length, so that different calls never share one.
#[derive(Default)]
struct Key(SmallVec<[u8; 128]>);

impl Key {
    #[inline]
    fn word(&mut self, value: u64) {
        self.0.extend_from_slice(&value.to_le_bytes());
    }

    #[inline]
    fn bytes(&mut self, bytes: &[u8]) {
        self.word(bytes.len() as u64);
        self.0.extend_from_slice(bytes);
    }

    #[inline]
    fn start(
        &mut self,
        device: &Device,
        tag: u8,
        name: &str,
        outputs: usize,
        inputs: &[Option<Source<'_>>],
    ) {
        self.word(device.registry().revision() << 8 | u64::from(tag));
        self.word((outputs as u64) << 32 | inputs.len() as u64);
        self.bytes(name.as_bytes());
        for input in inputs {
            self.word(input.map(Source::operand).map_or(0, |Operand { dtype, shape, .. }| {
                let dtype = plugbay_api::raw::PlugbayDType::from(dtype);
                u64::from_le_bytes([
                    dtype.code,
                    dtype.bits,
                    shape.len() as u8,
                    short_length(shape) as u8,
                    0,
                    0,
                    0,
                    0,
                ])
            }));
        }
    }

    fn attribute(&mut self, value: &Attribute) {
        self.bytes(value.kind().as_bytes());
        match value {
            Attribute::Int(value) => self.word(*value as u64),
            Attribute::Float(value) => self.word(value.to_bits()),
            Attribute::String(bytes) => self.bytes(bytes),
            Attribute::Ints(values) => self.bytes(bytemuck::cast_slice(values)),
            Attribute::Floats(values) => self.bytes(bytemuck::cast_slice(values)),
            Attribute::Tensor(array) => {
                self.bytes(format!("{array:?}").as_bytes());
                self.bytes(array.bytes());
            }
            // No op takes these, so no route is ever stored under them.
            Attribute::Graph(_) | Attribute::Other(_) => {}
        }
    }
}

/// The length of a short vector, or else unknown. If the vector holds axes or a shape, it decides
/// the output's rank, and so is part of the route.
#[inline]
fn short_length(shape: &[i64]) -> i64 {
    match *shape {
        [length @ 0..=64] => length,
        _ => UNKNOWN,
    }
}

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
        let mut outputs =
            self.call_named(op, inputs.iter().map(|&tensor| Some(tensor)), attributes, 1)?;
        self.finish(outputs.swap_remove(0))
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
        let data = self.call_named(op, inputs.iter().copied(), attributes, outputs)?;
        data.into_iter().take(outputs).map(|datum| self.finish(datum)).collect()
    }

    #[inline]
    pub(crate) fn finish(&self, datum: Datum) -> Result<Tensor> {
        Ok(self.tensor(match datum {
            Datum::View(view) => view,
            other => Runner::new(self).send(other.source(), self)?,
        }))
    }

    #[inline]
    fn call_named<'a>(
        &self,
        name: &str,
        tensors: impl Iterator<Item = Option<&'a Tensor>> + Clone,
        attributes: &[(&str, Attribute)],
        outputs: usize,
    ) -> Result<Data> {
        let mut inputs = Sources::new();
        let mut all_here = true;
        for tensor in tensors.clone() {
            all_here &= tensor.is_none_or(|tensor| tensor.view.is_on(self.queue()));
            inputs.push(tensor.map(|tensor| Source::View(&tensor.view)));
        }
        let mut key = Key::default();
        key.start(self, 0, name, outputs, &inputs);
        for (name, value) in attributes {
            key.bytes(name.as_bytes());
            key.attribute(value);
        }
        let entry = match self.routes().ops.get(&key.0[..]) {
            Some(entry) => entry,
            None => {
                let op = ops::find_named(self.registry(), name)
                    .and_then(|found| Op::new(found, attributes, outputs));
                self.add_route(&key, op.map_err(|error| error.context(name))?, &inputs)?
            }
        };
        let runner = Runner::new(self);
        let data = if all_here {
            runner.follow(&entry, &inputs)
        } else {
            self.follow_from_elsewhere(&runner, &entry, tensors)
        };
        if let Some(reason) = runner.fallback.take() {
            tracing::debug!("{name} ran on the CPU: {reason}");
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
        program.outputs = outputs.into_vec();
        program.prune();
        let (routine, decisions) = assemble(self, &program, false, &|_| op.to_string())?;
        let fallback = decisions.into_iter().find_map(|decision| decision.reason);
        Ok(self.routes().ops.insert(key.0[..].into(), Arc::new(Entry { op, routine, fallback })))
    }

    /// Computes an op on constants, on the CPU.
    pub(crate) fn fold(&self, op: &Op, inputs: &[Option<&Array>]) -> Result<Vec<Array>> {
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
        key.start(self.device, 1, &op.definition.name, op.outputs, inputs);
        key.bytes(op.definition.domain.as_bytes());
        // The entry keeps a custom op alive, so its address is not reused while the key is there.
        key.word(
            op.definition.custom.as_ref().map_or(0, |custom| Arc::as_ptr(custom).addr() as u64),
        );
        for value in &op.attributes {
            key.attribute(value.as_ref().unwrap_or(&Attribute::Other("absent")));
        }
        let cached = self.device.routes().ops.get(&key.0[..]);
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
