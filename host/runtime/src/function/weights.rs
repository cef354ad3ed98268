//! A function's weights: its floating-point initializers, or the tensors that its trace captured.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use super::lending::{lend, lend_array};
use super::per_device::PerDevice;
use super::{Function, Source};
use crate::eager::Scope;
use crate::formats::onnx::{RemoteWeights, Report};
use crate::ir::Module;
use crate::ops::Type;
use crate::plugin::cancellation;
use crate::tensor::four_bit;
use crate::{Array, Code, Device, Error, Result, Tensor, ValueInfo, spelling};

/// The weights as they were loaded or traced. Functions that differ only in their outputs share them.
pub(super) struct Stored {
    /// Each weight's place among the initializers.
    pub indices: Vec<usize>,
    pub remote: RemoteWeights,
    report: Box<Report>,
    /// The initializers, once something has needed all the remote ones at once.
    downloaded: OnceLock<Vec<(String, Array)>>,
    /// Each weight on a device. A tape knows them by their identity, so they are made once.
    uploaded: PerDevice<Arc<[Tensor]>>,
}

impl Stored {
    pub(super) fn new(module: &Module, remote: RemoteWeights, report: Box<Report>) -> Self {
        let initializers = &module.graph.initializers;
        let indices =
            (0..initializers.len()).filter(|&at| initializers[at].1.dtype().is_float()).collect();
        Self {
            indices,
            remote,
            report,
            downloaded: OnceLock::new(),
            uploaded: PerDevice::default(),
        }
    }

    pub(super) fn local(module: &Module) -> Self {
        Self::new(module, RemoteWeights::default(), Box::new(|_, _| {}))
    }

    /// Gives `body` the module with `tensors` in place of their weights. Of the others, remote ones
    /// arrive as it goes, and local ones are on loan.
    pub(super) fn supply<T>(
        &self,
        (module, tensors): (Cow<'_, Module>, &[Option<Tensor>]),
        is_dry: bool,
        body: impl FnOnce(Cow<'_, Module>) -> Result<T>,
    ) -> Result<T> {
        let body =
            |module: Cow<'_, Module>| lend(self.with_tensors(module, tensors)?, is_dry, body);
        if self.remote.is_empty() {
            return body(module);
        }
        if self.downloaded.get().is_some() {
            return body(self.whole(&module)?);
        }
        let stop = cancellation();
        self.remote.supply(&module, is_dry, &self.report, stop, |module| body(Cow::Owned(module)))
    }

    /// Puts the values of the tensors that stand in for weights into a module.
    pub(super) fn with_tensors<'a>(
        &self,
        mut module: Cow<'a, Module>,
        tensors: &[Option<Tensor>],
    ) -> Result<Cow<'a, Module>> {
        for (&at, tensor) in self.indices.iter().zip(tensors) {
            let Some(tensor) = tensor else { continue };
            let (name, array) = &mut module.to_mut().graph.initializers[at];
            *array = tensor
                .to_array()
                .map_err(|error| error.context(format_args!("weight {name:?}")))?;
        }
        Ok(module)
    }

    /// The module with all its weights in memory, where they then stay.
    pub(super) fn whole<'a>(&self, module: &'a Module) -> Result<Cow<'a, Module>> {
        if self.remote.is_empty() {
            return Ok(Cow::Borrowed(module));
        }
        if self.downloaded.get().is_none() {
            let arrived = |(name, array): (String, Array)| {
                Ok((name, Array::stored(array.dtype(), array.shape(), array.try_bytes()?.clone())?))
            };
            let all = |module: Module| module.graph.initializers.into_iter().map(arrived).collect();
            _ = self.downloaded.set(self.remote.supply(
                module,
                false,
                &self.report,
                cancellation(),
                all,
            )?);
        }
        let mut module = module.clone();
        module.graph.initializers = self.downloaded.get().cloned().unwrap_or_default();
        Ok(Cow::Owned(module))
    }
}

