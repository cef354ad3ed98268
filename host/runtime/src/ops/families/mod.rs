//! The host's ops, by family. Adding an op touches its family, and a kernel.

mod activations;
pub(super) mod angle;
pub(super) mod attention;
pub(super) mod batch_norm;
mod bitwise;
mod block_formats;
mod channel_sums;
mod constants;
mod control;
mod convolution;
mod deformable;
mod einsum;
mod elementwise;
mod functions;
pub(crate) mod fused_elementwise;
mod gathering;
mod grids;
mod heads;
mod images;
mod indexing;
mod integer_products;
mod linear_attention;
mod losses;
mod masks;
mod matmul;
mod matrices;
mod microsoft;
mod normalization;
mod norms;
mod overlapping;
pub(super) mod packed_gather;
mod packed_product;
mod packing;
mod padding;
mod phases;
mod pooling;
mod quantization;
mod quantized_lstm;
pub(super) mod random;
mod recurrent;
mod reduction;
mod regions;
mod reshaping;
mod resizing;
mod sampling;
mod scaled_product;
mod scans;
mod scattering;
pub(super) mod sequences;
mod signal;
mod sorting;
mod statistics;
pub(super) mod transformer;
mod unpooling;
mod views;
mod windows;

pub(crate) use self::convolution::convolving;
use super::definition::{AttributeSpec, Meaning, Presence, Traced, data, fixed, host};
use super::formula::formula;
use super::opset::{bfloat16_since_28, if_dtype};
use super::private_op::{Axis, tabulate};
use super::program::{gives, optional, required};
use super::site::{List, Takes};
use super::{
    Action, Arrange, Arrangement, Builder, Definition, Feed, Numerics, Op, Site, Type, Types,
    Value, Values,
};
use crate::tensor::shape::{self, Dims, Shown, UNKNOWN};
use crate::{Array, Attribute, DType, Error, Result};

pub(super) fn all() -> impl Iterator<Item = Definition> {
    let families = [
        activations::ops,
        attention::ops,
        batch_norm::ops,
        bitwise::ops,
        block_formats::ops,
        channel_sums::ops,
        constants::ops,
        control::ops,
        convolution::ops,
        deformable::ops,
        einsum::ops,
        elementwise::ops,
        functions::ops,
        fused_elementwise::ops,
        gathering::ops,
        grids::ops,
        images::ops,
        indexing::ops,
        integer_products::ops,
        linear_attention::ops,
        losses::ops,
        masks::ops,
        matmul::ops,
        matrices::ops,
        microsoft::ops,
        normalization::ops,
        norms::ops,
        overlapping::ops,
        packed_gather::ops,
        packed_product::ops,
        packing::ops,
        padding::ops,
        pooling::ops,
        quantization::ops,
        quantized_lstm::ops,
        random::ops,
        recurrent::ops,
        reduction::ops,
        regions::ops,
        reshaping::ops,
        resizing::ops,
        scaled_product::ops,
        scans::ops,
        scattering::ops,
        sequences::ops,
        signal::ops,
        sorting::ops,
        statistics::ops,
        transformer::ops,
        unpooling::ops,
        views::ops,
        windows::ops,
    ];
    families.into_iter().flat_map(|family| family())
}

/// The sizes before, within and after a run of dimensions.
fn around(shape: &[i64], run: std::ops::Range<usize>) -> [i64; 3] {
    [&shape[..run.start], &shape[run.clone()], &shape[run.end..]].map(shape::product)
}

/// The size along `axis`, with those before and after it.
fn around_axis(site: &Site<'_>) -> Result<[i64; 3]> {
    site.axis().map(|axis| around(site.input(0).shape, axis..axis + 1))
}

fn arrangement(inputs: impl IntoIterator<Item = Feed>, output: &[i64]) -> Result<Arrangement> {
    Ok(Arrangement { inputs: inputs.into_iter().collect(), output: output.into() })
}
