//! Lets nodes that would repack the same weight in the same way share one copy, as the layers of
//! ALBERT, the steps of an unrolled loop and the branches of an If do.

use std::collections::HashMap;
use std::sync::Arc;

use crate::Array;
use crate::kernels::{Binding, Callee};
use crate::ops::{Type, Types};
use crate::tensor::Identity;

/// All that a kernel's `create` sees of a node's values.
#[derive(PartialEq)]
pub(super) struct Signature {
    /// Each input's type, and its data if it is a constant.
    inputs: Vec<(Option<Type>, Option<Identity>)>,
    outputs: Types,
}

impl Signature {
    pub(super) fn new<'a>(
        inputs: impl Iterator<Item = (Option<Type>, Option<&'a Array>)>,
        outputs: &[Type],
    ) -> Self {
        let inputs = inputs.map(|(ty, constant)| (ty, constant.map(Array::identity))).collect();
        Self { inputs, outputs: outputs.into() }
    }
}

/// The bindings that have consumed a constant, by the first that they did.
#[derive(Default)]
pub(super) struct Prepacked(HashMap<Identity, Vec<(Signature, Arc<Binding>)>>);

/// A weight is tried against this many earlier uses, so that planning stays linear.
const MOST_VARIANTS: usize = 8;

impl Prepacked {
    pub(super) fn find(&self, callee: &Callee, signature: &Signature) -> Option<&Binding> {
        let constants = signature.inputs.iter().filter_map(|(_, data)| data.as_ref());
        let mut earlier = constants.filter_map(|data| self.0.get(data)).flatten();
        let found = earlier.find(|(own, binding)| own == signature && binding.calls(callee));
        found.map(|(_, binding)| &**binding)
    }

    pub(super) fn insert(
        &mut self,
        consumed: &Array,
        signature: Signature,
        binding: &Arc<Binding>,
    ) {
        let variants = self.0.entry(consumed.identity()).or_default();
        if variants.len() < MOST_VARIANTS {
            variants.push((signature, Arc::clone(binding)));
        }
    }

    /// To be called when a constant has no more readers, so that it can be freed.
    pub(super) fn forget(&mut self, constant: &Array) {
        self.0.remove(&constant.identity());
    }
}
