//! The host's ops, by family. Adding an op touches its family, and a kernel.

mod batch_norm;
mod constants;
mod control;
mod convolution;
mod elementwise;
mod indexing;
mod matmul;
mod normalization;
mod pooling;
mod reduction;
mod reshaping;
pub(super) mod sequences;
mod views;
mod windows;

use super::definition::{Presence, data, fixed, host};
use super::program::{gives, optional, required};
use super::site::{List, Takes};
use super::{
    Action, Arrange, Arrangement, Builder, Definition, Feed, Op, Site, Type, Types, Value, Values,
};
use crate::tensor::shape::{self, Dims, Shown, UNKNOWN};
use crate::{Array, Attribute, DType, Error, Result};

pub(super) fn all() -> impl Iterator<Item = Definition> {
    let families = [
        batch_norm::ops,
        constants::ops,
        convolution::ops,
        control::ops,
        elementwise::ops,
        indexing::ops,
        matmul::ops,
        normalization::ops,
        pooling::ops,
        reduction::ops,
        reshaping::ops,
        sequences::ops,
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
