//! Tensors, alone and by name.

use std::ffi::{c_char, c_void};
use std::ptr;

use plugbay::fs::Files;
use plugbay::{Array, Code, DType, Error, Result, Tensor, formats};
use plugbay_api::raw::PlugbayDType;

use crate::boundary::{self, Out, Status, Text, given, guard, release};
use crate::devices::Device;

pub const NO_DTYPE: PlugbayDType = PlugbayDType { code: 0, bits: 0, lanes: 0 };

/// Each name has a zero byte after it. Each tensor is boxed, because C holds pointers to it.
#[derive(Default)]
pub struct Tensors(Vec<(String, Box<Tensor>)>);

impl Tensors {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.0.iter().map(|(name, tensor)| (&name[..name.len() - 1], &**tensor))
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.iter().position(|(own, _)| own == name)
    }
}

impl FromIterator<(String, Tensor)> for Tensors {
    fn from_iter<I: IntoIterator<Item = (String, Tensor)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, tensor)| (name + "\0", Box::new(tensor))).collect())
    }
}

/// An array that shares nothing with `data`.
pub fn copy_of(dtype: DType, shape: &[i64], data: &[u8]) -> Result<Array> {
    Array::from_bytes(dtype, shape, owned(data)?)
}

/// A copy of the caller's bytes, if there is room for one.
pub fn owned(data: &[u8]) -> Result<Vec<u8>> {
    let (mut copy, size) = (Vec::new(), data.len());
    copy.try_reserve_exact(size).map_err(|_| {
        Error::new(Code::ResourceExhausted, format!("the host has no room for {size} bytes"))
    })?;
    copy.extend_from_slice(data);
    Ok(copy)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugbay_tensor_new(
    device: Option<&Device>,
    dtype: PlugbayDType,
    rank: usize,
    shape: *const i64,
    data: *const c_void,
    size: usize,
    tensor: Out<Tensor>,
) -> Status {
    tensor.make(|| {
        // SAFETY: the caller gives that many of each.
        let (shape, data) =
            unsafe { (boundary::array(shape, rank, "shape")?, boundary::bytes(data, size)?) };
        let device = given(device, "device")?;
        // SAFETY: nothing else has the copy.
        unsafe { device.upload_private(copy_of(dtype.into(), shape, data)?) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_tensor_clone(tensor: Option<&Tensor>, clone: Out<Tensor>) -> Status {
    clone.make(|| given(tensor, "tensor").cloned())
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_tensor_to(
    tensor: Option<&Tensor>,
    device: Option<&Device>,
    moved: Out<Tensor>,
) -> Status {
    moved.make(|| given(tensor, "tensor")?.to(given(device, "device")?))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_tensor_device(tensor: Option<&Tensor>, device: Out<Device>) -> Status {
    device.make(|| Ok(given(tensor, "tensor")?.device().clone().into()))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_tensor_dtype(tensor: Option<&Tensor>) -> PlugbayDType {
    tensor.map_or(NO_DTYPE, |tensor| tensor.dtype().into())
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_tensor_rank(tensor: Option<&Tensor>) -> usize {
    tensor.map_or(0, |tensor| tensor.shape().len())
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_tensor_shape(tensor: Option<&Tensor>) -> *const i64 {
    tensor.map_or(ptr::null(), |tensor| tensor.shape().as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_tensor_size(tensor: Option<&Tensor>) -> usize {
    tensor.map_or(0, |it| it.shape().iter().product::<i64>() as usize * it.dtype().size())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugbay_tensor_read(
    tensor: Option<&Tensor>,
    buffer: *mut c_void,
    size: usize,
) -> Status {
    guard(|| {
        let (needed, tensor) = (plugbay_tensor_size(tensor), given(tensor, "tensor")?);
        if size != needed {
            return Err(Error::invalid(format!(
                "{tensor:?} takes {needed} bytes, but the buffer has {size}"
            )));
        }
        if size > 0 {
            let buffer = given(ptr::NonNull::new(buffer.cast::<u8>()), "buffer")?;
            // SAFETY: the caller gives room for that many bytes, which is what the array has.
            unsafe { buffer.as_ptr().copy_from(tensor.to_array()?.bytes().as_ptr(), size) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_tensor_free(tensor: Option<Box<Tensor>>) {
    release(tensor);
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_tensors_new(tensors: Out<Tensors>) -> Status {
    tensors.make(|| Ok(Tensors::default()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugbay_tensors_set(
    tensors: Option<&mut Tensors>,
    name: Text,
    tensor: *const Tensor,
) -> Status {
    guard(|| {
        // SAFETY: it is a live handle. It may be the one that is replaced, so no reference is kept.
        let tensor = Box::new(given(unsafe { tensor.as_ref() }, "tensor")?.clone());
        let (tensors, name) = (given(tensors, "tensors")?, name.utf8("name")?);
        match tensors.position(name) {
            Some(index) => tensors.0[index].1 = tensor,
            None => tensors.0.push((format!("{name}\0"), tensor)),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_tensors_count(tensors: Option<&Tensors>) -> usize {
    tensors.map_or(0, |tensors| tensors.0.len())
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_tensors_name(tensors: Option<&Tensors>, index: usize) -> *const c_char {
    tensors.and_then(|all| all.0.get(index)).map_or(ptr::null(), |pair| pair.0.as_ptr().cast())
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_tensors_at(tensors: Option<&Tensors>, index: usize) -> Option<&Tensor> {
    Some(&tensors?.0.get(index)?.1)
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_tensors_find<'a>(
    tensors: Option<&'a Tensors>,
    name: Text,
) -> Option<&'a Tensor> {
    plugbay_tensors_at(tensors, tensors?.position(name.utf8("name").ok()?)?)
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_tensors_load(
    files: Option<&Files>,
    uri: Text,
    device: Option<&Device>,
    tensors: Out<Tensors>,
) -> Status {
    tensors.make(|| {
        let device = given(device, "device")?;
        let arrays = formats::read_tensors(given(files, "files")?, uri.uri("uri")?)?;
        arrays.into_iter().map(|(name, array)| Ok((name, device.upload(&array)?))).collect()
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_tensors_save(
    files: Option<&Files>,
    uri: Text,
    tensors: Option<&Tensors>,
) -> Status {
    guard(|| {
        let (files, uri) = (given(files, "files")?, uri.uri("uri")?);
        let arrays = (given(tensors, "tensors")?.iter())
            .map(|(name, tensor)| Ok((name.to_owned(), tensor.to_array()?)));
        formats::write_tensors(files, uri, &arrays.collect::<Result<Vec<_>>>()?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_tensors_free(tensors: Option<Box<Tensors>>) {
    release(tensors);
}