impl Function {
    /// Its weights by name, which a tape can watch: gradients then flow to them through
    /// [`call`](Self::call) on any device. They are the same tensors each time. One that a trace
    /// captured, or that [`with_weights`](Self::with_weights) was given, is that tensor, wherever it is.
    pub fn weights(&self, device: &Device) -> Result<Vec<(String, Tensor)>> {
        let (Source { module, stored, .. }, bound) = (&*self.0.source, &self.0.tensors);
        let upload = || {
            let initializers = &stored.whole(module)?.graph.initializers;
            stored
                .indices
                .iter()
                .map(|&at| lend_array(&initializers[at].1, |it| device.upload(it)?.kept()))
                .collect()
        };
        let uploaded = bound
            .iter()
            .any(Option::is_none)
            .then(|| stored.uploaded.get(device, upload))
            .transpose()?;
        let tensor =
            |index: usize| bound[index].as_ref().or_else(|| uploaded.as_ref()?.get(index)).cloned();
        let named = |(index, &at): (usize, &usize)| {
            Some((module.graph.initializers[at].0.clone(), tensor(index)?))
        };
        Ok(stored.indices.iter().enumerate().filter_map(named).collect())
    }

    /// The same function with new values for some of its weights or optional inputs, each of the old
    /// one's dtype and shape. For weights, this copies only memory that is shared by DLPack.
    pub fn with_weights<S: AsRef<str>>(&self, weights: &[(S, Tensor)]) -> Result<Self> {
        let (mut source, mut tensors) = (Arc::clone(&self.0.source), self.0.tensors.clone());
        let initializers = &self.module().graph.initializers;
        let places: foldhash::HashMap<_, _> =
            initializers.iter().map(|(name, _)| &**name).zip(0..).collect();
        let inputs: foldhash::HashSet<_> =
            self.optional_inputs().iter().map(|input| &*input.name).collect();
        let mut others = Vec::new();
        for (name, tensor) in weights.iter().map(|(name, tensor)| (name.as_ref(), tensor)) {
            let Some(&at) = places.get(name) else {
                let hint =
                    spelling::suggest(name, "weights", self.weight_infos().map(|info| info.name));
                return Err(Error::invalid(format!("the function has no weight {name:?}; {hint}")));
            };
            let (old, new) = (Type::of(&initializers[at].1), tensor.ty());
            let is_input = inputs.contains(name);
            match source.stored.indices.binary_search(&at) {
                Ok(index) if old == new => tensors[index] = Some(tensor.kept()?),
                _ if is_input && old.dtype == new.dtype => others.push((at, tensor.kept()?)),
                Err(_) if !is_input => {
                    let message = format!(
                        "{name:?} is a constant of {}, and only floating-point ones are weights",
                        four_bit::name(old.dtype)
                    );
                    return Err(Error::new(Code::FailedPrecondition, message));
                }
                _ => {
                    return Err(Error::invalid(format!(
                        "the weight {name:?} must be {old}, but is {new}"
                    )));
                }
            }
        }
        if !others.is_empty() {
            let mut module = source.stored.whole(&source.module)?.into_owned();
            for (at, tensor) in others {
                module.graph.initializers[at].1 = tensor.to_array()?;
                if let Ok(index) = source.stored.indices.binary_search(&at) {
                    tensors[index] = Some(tensor);
                }
            }
            // The other weights stay the tensors that a tape may be watching.
            let uploaded = source.stored.uploaded.snapshot();
            let stored = Arc::new(Stored { uploaded, ..Stored::local(&module) });
            source = Arc::new(Source::new(module, stored, None));
        }
        Ok(Self::of(source, tensors))
    }

    pub(super) fn weight_infos(&self) -> impl Iterator<Item = ValueInfo> {
        let initializers =
            self.0.source.stored.indices.iter().map(|&at| &self.module().graph.initializers[at]);
        initializers
            .map(|(name, array)| ValueInfo::new(name, array.dtype(), array.shape().iter().copied()))
    }

    /// Whether `scope` follows a weight that a user may hold, on any device.
    pub(super) fn has_followed_weight(&self, scope: &Scope) -> bool {
        let uploaded = self.0.source.stored.uploaded.all();
        self.0.tensors.iter().enumerate().any(|(index, tensor)| match tensor {
            Some(tensor) => scope.follows(tensor),
            None => uploaded.iter().any(|copies| scope.follows(&copies[index])),
        })
    }

    /// As [`weights`](Self::weights), but with another device's copy where only that is followed.
    pub(super) fn weights_under(
        &self,
        scope: &Scope,
        device: &Device,
    ) -> Result<Vec<(String, Tensor)>> {
        let mut weights = self.weights(device)?;
        let uploaded = self.0.source.stored.uploaded.all();
        for (index, (_, weight)) in weights.iter_mut().enumerate() {
            if self.0.tensors[index].is_none()
                && !scope.follows(weight)
                && let Some(copies) = uploaded.iter().find(|copies| scope.follows(&copies[index]))
            {
                *weight = copies[index].clone();
            }
        }
        Ok(weights)
    }
}
