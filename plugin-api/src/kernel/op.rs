//! Ops that a plugin adds in a domain of its own.

use std::ffi::c_void;
use std::ops::Deref;

use super::{Attribute, Foreign, Node};
use crate::boundary::{borrow, guard};
use crate::host::slot;
use crate::raw::{self, Growable, PlugbayAttribute, PlugbayCall, PlugbayError, PlugbayOp};
use crate::{DType, Error, Registrar, Result};

/// The schema of one form of a custom op.
pub struct OpSpec<'a> {
    /// Its strings, and those of `attributes`, borrow for `'a`.
    table: PlugbayOp,
    attributes: Vec<(PlugbayAttribute, Attribute<'a>)>,
}

impl<'a> OpSpec<'a> {
    /// An op in a domain such as `com.example`, with this many required inputs and outputs.
    pub fn new(domain: &'a str, name: &'a str, inputs: u32, outputs: u32) -> Self {
        let table = PlugbayOp {
            domain: domain.into(),
            name: name.into(),
            required_inputs: inputs,
            output_count: outputs,
            ..Growable::EMPTY
        };
        Self { table, attributes: Vec::new() }
    }

    /// The first version of the domain that has this form, if it is not 1.
    #[must_use]
    pub fn form(mut self, form: u32) -> Self {
        self.table.form = form;
        self
    }

    /// The outputs depend only on the inputs and attributes, and there is no other effect. The host
    /// may then compute the op ahead of time, or drop it when nothing uses it.
    #[must_use]
    pub fn pure(mut self) -> Self {
        self.table.flags |= raw::PLUGBAY_OP_PURE;
        self
    }

    /// A node may give this many more inputs.
    #[must_use]
    pub fn optional_inputs(mut self, count: u32) -> Self {
        self.table.optional_inputs = count;
        self
    }

    /// This input, one of the first 64, is host-valued: callbacks can always read its values.
    #[must_use]
    pub fn host_input(mut self, input: u32) -> Self {
        self.table.host_inputs |= 1u64.unbounded_shl(input);
        self
    }

    /// The cases that `plugbay check` holds the op's kernels to, as JSON in the form that
    /// [`PlugbayOp::examples`] shows.
    #[must_use]
    pub fn examples(mut self, json: &'a str) -> Self {
        self.table.examples = json.into();
        self
    }

    /// Adds an attribute, with its default.
    #[must_use]
    pub fn attribute(mut self, name: &'a str, default: Attribute<'a>) -> Self {
        self.attributes.push((default.to_raw(name), default));
        self
    }

    /// Adds an attribute that every node must give, of the same type as `example`.
    #[must_use]
    pub fn required_attribute(mut self, name: &'a str, example: Attribute<'a>) -> Self {
        let attribute =
            PlugbayAttribute { flags: raw::PLUGBAY_ATTRIBUTE_REQUIRED, ..example.to_raw(name) };
        self.attributes.push((attribute, example));
        self
    }
}

/// A node whose outputs are being worked out. Its inputs are descriptions; a host-valued one has
/// data if its value is known yet.
pub struct Inference<'a>(Node<'a, Foreign>);

impl Inference<'_> {
    /// States the type and shape of an output. A size that is not known yet is -1.
    pub fn define_output(&self, index: usize, dtype: DType, shape: &[i64]) -> Result<()> {
        self.0.define(index, dtype, shape).map(drop)
    }
}

impl<'a> Deref for Inference<'a> {
    type Target = Node<'a, Foreign>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Registrar<'_> {
    /// Registers a custom op. `infer` checks a node's inputs and defines every output.
    pub fn op<F>(&mut self, spec: OpSpec<'_>, infer: F) -> Result<()>
    where
        F: Fn(&Inference<'_>) -> Result<()> + Send + Sync + 'static,
    {
        unsafe extern "C" fn run<F: Fn(&Inference<'_>) -> Result<()>>(
            state: *mut c_void,
            call: *const PlugbayCall,
        ) -> *mut PlugbayError {
            // SAFETY: the slot's contract.
            guard(|| unsafe { borrow::<F>(state)(&Inference(Node::new(call))) })
        }

        let attributes: Vec<_> = spec.attributes.iter().map(|pair| &raw const pair.0).collect();
        let table = PlugbayOp {
            attributes: attributes.as_ptr(),
            attribute_count: attributes.len() as u32,
            state: self.keep(infer),
            infer: Some(run::<F>),
            ..spec.table
        };
        let host = self.host.0;
        // SAFETY: a registrar exists only during init, and the host copies the table.
        unsafe { Error::check(slot!(host, register_op)(host, &table)) }
    }
}
