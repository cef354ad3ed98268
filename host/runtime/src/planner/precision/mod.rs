//! Runs a model's `float32` arithmetic in 16 bits.

use std::fmt;
use std::str::FromStr;

use crate::{DType, Error, Result};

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
