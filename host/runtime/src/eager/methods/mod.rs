//! Eager ops as they are written: operators, methods, and a call by name. Each is one or a few
//! calls of [`Device::call`], so it works on every device and under every tape and trace.

mod arithmetic;
mod creation;
mod layers;
mod operators;
mod shaping;

use std::borrow::Cow;

use half::f16;
use smallvec::SmallVec;

use self::sealed::Operand as _;
use crate::eager::{Scope, device_for};
use crate::{Array, Attribute, DType, Element, Error, Result, Tensor};

/// What may stand beside a tensor in an elementwise op: a tensor, a number, or the result of
/// another op, so that `(&x * &w + 1.0_f64)?` needs one `?`. A number takes the tensor's dtype.
pub trait Operand: sealed::Operand {}

mod sealed {
    use super::*;

    pub trait Operand {
        fn beside<'a>(self, tensor: &Tensor) -> Result<Cow<'a, Tensor>>
        where
            Self: 'a;

        fn number(&self) -> Option<f64>;
    }
}

macro_rules! operands {
    ($($type:ty => |$this:ident, $tensor:pat_param| $value:expr, $number:expr;)*) => {$(
        impl Operand for $type {}

        impl sealed::Operand for $type {
            #[inline]
            fn beside<'a>(self, $tensor: &Tensor) -> Result<Cow<'a, Tensor>>
            where
                Self: 'a,
            {
                let $this = self;
                $value
            }

            #[inline]
            fn number(&self) -> Option<f64> {
                $number(self)
            }
        }
    )*};
}
operands! {
    &Tensor => |this, _| Ok(Cow::Borrowed(this)), |_| None;
    Tensor => |this, _| Ok(Cow::Owned(this)), |_| None;
    Result<Tensor> => |this, _| this.map(Cow::Owned), |_| None;
    f64 => |this, tensor| {
        exact(tensor.dtype(), this)?;
        tensor.device().number(tensor.dtype(), this).map(Cow::Owned)
    }, |&this: &f64| Some(this);
}

#[inline]
fn scales(op: &str) -> bool {
    matches!(op, "Mul" | "Div" | "Pow")
}

/// Refuses a number that an integer or bool dtype would change.
fn exact(dtype: DType, value: f64) -> Result<()> {
    if dtype.is_float() || Array::number(dtype, value)?.to_f64() == [value] {
        return Ok(());
    }
    Err(Error::invalid(format!("{dtype} cannot hold {value}; cast the tensor to a type that can")))
}

impl Tensor {
    /// Runs any op that has one output, with this as its first input and `others` after it. `op` is
    /// an ONNX name, or `com.example.Foo` for a plugin's own.
    ///
    /// It runs on the first wrapper device among the inputs' or else on the first that is not the
    /// CPU. [`Device::call`](crate::Device::call) names the device instead.
    #[inline]
    pub fn apply(
        &self,
        op: &str,
        others: &[&Self],
        attributes: &[(&str, Attribute)],
    ) -> Result<Self> {
        let device = device_for(self, others);
        match *others {
            [] => device.call(op, &[self], attributes),
            [other] => device.call(op, &[self, other], attributes),
            _ => {
                let inputs: SmallVec<[_; 6]> =
                    [self].into_iter().chain(others.iter().copied()).collect();
                device.call(op, &inputs, attributes)
            }
        }
    }

    /// Waits for the elements, and copies them out. `T` must be their type.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.to_array()?.to_vec()
    }

    /// Waits for a tensor's one element, and gives it as a number, whatever its type.
    pub fn item(&self) -> Result<f64> {
        let array = self.to_array()?;
        if array.shape().iter().any(|&size| size != 1) {
            return Err(Error::invalid(format!("{self:?} is not one element; use `to_vec`")));
        }
        Ok(array.to_f64()[0])
    }

    /// Gives this tensor a name in the function that is being traced, if there is one. That is how
    /// it is printed and saved, and how it is asked for as a weight or an intermediate value.
    pub fn named(&self, name: &str) -> &Self {
        Scope::current().name(self, name);
        self
    }

    #[inline]
    fn with(&self, op: &str, other: impl Operand) -> Result<Self> {
        let Some(number) = other.number() else {
            return self.apply(op, &[&*other.beside(self)?], &[]);
        };
        self.with_number(number, scales(op), |this, other| this.apply(op, &[other], &[]))
    }

    /// Gives `op` this tensor and a number of its dtype. If that would spoil the number, both are
    /// given in a wider type, and a result of that type is rounded back. An op that `scales`, as a
    /// product does, can bring any number back into range, and needs all its digits.
    #[doc(hidden)]
    #[inline]
    pub fn with_number(
        &self,
        number: f64,
        scales: bool,
        op: impl FnOnce(&Self, &Self) -> Result<Self>,
    ) -> Result<Self> {
        // Rounding costs at most `epsilon`, unless the number leaves the normal range.
        let is_spoilt = |rounded: f64, epsilon: f64| {
            let is_lost = rounded == 0.0 || rounded.is_infinite();
            number.is_normal() && (is_lost || scales && (rounded / number - 1.0).abs() > epsilon)
        };
        let wide = match self.dtype() {
            DType::F16 | DType::BF16 | DType::F32
                if scales && is_spoilt((number as f32).into(), f32::EPSILON.into()) =>
            {
                Some(DType::F64)
            }
            DType::F16 if is_spoilt(f16::from_f64(number).into(), f16::EPSILON.into()) => {
                Some(DType::F32)
            }
            _ => None,
        };
        let Some(wide) = wide else { return op(self, &*number.beside(self)?) };
        let this = self.cast(wide)?;
        let result = op(&this, &*number.beside(&this)?)?;
        if result.dtype() == wide { result.cast(self.dtype()) } else { Ok(result) }
    }

    /// A constant list of sizes or axes, on the host.
    pub(crate) fn ints(&self, values: impl Into<Vec<i64>>) -> Result<Self> {
        Scope::current().constant(self.device().cpu(), &Array::vector(values))
    }

    /// Runs an op on this tensor's device, with lists of sizes or axes as its other inputs.
    pub(crate) fn with_ints(
        &self,
        op: &str,
        lists: &[&[i64]],
        attributes: &[(&str, Attribute)],
    ) -> Result<Self> {
        let lists =
            lists.iter().map(|&list| self.ints(list)).collect::<Result<SmallVec<[_; 1]>>>()?;
        self.apply(op, &lists.iter().collect::<SmallVec<[_; 4]>>(), attributes)
    }
}
