//! Runs a model's `float32` arithmetic in 16 bits.
//!
//! The program is fused first, while its constants are exact. `products` then brings out those that
//! decompositions hold. `logits` finds the masks, `magnitude` the values that may leave the range of
//! 16 bits, and `demand` those whose readers need their digits. `choice` weighs all that against the
//! device's kernels, and `rewrite` carries it out.

mod choice;
mod demand;
mod logits;
mod magnitude;
mod products;
mod rewrite;
mod survey;

use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;

use self::choice::Kernels;
use self::survey::Survey;
use super::plan::fuse_with_bodies;
use crate::kernels::Target;
use crate::ops::Program;
use crate::{DType, Device, Error, NodePlan, Result, Route};

/// Fuses a program and its bodies, and gives it a precision. Gives the origins of the nodes that
/// now compute in 16 bits.
pub(super) fn fuse_and_narrow(
    program: &mut Program,
    device: &Target,
    precision: Precision,
) -> Result<HashSet<usize>> {
    if precision == Precision::Float32 {
        return fuse_with_bodies(program, device).map(|()| HashSet::new());
    }
    let half = precision.dtype();
    fuse_with_bodies(program, &device.narrowing_to(half))?;
    products::expose(program, device, half)?;
    let Some(kernels) = Kernels::find(program, device, half)? else { return Ok(HashSet::new()) };
    let mut survey = Survey::of_model(program);
    survey.demand(program, &[]);
    survey.choose(program, &kernels)?;
    rewrite::apply(program, &survey, &kernels)
}

/// The type in which a plan does a model's `float32` arithmetic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// As the model states it.
    #[default]
    Float32,
    /// `float16`, which has 11 significant bits and ends at 65,504.
    Float16,
    /// `bfloat16`, which has 8 significant bits and the range of `float32`.
    BFloat16,
}

impl Precision {
    /// The element type of that name.
    pub fn dtype(self) -> DType {
        match self {
            Self::Float32 => DType::F32,
            Self::Float16 => DType::F16,
            Self::BFloat16 => DType::BF16,
        }
    }

    pub(super) fn warn_if_unused<'a>(
        self,
        mut nodes: impl Iterator<Item = &'a NodePlan>,
        device: &Device,
    ) {
        // What a compiler makes of it is not known.
        let may_have_it = |node: &NodePlan| node.precision == self || node.route == Route::Compiled;
        if self != Self::Float32 && !nodes.any(may_have_it) {
            tracing::warn!(
                target: "plugbay::precision",
                "the precision {self} has no effect: {device:?} has no {self} kernel for any \
                 float32 arithmetic of this model that can do with 16 bits"
            );
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.dtype().fmt(formatter)
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all = [Self::Float32, Self::Float16, Self::BFloat16];
        all.into_iter().find(|precision| precision.to_string() == name).ok_or_else(|| {
            Error::invalid(format!(
                "the precision is {name:?}, but must be float16, bfloat16 or float32"
            ))
        })
    }
}
