//! Element types, and the Rust types that hold them.

use std::fmt;

use crate::raw::{self, PlugbayDType};

/// The type of a tensor's elements.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct DType(PlugbayDType);

macro_rules! dtypes {
    ($($constant:ident = $code:ident $bits:literal $name:literal,)*) => {
        impl DType {
            $(
                #[doc = concat!("`", $name, "`.")]
                pub const $constant: Self = Self(PlugbayDType { code: raw::$code, bits: $bits, lanes: 1 });
            )*

            /// Every type that has a constant here.
            pub const ALL: &[Self] = &[$(Self::$constant),*];

            fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$constant => Some($name),)*
                    _ => None,
                }
            }
        }
    };
}

dtypes! {
    BOOL = PLUGBAY_DTYPE_BOOL 8 "bool",
    I8 = PLUGBAY_DTYPE_INT 8 "int8",
    I16 = PLUGBAY_DTYPE_INT 16 "int16",
    I32 = PLUGBAY_DTYPE_INT 32 "int32",
    I64 = PLUGBAY_DTYPE_INT 64 "int64",
    U8 = PLUGBAY_DTYPE_UINT 8 "uint8",
    U16 = PLUGBAY_DTYPE_UINT 16 "uint16",
    U32 = PLUGBAY_DTYPE_UINT 32 "uint32",
    U64 = PLUGBAY_DTYPE_UINT 64 "uint64",
    F16 = PLUGBAY_DTYPE_FLOAT 16 "float16",
    BF16 = PLUGBAY_DTYPE_BFLOAT 16 "bfloat16",
    F32 = PLUGBAY_DTYPE_FLOAT 32 "float32",
    F64 = PLUGBAY_DTYPE_FLOAT 64 "float64",
}

impl DType {
    /// The size of one element in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        (self.0.bits as usize * self.0.lanes as usize).div_ceil(8)
    }

    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self.0.code, raw::PLUGBAY_DTYPE_FLOAT | raw::PLUGBAY_DTYPE_BFLOAT)
    }

    /// Whether this is a signed or unsigned integer type.
    #[inline]
    pub const fn is_integer(self) -> bool {
        matches!(self.0.code, raw::PLUGBAY_DTYPE_INT | raw::PLUGBAY_DTYPE_UINT)
    }
}

impl From<PlugbayDType> for DType {
    #[inline]
    fn from(dtype: PlugbayDType) -> Self {
        Self(dtype)
    }
}

impl From<DType> for PlugbayDType {
    #[inline]
    fn from(dtype: DType) -> Self {
        dtype.0
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let PlugbayDType { code, bits, lanes } = self.0;
        match self.name() {
            Some(name) => formatter.pad(name),
            None => write!(formatter, "dtype(code {code}, {bits} bits, {lanes} lanes)"),
        }
    }
}

impl fmt::Debug for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// A Rust type that a tensor's memory can be viewed as. View `bool` as `u8`, and the 16-bit floats
/// as `u16`, after `reinterpret`.
///
/// # Safety
/// The type has `DTYPE`'s size, no padding and no greater alignment, and every bit pattern is valid.
pub unsafe trait Element: Copy + Send + Sync + 'static {
    /// The element type that it holds.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty = $constant:ident),*) => {$(
        // SAFETY: a primitive number of that width.
        unsafe impl Element for $type {
            const DTYPE: DType = DType::$constant;
        }
    )*};
}
elements!(i8 = I8, i16 = I16, i32 = I32, i64 = I64, f32 = F32, f64 = F64);
elements!(u8 = U8, u16 = U16, u32 = U32, u64 = U64);
