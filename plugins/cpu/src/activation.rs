//! The activations that fused ops end with.

use plugbay_api::{Error, Result};

use crate::kernels::Node;
use crate::math;
use crate::simd::Fma;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    None,
    Relu,
    Gelu,
    GeluTanh,
}

impl Activation {
    pub fn of(node: &Node) -> Result<Self> {
        Self::named(node.attribute("activation").string()?)
    }

    pub fn named(name: &[u8]) -> Result<Self> {
        match name {
            b"none" => Ok(Self::None),
            b"relu" => Ok(Self::Relu),
            b"gelu" => Ok(Self::Gelu),
            b"gelu_tanh" => Ok(Self::GeluTanh),
            _ => Err(Error::unimplemented(format!(
                "activation is \"{}\", but the cpu has only none, relu, gelu and gelu_tanh",
                name.escape_ascii()
            ))),
        }
    }

    #[inline(always)]
    pub fn apply(self, fma: Fma, values: &mut [f32]) {
        match self {
            Self::None => {}
            Self::Relu => {
                for y in values {
                    *y = if *y < 0.0 { 0.0 } else { *y };
                }
            }
            Self::Gelu => math::gelu_in_place(fma, values),
            Self::GeluTanh => {
                for y in values {
                    *y = math::gelu_tanh(fma, *y);
                }
            }
        }
    }
}
