//! Open devices, wrappers among them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use plugbay::{Array, Attribute, Code};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};

use crate::arrays::{self, Dtype};
use crate::failure::Failure;
use crate::invoke::Invoke;
use crate::runtime::Runtime;
use crate::tensor::{Operand, Shape, Tensor};
use crate::{by_name, call};

/// An open device, and one stream of it. `plugbay.device` gives one. Any thread may use it.
#[pyclass(frozen, module = "plugbay")]
pub(crate) struct Device {
    pub(crate) inner: plugbay::Device,
    /// The runtime that it belongs to.
    #[pyo3(get)]
    pub(crate) runtime: Py<Runtime>,
    pub(crate) is_cpu: bool,
}

impl Device {
    pub(crate) fn new(runtime: &Bound<'_, Runtime>, inner: plugbay::Device) -> PyResult<Py<Self>> {
        let is_cpu = inner.name() == "cpu:0"
            && inner.members().is_empty()
            && plugbay::dlpack::location(&inner).is_some();
        Py::new(runtime.py(), Self { inner, runtime: runtime.clone().unbind(), is_cpu })
    }

    /// The device that an argument means. A name is of `runtime`, or else of the default one.
    pub(crate) fn resolve<'py>(
        device: &Bound<'py, PyAny>,
        runtime: Option<&Bound<'py, Runtime>>,
    ) -> PyResult<Bound<'py, Self>> {
        static RESOLVE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let resolve = RESOLVE.import(device.py(), "plugbay._runtime", "resolve")?;
        Ok(resolve.invoke((device, runtime))?.cast_into()?)
    }

    /// Another device of the same runtime.
    pub(crate) fn sibling(&self, py: Python<'_>, inner: plugbay::Device) -> PyResult<Py<Self>> {
        Self::new(self.runtime.bind(py), inner)
    }
}

#[pymethods]
impl Runtime {
    /// Opens a device such as "cuda:1". A bare kind means its first device.
    ///
    /// If there is none, the `ValueError` says why.
    pub(crate) fn device(slf: &Bound<'_, Self>, name: &str) -> PyResult<Py<Device>> {
        let runtime = &slf.get().inner;
        match call::detached(slf.py(), || runtime.device(name)) {
            Err(Failure::Runtime(error)) if error.code() == Code::NotFound => {
                Err(PyValueError::new_err(error.to_string()))
            }
            outcome => Device::new(slf, outcome?),
        }
    }
}

#[pymethods]
impl Device {
    /// Its kind and ordinal, such as "cuda:0", or what a wrapper calls itself.
    #[getter]
    fn name(&self) -> &str {
        self.inner.name()
    }

    /// The devices that it wraps. A plugin's device has none.
    #[getter]
    fn members(&self, py: Python<'_>) -> PyResult<Vec<Py<Self>>> {
        self.inner.members().iter().map(|member| self.sibling(py, member.clone())).collect()
    }

    /// How many eager ops on this stream have run on the CPU, wholly or in part.
    #[getter]
    fn fallbacks(&self) -> u64 {
        self.inner.fallbacks()
    }

