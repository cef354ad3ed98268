//! The descriptors of cuDNN 9's graph API. The numbers are those of `cudnn_graph.h`.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use plugbay_api::{Code, Error, Result};

use crate::nvidia::search::Library;
use crate::nvidia::{text, too_old};

pub type Raw = *mut c_void;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Functions {
            pub fn new(library: &Library) -> Result<Self> {
                // SAFETY: each type is that of the header.
                Ok(unsafe { Self { $($name: library.function(stringify!($name)).map_err(too_old)?,)* } })
            }
        }
    };
}

functions! {
    cudnnGetVersion() -> usize;
    cudnnGetCudartVersion() -> usize;
    cudnnGetErrorString(u32) -> *const c_char;
    cudnnCreate(*mut Raw) -> u32;
    cudnnDestroy(Raw) -> u32;
    cudnnSetStream(Raw, Raw) -> u32;
    cudnnBackendCreateDescriptor(c_int, *mut Raw) -> u32;
    cudnnBackendDestroyDescriptor(Raw) -> u32;
    cudnnBackendSetAttribute(Raw, c_int, c_int, i64, *const c_void) -> u32;
    cudnnBackendGetAttribute(Raw, c_int, c_int, i64, *mut i64, *mut c_void) -> u32;
    cudnnBackendFinalize(Raw) -> u32;
    cudnnBackendExecute(Raw, Raw, Raw) -> u32;
}

impl Functions {
    /// Whatever cuDNN does not support is `Unimplemented`.
    pub fn check(&self, function: &str, status: u32) -> Result<()> {
        let code = match status {
            0 => return Ok(()),
            3000..4000 => Code::Unimplemented,
            4003 | 4004 => Code::ResourceExhausted,
            _ => Code::Internal,
        };
        // SAFETY: any status has a static string.
        let name = unsafe { text((self.cudnnGetErrorString)(status)) };
        Err(Error::new(code, format!("{function} gave {}", name.unwrap_or(status.to_string()))))
    }
}

macro_rules! call {
    ($functions:expr, $name:ident($($argument:expr),*)) => {
        $functions.check(stringify!($name), ($functions.$name)($($argument),*))
    };
}
pub(super) use call;

#[derive(Clone, Copy)]
pub enum Kind {
    Pointwise = 0,
    Convolution = 1,
    Engine = 2,
    EngineConfig = 3,
    Heuristics = 4,
    Plan = 5,
    ConvolutionOperation = 10,
    PointwiseOperation = 13,
    Graph = 15,
    VariantPack = 16,
    Tensor = 17,
}

#[derive(Clone, Copy)]
pub enum Attribute {
    PointwiseMode = 0,
    PointwisePrecision = 1,
    PointwiseNans = 2,
    ComputeType = 100,
    ConvolutionMode = 101,
    Dilations = 102,
    FilterStrides = 103,
    PostPaddings = 104,
    PrePaddings = 105,
    SpatialRank = 106,
    HeuristicsMode = 200,
    HeuristicsGraph = 201,
    HeuristicsResults = 202,
    ConfigEngine = 300,
    PlanHandle = 400,
    PlanConfig = 401,
    PlanWorkspace = 402,
    Alpha = 700,
    Beta = 701,
    Convolution = 702,
    ConvolutionW = 703,
    ConvolutionX = 704,
    ConvolutionY = 705,
    Pointwise = 750,
    PointwiseX = 751,
    PointwiseB = 752,
    PointwiseY = 753,
    GraphHandle = 800,
    GraphOperations = 801,
    Alignment = 900,
    DataType = 901,
    Dimensions = 902,
    Strides = 903,
    Id = 906,
    IsVirtual = 907,
    PackIds = 1000,
    PackAddresses = 1001,
    PackWorkspace = 1003,
    EngineIndex = 1301,
    NumericalNotes = 1303,
    BehaviorNotes = 1305,
}

/// The types of attribute that C holds as an `int`.
#[derive(Clone, Copy)]
pub enum Enum {
    DataType = 1,
    ConvolutionMode = 7,
    HeuristicsMode = 8,
    NanPropagation = 10,
    NumericalNote = 11,
    PointwiseMode = 14,
    BehaviorNote = 19,
}

