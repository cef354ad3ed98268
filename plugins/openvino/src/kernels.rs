//! The kernels for what OpenVINO is not given: indices that need checking, integers, and moving data
//! between parts. With them, a model's embeddings and masks do not fall back.

use half::f16;
use plugbay_api::kernel::{self, KernelSpec, Kind};
use plugbay_api::{Code, DType, Element, Error, Registrar, Result};

use crate::device::OpenVino;

pub type Call<'a> = kernel::Call<'a, OpenVino>;
pub type Input<'a> = kernel::Input<'a, OpenVino>;
type Output<'a> = kernel::Output<'a, OpenVino>;

const CASTS: &[DType] =
    &[DType::BOOL, DType::I8, DType::U8, DType::I32, DType::I64, DType::F16, DType::F32];

pub fn register(registrar: &mut Registrar, kind: &Kind<OpenVino>) -> Result<()> {
    registrar.kernel(kind, KernelSpec::new("Cast", CASTS), cast)?;
    registrar.kernel(kind, KernelSpec::new("Gather", DType::ALL), gather)?;
    registrar.kernel(kind, KernelSpec::new("Copy", DType::ALL).domain("plugbay").strided(), copy)
}

/// Evaluates `$body` with `$T` as the unsigned integer that is as wide as `$dtype`.
macro_rules! by_width {
    ($dtype:expr, $T:ident => $body:expr) => {
        by_width!($dtype, $T => $body; 1 => u8, 2 => u16, 4 => u32, _ => u64)
    };
    ($dtype:expr, $T:ident => $body:expr; $($size:pat => $type:ty),*) => {
        match $dtype.size() {
            $($size => {
                type $T = $type;
                $body
            })*
        }
    };
}

/// The elements of a contiguous input.
pub fn bytes(input: Input<'_>) -> Result<&[u8]> {
    by_width!(input.dtype(), T => Ok(bytemuck::cast_slice(read::<T>(input)?)))
}

pub fn bytes_mut(output: Output<'_>) -> Result<&mut [u8]> {
    by_width!(output.dtype(), T => Ok(bytemuck::cast_slice_mut(write::<T>(output)?)))
}

fn read<T: Element>(input: Input<'_>) -> Result<&[T]> {
    input.reinterpret(T::DTYPE)?.values()
}

fn write<T: Element>(output: Output<'_>) -> Result<&mut [T]> {
    output.reinterpret(T::DTYPE)?.values()
}

fn gather(call: &Call<'_>) -> Result<()> {
    let (data, indices) = (call.input(0)?, call.input(1)?.values::<i64>()?);
    let (size, width) = (data.shape()[1], data.shape()[2] as usize * data.dtype().size());
    if let Some(index) = indices.iter().find(|index| !(-size..size).contains(index)) {
        let message = format!("index {index} is out of range for an axis of size {size}");
        return Err(Error::new(Code::OutOfRange, message));
    }
    let results = bytes_mut(call.output(0)?)?.chunks_mut(indices.len() * width);
    for (slab, result) in bytes(data)?.chunks(size as usize * width).zip(results) {
        for (&index, row) in indices.iter().zip(result.chunks_mut(width)) {
            let position = if index < 0 { index + size } else { index };
            row.copy_from_slice(&slab[position as usize * width..][..width]);
        }
    }
    Ok(())
}

fn copy(call: &Call<'_>) -> Result<()> {
    let (x, y) = (call.input(0)?, call.output(0)?);
    let steps = x.strides().iter().zip(y.strides());
    let axes = x.shape().iter().zip(steps).filter(|(size, _)| **size != 1);
    let axes: Vec<_> = axes.map(|(&size, (&x, &y))| [size, x, y].map(|it| it as isize)).collect();
    by_width!(x.dtype(), T => {
        let (x, y) = (x.reinterpret(T::DTYPE)?.span::<T>()?, y.reinterpret(T::DTYPE)?.span::<T>()?);
        copy_axes(&axes, x, y);
    });
    Ok(())
}

/// Each axis has a size and a stride on either side, and each side its memory and a position there.
fn copy_axes<T: Copy>(axes: &[[isize; 3]], (x, from): (&[T], usize), (y, to): (&mut [T], usize)) {
    let at = usize::wrapping_add_signed;
    match *axes {
        [] => y[to] = x[from],
        [[size, 1, 1]] => y[to..at(to, size)].copy_from_slice(&x[from..at(from, size)]),
        [[size, read, write]] => {
            (0..size).for_each(|i| y[at(to, i * write)] = x[at(from, i * read)])
        }
        [[size, read, write], ref rest @ ..] => {
            (0..size)
                .for_each(|i| copy_axes(rest, (x, at(from, i * read)), (y, at(to, i * write))));
        }
    }
}

/// As on cpu, integers wrap, and floats truncate and saturate on their way to an integer.
fn cast(call: &Call<'_>) -> Result<()> {
    let (x, y) = (call.input(0)?, call.output(0)?);
    macro_rules! from {
        ($T:ty, $number:expr) => {{
            let x = read::<$T>(x)?.iter().copied().map($number);
            match y.dtype() {
                DType::BOOL => fill(y, x.map(|it| u8::from(it as f32 != 0.0))),
                DType::I8 => fill(y, x.map(|it| it as i8)),
                DType::U8 => fill(y, x.map(|it| it as u8)),
                DType::I32 => fill(y, x.map(|it| it as i32)),
                DType::I64 => fill(y, x.map(|it| it as i64)),
                // An integer that float32 rounds is beyond float16 anyway.
                DType::F16 => fill(y, x.map(|it| f16::from_f32(it as f32).to_bits())),
                _ => fill(y, x.map(|it| it as f32)),
            }
        }};
    }
    match x.dtype() {
        DType::BOOL => from!(u8, |it| i64::from(it != 0)),
        DType::I8 => from!(i8, i64::from),
        DType::U8 => from!(u8, i64::from),
        DType::I32 => from!(i32, i64::from),
        DType::I64 => from!(i64, i64::from),
        DType::F16 => from!(u16, |it| f16::from_bits(it).to_f32()),
        _ => from!(f32, f32::from),
    }
}

fn fill<T: Element>(output: Output<'_>, values: impl Iterator<Item = T>) -> Result<()> {
    write(output)?.iter_mut().zip(values).for_each(|(slot, value)| *slot = value);
    Ok(())
}
