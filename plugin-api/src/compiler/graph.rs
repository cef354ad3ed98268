//! What a compiler is shown: a node to accept or decline, and a part to compile.

use std::marker::PhantomData;

use crate::kernel::Attribute;
use crate::raw::{self, Growable, PlugbayAttribute, PlugbayStr, PlugbayTensor, PlugbayWeight};
use crate::{DType, Element};

/// What is known of a tensor before a run.
#[derive(Clone, Copy)]
pub struct Value<'a>(PlugbayTensor, PhantomData<&'a ()>);

/// # Safety
/// `list` is null, or has `count` descriptions, each null or valid for `'a`.
unsafe fn values<'a>(
    list: *const *const PlugbayTensor,
    count: u32,
) -> impl Iterator<Item = Option<Value<'a>>> {
    // SAFETY: the caller's promise.
    let read = |&it: &*const PlugbayTensor| (!it.is_null()).then(|| unsafe { Growable::read(it) });
    // SAFETY: as above.
    let list: &'a [_] = unsafe { raw::array(list, count.into()) };
    list.iter().map(move |tensor| Some(Value(read(tensor)?, PhantomData)))
}

/// # Safety
/// The bytes are valid for `'a`.
unsafe fn name<'a>(text: PlugbayStr) -> &'a str {
    // SAFETY: the caller's promise.
    str::from_utf8(unsafe { text.bytes() }).unwrap_or_default()
}

impl<'a> Value<'a> {
    /// The element type.
    pub fn dtype(&self) -> DType {
        self.0.dtype.into()
    }

    /// The size of each dimension, or -1 where that is not known.
    pub fn shape(&self) -> &'a [i64] {
        // SAFETY: the array lasts for the call.
        unsafe { raw::array(self.0.shape, self.0.rank) }
    }

    /// Whether it will be an initializer of the graph.
    pub fn is_constant(&self) -> bool {
        self.0.flags & raw::PLUGBAY_TENSOR_CONSTANT != 0
    }

    /// Whether it follows from constants and from other values' shapes, and not from any data.
    pub fn is_from_shapes(&self) -> bool {
        self.0.flags & raw::PLUGBAY_TENSOR_FROM_SHAPES != 0
    }

    /// The elements of a weight, or of a node's constant of under 1,024 bytes, in row-major order.
    pub fn bytes(&self) -> Option<&'a [u8]> {
        if self.is_constant() && self.shape().contains(&0) {
            return Some(&[]);
        }
        (!self.0.data.is_null()).then(|| {
            let size = self.shape().iter().product::<i64>() as u64 * self.dtype().size() as u64;
            // SAFETY: a description that has data is contiguous, and lasts for the call.
            unsafe { raw::array(self.0.data.cast_const().cast(), size) }
        })
    }

    /// As [`bytes`](Self::bytes), if the elements have this type.
    pub fn values<T: Element>(&self) -> Option<&'a [T]> {
        let bytes = self.bytes().filter(|_| self.dtype() == T::DTYPE)?;
        // SAFETY: the host aligns the elements, and an `Element` is valid with any bits.
        Some(unsafe { bytes.align_to().1 })
    }
}

/// One node that the host offers to a compiler.
pub struct GraphNode<'a>(pub(super) raw::PlugbayGraphNode, pub(super) PhantomData<&'a ()>);