const INT64: c_int = 3;
const DESCRIPTOR: c_int = 15;

pub enum Value<'a> {
    Handle(Raw),
    Bool(bool),
    Int(i64),
    Ints(&'a [i64]),
    Float(f32),
    Addresses(&'a [u64]),
    Of(Enum, c_int),
    Descriptors(&'a [Raw]),
}

/// Owns descriptors, which refer to earlier ones, and destroys them from the last to the first.
pub struct Descriptors {
    functions: Arc<Functions>,
    all: Vec<Raw>,
}

impl Descriptors {
    pub fn new(functions: &Arc<Functions>) -> Self {
        Self { functions: Arc::clone(functions), all: Vec::new() }
    }

    fn blank(&mut self, kind: Kind) -> Result<Raw> {
        let mut raw = ptr::null_mut();
        // SAFETY: the result has a place.
        unsafe { call!(self.functions, cudnnBackendCreateDescriptor(kind as c_int, &mut raw))? };
        self.all.push(raw);
        Ok(raw)
    }

    /// Makes a descriptor and finalizes it.
    ///
    /// # Safety
    /// Handles and descriptors among the values outlive it.
    pub unsafe fn add(&mut self, kind: Kind, values: &[(Attribute, Value<'_>)]) -> Result<Raw> {
        fn elements<T>(values: &[T]) -> (i64, *const c_void) {
            (values.len() as i64, values.as_ptr().cast())
        }
        let (raw, one) = (self.blank(kind)?, std::slice::from_ref::<c_int>);
        for (attribute, value) in values {
            let (ty, (count, address)) = match value {
                Value::Handle(handle) => (0, (1, ptr::from_ref(handle).cast())),
                Value::Bool(flag) => (2, (1, ptr::from_ref(flag).cast())),
                Value::Int(number) => (INT64, (1, ptr::from_ref(number).cast())),
                Value::Ints(numbers) => (INT64, elements(numbers)),
                Value::Float(number) => (4, (1, ptr::from_ref(number).cast())),
                Value::Addresses(addresses) => (6, elements(addresses)),
                Value::Of(ty, choice) => (*ty as c_int, elements(one(choice))),
                Value::Descriptors(descriptors) => (DESCRIPTOR, elements(descriptors)),
            };
            let name = *attribute as c_int;
            // SAFETY: the elements have the type that is stated.
            unsafe {
                call!(self.functions, cudnnBackendSetAttribute(raw, name, ty, count, address))?
            };
        }
        // SAFETY: the caller's promise.
        unsafe { call!(self.functions, cudnnBackendFinalize(raw)).map(|()| raw) }
    }

    /// Fills up to all of `room`, whose elements have the type `ty`, and drops the rest.
    fn get<T>(&self, raw: Raw, name: Attribute, ty: c_int, mut room: Vec<T>) -> Result<Vec<T>> {
        assert!(self.all.contains(&raw));
        let (most, mut count, place) = (room.len() as i64, 0, room.as_mut_ptr().cast());
        // SAFETY: the descriptor is alive, and cuDNN writes no more elements than it is asked for.
        unsafe {
            call!(
                self.functions,
                cudnnBackendGetAttribute(raw, name as c_int, ty, most, &mut count, place)
            )?;
        }
        room.truncate(count as usize);
        Ok(room)
    }

    pub fn int(&self, raw: Raw, name: Attribute) -> Result<i64> {
        Ok(self.get(raw, name, INT64, vec![0])?.pop().unwrap_or(0))
    }

    pub fn notes(&self, raw: Raw, name: Attribute, ty: Enum) -> Result<Vec<c_int>> {
        self.get(raw, name, ty as c_int, vec![0; 32])
    }

    /// Up to `most` descriptors that another gives.
    pub fn parts(
        &mut self,
        raw: Raw,
        name: Attribute,
        kind: Kind,
        most: usize,
    ) -> Result<Vec<Raw>> {
        let room = (0..most).map(|_| self.blank(kind)).collect::<Result<_>>()?;
        self.get(raw, name, DESCRIPTOR, room)
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        for &raw in self.all.iter().rev() {
            // SAFETY: this owns them, and queued work refers to none.
            unsafe { (self.functions.cudnnBackendDestroyDescriptor)(raw) };
        }
    }
}
