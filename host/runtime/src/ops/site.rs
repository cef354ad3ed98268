//! One use of an op, with as much as is known of its inputs.

use std::{fmt, ptr};

use plugbay_api::raw::{Growable, PLUGBAY_TENSOR_CONTIGUOUS, PlugbayTensor};
use smallvec::{SmallVec, smallvec};

use super::{Op, Role};
use crate::tensor::shape::{self, Dims, MAX_RANK, Shown, UNKNOWN};
use crate::tensor::{Layout, four_bit};
use crate::{Array, DType, Error, Result};

/// An element type and a shape, whose sizes may be unknown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Type {
    pub dtype: DType,
    pub shape: Dims,
}

pub(crate) type Types = SmallVec<[Type; 1]>;

impl Type {
    pub(crate) fn of(array: &Array) -> Self {
        Self { dtype: array.dtype(), shape: array.shape().into() }
    }

    /// The result of a shape rule that has one output.
    #[inline]
    pub(super) fn one(dtype: DType, shape: impl Into<Dims>) -> Result<Types> {
        Ok(SmallVec::from_buf([Self { dtype, shape: shape.into() }]))
    }

    /// The result of a shape rule that knows at most its output's rank.
    pub(super) fn of_rank(dtype: DType, rank: Option<usize>) -> Result<Types> {
        rank.map_or(Ok(Types::new()), |rank| Self::one(dtype, Dims::from_elem(UNKNOWN, rank)))
    }
}

impl fmt::Display for Type {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", four_bit::name(self.dtype), Shown(&self.shape))
    }
}

/// An input at a site.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    pub dtype: DType,
    pub shape: &'a [i64],
    /// Its values, if they are on the host. When an op runs, a host-valued input has them.
    pub value: Option<&'a Array>,
}

impl<'a> Operand<'a> {
    #[inline]
    pub(crate) fn of(ty: &'a Type) -> Self {
        Self { dtype: ty.dtype, shape: &ty.shape, value: None }
    }

    /// Describes it to a plugin.
    #[inline]
    pub(crate) fn describe(&self) -> PlugbayTensor {
        PlugbayTensor {
            dtype: self.dtype.into(),
            rank: self.shape.len() as u64,
            shape: self.shape.as_ptr(),
            ..Growable::EMPTY
        }
    }
}

/// A host-valued argument, in the form that a plugin gets it.
#[derive(Clone)]
pub(crate) struct HostValue {
    array: Array,
    layout: Layout,
}

impl HostValue {
    pub(crate) fn new(array: &Array) -> Box<Self> {
        Box::new(Self {
            array: array.clone().aligned(),
            layout: Layout::dense(array.shape().into()),
        })
    }

    /// Valid until the box is dropped.
    pub(crate) fn describe(&self) -> PlugbayTensor {
        let bytes = self.array.bytes();
        PlugbayTensor {
            flags: PLUGBAY_TENSOR_CONTIGUOUS,
            strides: self.layout.strides().as_ptr(),
            data: if bytes.is_empty() { ptr::null_mut() } else { bytes.as_ptr().cast_mut().cast() },
            ..Operand { dtype: self.array.dtype(), shape: self.layout.shape(), value: None }
                .describe()
        }
    }
}

/// The inputs have passed the definition's `check_inputs`.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub op: &'a Op,
    pub inputs: &'a [Option<Operand<'a>>],
}

/// The element types that an op takes.
#[derive(Clone, Copy)]
pub(super) enum Takes {
    Any,
    Numbers,
    Floats,
    Bools,
}

/// A host-valued list of integers, such as a shape or axes.
pub(super) enum List {
    Absent,
    Known(Dims),
    /// Its length, if that is known.
    Unknown(Option<usize>),
}

impl<'a> Site<'a> {
    /// An input that the op requires.
    #[inline]
    pub(crate) fn input(&self, index: usize) -> Operand<'a> {
        self.optional(index).expect("required inputs were checked")
    }

    #[inline]
    pub(crate) fn optional(&self, index: usize) -> Option<Operand<'a>> {
        self.inputs.get(index).copied().flatten()
    }

    /// The one element type of all the data inputs.
    #[inline]
    pub(super) fn dtype(&self, takes: Takes) -> Result<DType> {
        let mut dtypes = (self.inputs.iter().enumerate())
            .filter_map(|(index, input)| {
                input.filter(|_| self.op.definition.role(index) == Role::Data)
            })
            .map(|input| input.dtype);
        let dtype = dtypes.next().expect("the op requires a data input");
        if let Some(other) = dtypes.find(|&other| other != dtype) {
            return Err(Error::invalid(format!(
                "the inputs must have one dtype, but have {dtype} and {other}; cast one"
            )));
        }
        let wanted = match takes {
            Takes::Numbers if dtype == DType::BOOL => "numbers",
            Takes::Floats if !dtype.is_float() => "floating-point numbers",
            Takes::Bools if dtype != DType::BOOL => "bool",
            _ => return Ok(dtype),
        };
        Err(Error::invalid(format!("takes {wanted}, but was given {dtype}")))
    }

    /// The shape that all the inputs broadcast to.
    #[inline]
    pub(super) fn broadcast(&self) -> Result<Dims> {
        let mut shapes = self.inputs.iter().flatten().map(|input| input.shape);
        let first = shapes.next().map_or(smallvec![], Dims::from_slice);
        shapes.try_fold(first, |so_far, next| {
            if so_far.iter().eq(next) { Ok(so_far) } else { shape::broadcast(&so_far, next) }
        })
    }

    /// The attribute `axis`, as a dimension of input 0.
    pub(crate) fn axis(&self) -> Result<usize> {
        shape::axis(self.op.int("axis"), self.input(0).shape.len())
    }

    /// A host-valued input that has at most one value for each dimension of some tensor.
    pub(super) fn list(&self, index: usize) -> Result<List> {
        let length = self.optional(index).map_or(0, |input| shape::product(input.shape));
        if length > MAX_RANK as i64 {
            let name = &self.op.definition.inputs[index].name;
            return Err(Error::invalid(format!(
                "{name} has {length} values, but tensors have at most {MAX_RANK} dimensions"
            )));
        }
        self.long_list(index)
    }

    /// A host-valued input of integers, of any length.
    pub(super) fn long_list(&self, index: usize) -> Result<List> {
        let Some(Operand { dtype, shape, value }) = self.optional(index) else {
            return Ok(List::Absent);
        };
        if !matches!(dtype, DType::I64 | DType::I32) || shape.len() > 1 {
            let name = &self.op.definition.inputs[index].name;
            return Err(Error::invalid(format!(
                "{name} must be a list of int64, but is {dtype}{}",
                Shown(shape)
            )));
        }
        value.map_or(Ok(List::Unknown(shape::product(shape).try_into().ok())), |array| {
            array.to_indices().map(List::Known)
        })
    }
}