impl<'a> GraphNode<'a> {
    /// The op's domain. Empty for ONNX's; otherwise it is an op that a plugin has registered.
    pub fn domain(&self) -> &'a str {
        // SAFETY: the node lasts for the call.
        unsafe { name(self.0.domain) }
    }

    /// The op's name. It has the meaning that ONNX gives it at the compiler's opset.
    pub fn op(&self) -> &'a str {
        // SAFETY: the node lasts for the call.
        unsafe { name(self.0.op) }
    }

    /// The attribute with this name, given or by default, or [`Attribute::Absent`]. Only
    /// [`model`](Self::model) has those that are tensors or lists of strings.
    pub fn attribute(&self, name: &str) -> Attribute<'a> {
        // SAFETY: the attributes last for the call.
        unsafe {
            (raw::array(self.0.attributes, self.0.attribute_count.into()).iter())
                .map(|&attribute| PlugbayAttribute::read(attribute))
                .find(|attribute| attribute.name.bytes() == name.as_bytes())
                .map_or(Attribute::Absent, |attribute| Attribute::from_raw(&attribute))
        }
    }

    /// An input, unless it is left out.
    pub fn input(&self, index: usize) -> Option<Value<'a>> {
        // SAFETY: the descriptions last for the call.
        unsafe { values(self.0.inputs, self.0.input_count) }.nth(index)?
    }

    /// The inputs that are not left out.
    pub fn inputs(&self) -> impl Iterator<Item = Value<'a>> + use<'a> {
        // SAFETY: the descriptions last for the call.
        unsafe { values(self.0.inputs, self.0.input_count) }.flatten()
    }

    /// The outputs.
    pub fn outputs(&self) -> impl Iterator<Item = Value<'a>> + use<'a> {
        // SAFETY: the descriptions last for the call.
        unsafe { values(self.0.outputs, self.0.output_count) }.flatten()
    }

    /// As [`Graph::precision`].
    pub fn precision(&self) -> DType {
        self.0.precision.into()
    }

    /// A serialized ONNX model of this node alone, for asking an SDK. The constants that have
    /// [`bytes`](Value::bytes) are its initializers, and the other inputs are its inputs.
    pub fn model(&self) -> &'a [u8] {
        // SAFETY: the node lasts for the call.
        unsafe { self.0.model.bytes() }
    }
}

/// A large initializer of a [`Graph`].
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Weight<'a> {
    /// Its name in the model.
    pub name: &'a str,
    /// Its type, shape and elements.
    pub value: Value<'a>,
}

/// A part of a model, made only of nodes that the compiler has accepted.
pub struct Graph<'a>(pub(super) raw::PlugbayGraph, pub(super) PhantomData<&'a ()>);

impl<'a> Graph<'a> {
    /// A serialized ONNX model at the compiler's opset. Its nodes are in order and hold no graphs.
    /// Every value has a type and a rank. Each of its inputs is read, and each output is a different
    /// result of a node.
    ///
    /// An initializer of 1,024 bytes or more is in [`weights`](Self::weights). In the model it is
    /// external data whose `location` is `*/_ORT_MEM_ADDR_/*` and whose `offset` is its address,
    /// which some SDKs read as it is. There is no other external data.
    pub fn model(&self) -> &'a [u8] {
        // SAFETY: the graph lasts for the call.
        unsafe { self.0.model.bytes() }
    }

    /// The initializers whose data is not in the model.
    pub fn weights(&self) -> impl Iterator<Item = Weight<'a>> + use<'a> {
        // SAFETY: the weights last for the call, and each has a tensor.
        unsafe {
            raw::array(self.0.weights, self.0.weight_count.into()).iter().map(|&weight| {
                let weight = PlugbayWeight::read(weight);
                let value = Value(Growable::read(weight.tensor), PhantomData);
                Weight { name: name(weight.name), value }
            })
        }
    }

    /// The model's inputs, in order. There is at least one.
    pub fn inputs(&self) -> impl Iterator<Item = Value<'a>> + use<'a> {
        // SAFETY: the descriptions last for the call.
        unsafe { values(self.0.inputs, self.0.input_count) }.flatten()
    }

    /// The model's outputs, in order. There is at least one.
    pub fn outputs(&self) -> impl Iterator<Item = Value<'a>> + use<'a> {
        // SAFETY: the descriptions last for the call.
        unsafe { values(self.0.outputs, self.0.output_count) }.flatten()
    }

    /// The type in which the user allows `float32` to be computed: that itself, unless they asked
    /// for `float16` or `bfloat16`. Inputs and outputs keep their types.
    pub fn precision(&self) -> DType {
        self.0.precision.into()
    }
}