    /// Runs an op here: one of ONNX's in its newest meaning, or a plugin's as "com.example.Foo".
    ///
    /// `None` leaves an optional input out, and keywords are the op's attributes. With `outputs`,
    /// the result is a list of that many tensors.
    #[pyo3(signature = (op, /, *inputs, outputs = None, **attributes))]
    fn call<'py>(
        slf: &Bound<'py, Self>,
        op: &str,
        inputs: Vec<Option<Operand<'py>>>,
        outputs: Option<usize>,
        attributes: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, device) = (slf.py(), &slf.get().inner);
        let inputs = by_name::inputs(slf, inputs)?;
        let inputs: Vec<_> =
            inputs.iter().map(|input| Some(&input.as_ref()?.get().inner)).collect();
        let attributes = by_name::attributes(attributes)?;
        let attributes: Vec<(&str, Attribute)> =
            attributes.iter().map(|(name, value)| (&**name, value.clone())).collect();
        let count = outputs.unwrap_or(1);
        let results = call::ops(py, || device.call_many(op, &inputs, &attributes, count))?;
        let results = Tensor::all(slf, results)?.into_pyobject(py)?;
        if outputs.is_some() { Ok(results) } else { results.get_item(0) }
    }

    /// The same device with a stream of its own, whose work may overlap this one's.
    ///
    /// Tensors pass freely between streams. A synchronous device returns itself.
    fn new_stream(&self, py: Python<'_>) -> PyResult<Py<Self>> {
        self.sibling(py, call::detached(py, || self.inner.new_stream())?)
    }

    /// Waits for the work that is queued on this stream.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        Ok(call::interruptible(py, |_| self.inner.synchronize())?)
    }

    /// How much of the device's memory this runtime has.
    fn memory<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (memory, fields) = (call::detached(py, || self.inner.memory())?, PyDict::new(py));
        fields.set_item("in_use", memory.in_use)?;
        fields.set_item("cached", memory.cached)?;
        fields.set_item("free", memory.free)?;
        py.import("plugbay._reports")?.call_method("MemoryUse", (), Some(&fields))
    }

    /// Waits for every stream, and gives the memory that is cached for reuse back to the device.
    fn release_cached_memory(&self, py: Python<'_>) -> PyResult<()> {
        Ok(call::detached(py, || self.inner.release_cached_memory())?)
    }

    /// Makes a tensor on this parallel device from a part for each member.
    fn pack<'py>(slf: &Bound<'py, Self>, parts: Vec<Operand<'py>>) -> PyResult<Tensor> {
        let device = &slf.get().inner;
        let cpu = Runtime::device(slf.get().runtime.bind(slf.py()), "cpu:0")?.into_bound(slf.py());
        let parts = parts.into_iter().map(|part| part.on(&cpu)).collect::<PyResult<Vec<_>>>()?;
        let parts = Tensor::inners(&parts);
        Tensor::new(slf, call::ops(slf.py(), || device.pack(&parts))?)
    }

    /// Cuts a tensor along an axis into a part for each member of this parallel device.
    ///
    /// If they cannot be equal, the first parts are one longer.
    #[pyo3(signature = (tensor, axis = 0))]
    fn shard<'py>(slf: &Bound<'py, Self>, tensor: Operand<'py>, axis: i64) -> PyResult<Tensor> {
        let cpu = Runtime::device(slf.get().runtime.bind(slf.py()), "cpu:0")?.into_bound(slf.py());
        let tensor = tensor.on(&cpu)?;
        let (device, tensor) = (&slf.get().inner, &tensor.get().inner);
        Tensor::new(slf, call::ops(slf.py(), || device.shard(tensor, axis))?)
    }

    /// A tensor of a NumPy array that is laid out as a tensor is. The CPU shares its memory.
    /// One that `is_private` is a new copy, which the caller lets go of.
    #[pyo3(signature = (array, is_private = false))]
    pub(crate) fn _upload(
        slf: &Bound<'_, Self>,
        array: &Bound<'_, PyAny>,
        is_private: bool,
    ) -> PyResult<Tensor> {
        let (device, array) = (slf.get(), arrays::share(array)?);
        let upload = || match is_private {
            // SAFETY: the package says so only of an array that it has just made.
            true => unsafe { device.inner.upload_private(array.clone()) },
            false => device.inner.upload(&array),
        };
        let py = slf.py();
        Tensor::new(
            slf,
            if device.is_cpu { call::finish(py, upload()) } else { call::detached(py, upload) }?,
        )
    }

    fn _full(slf: &Bound<'_, Self>, shape: Shape, value: f64, dtype: Dtype) -> PyResult<Tensor> {
        let device = &slf.get().inner;
        Tensor::new(slf, call::ops(slf.py(), || device.full(dtype.0, &shape.0, value))?)
    }

    /// Whether it takes work in this process, which after a fork only some do.
    pub(crate) fn _is_usable(&self) -> bool {
        self.inner.upload(&Array::vector([0_u8; 0])).is_ok()
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.inner == other.inner
    }

    fn __hash__(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one(&self.inner)
    }

    fn __str__(&self) -> &str {
        self.inner.name()
    }

    fn __repr__(&self) -> String {
        format!("<plugbay.Device {}>", self.inner.name())
    }

    /// A plugin's device pickles as its runtime and its name.
    fn __reduce__<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyTuple>)> {
        let name = self.inner.name();
        if !self.inner.members().is_empty() {
            let message = format!(
                "{name} is a wrapper, which cannot be pickled; make it in the other process"
            );
            return Err(PyTypeError::new_err(message));
        }
        Ok((self.runtime.bind(py).getattr("device")?, PyTuple::new(py, [name])?))
    }
}
