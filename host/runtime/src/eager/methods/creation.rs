//! Making tensors from a few numbers.

use super::exact;
use crate::device::Provenance;
use crate::{Array, DType, Device, Element, Result, Tensor};

impl Device {
    /// A tensor of this shape here, from its elements in row-major order.
    pub fn tensor_of<T: Element>(
        &self,
        shape: &[i64],
        values: impl Into<Vec<T>>,
    ) -> Result<Tensor> {
        // SAFETY: the array owns its vector, and has no clone.
        unsafe { self.upload_private(Array::new(shape, values)?) }
    }

    /// As [`upload`](Self::upload), but memory that is used in place may then be lent by DLPack.
    ///
    /// # Safety
    /// The array's memory is writable, and nothing else has it.
    #[doc(hidden)]
    pub unsafe fn upload_private(&self, array: Array) -> Result<Tensor> {
        let tensor = self.upload(&array)?;
        if let Ok((view, _)) = tensor.concrete() {
            view.storage.set_provenance(Provenance::Private);
        }
        Ok(tensor)
    }

    /// A tensor here whose every element is `value`. It takes the memory of one.
    pub fn full(&self, dtype: DType, shape: &[i64], value: f64) -> Result<Tensor> {
        exact(dtype, value)?;
        let scalar = self.number(dtype, value)?;
        if shape.is_empty() { Ok(scalar) } else { scalar.expand(shape) }
    }
}

impl Tensor {
    /// A tensor of this one's dtype, shape and device, whose every element is `value`.
    pub fn full_like(&self, value: f64) -> Result<Self> {
        let scalar = self.device().full(self.dtype(), &[], value)?;
        if self.shape().is_empty() {
            Ok(scalar)
        } else {
            scalar.apply("Expand", &[&self.sizes()?], &[])
        }
    }
}
