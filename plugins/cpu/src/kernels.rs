//! The kernels' side of the SDK: registering one, and viewing its arguments as slices.

use plugbay_api::device::HostDevice;
use plugbay_api::kernel::{self, KernelSpec, Kind};
use plugbay_api::{DType, Element, Error, Registrar, Result};

use crate::machine::Machine;
use crate::simd::Simd;

pub type Call<'a> = kernel::Call<'a, HostDevice>;
pub type Input<'a> = kernel::Input<'a, HostDevice>;
pub type Node<'a> = kernel::Node<'a, HostDevice>;
pub type Setup<'a> = kernel::Setup<'a, HostDevice>;
pub type Spec = KernelSpec<HostDevice>;

pub type Compute = fn(&Machine<'_>, &Call<'_>) -> Result<()>;

/// Takes the kernels of the `cpu` kind.
pub struct Kernels<'a, 'b> {
    pub registrar: &'a mut Registrar<'b>,
    pub kind: Kind<HostDevice>,
    pub simd: Simd,
}

impl Kernels<'_, '_> {
    pub fn add(&mut self, spec: Spec, compute: Compute) -> Result<()> {
        let simd = self.simd;
        self.registrar.kernel(&self.kind, spec, move |call| {
            compute(&Machine { simd, pool: call.host() }, call)
        })
    }
}

/// A contiguous input, as any type of its width.
#[inline(always)]
pub fn input<'a, T: Element>(call: &Call<'a>, index: usize) -> Result<&'a [T]> {
    call.input(index)?.reinterpret(T::DTYPE)?.values()
}

/// The only output, as any type of its width.
#[inline(always)]
pub fn output<'a, T: Element>(call: &Call<'a>) -> Result<&'a mut [T]> {
    match call.output(0)? {
        // Retyping rewrites the description, which costs more than a small op does.
        output if output.dtype() == T::DTYPE => output.values(),
        output => output.reinterpret(T::DTYPE)?.values(),
    }
}

/// The sizes of an input whose rank the form fixes.
pub fn sizes<const RANK: usize>(call: &Call<'_>, index: usize) -> Result<[usize; RANK]> {
    let shape = call.input(index)?.shape();
    let sizes = <[i64; RANK]>::try_from(shape).map_err(|_| {
        Error::invalid(format!("input {index} must have rank {RANK}, but its shape is {shape:?}"))
    })?;
    Ok(sizes.map(|size| size as usize))
}

#[cold]
pub fn unsupported(dtype: DType) -> Error {
    Error::unimplemented(format!("the cpu kernel does not take {dtype}"))
}

/// Evaluates `$body`, a `Result`, with `$T` as the Rust type of `$dtype`.
///
/// The types are a list or the name of one. `width` means the unsigned integer of the same size.
macro_rules! with_type {
    ($dtype:expr, floats, $($rest:tt)*) => { with_type!($dtype, [f32, f64], $($rest)*) };
    ($dtype:expr, numbers, $($rest:tt)*) => {
        with_type!($dtype, [f32, f64, i64, i32, i16, i8, u64, u32, u16, u8], $($rest)*)
    };
    ($dtype:expr, width, $($rest:tt)*) => {
        with_type!($crate::number::unsigned_like($dtype), [u32, u64, u16, u8], $($rest)*)
    };
    ($dtype:expr, [$($type:ty),*], $T:ident => $body:expr) => {
        match $dtype {
            $(dtype if dtype == <$type as plugbay_api::Element>::DTYPE => {
                type $T = $type;
                $body
            })*
            dtype => Err($crate::kernels::unsupported(dtype)),
        }
    };
}
pub(crate) use with_type;
