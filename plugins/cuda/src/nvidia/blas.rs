//! Matrix products on cuBLASLt, in its own terms: matrices are column-major.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::sync::Arc;
use std::{mem, ptr};

use cudarc::cublaslt::sys::{
    self, cublasComputeType_t as Compute, cublasLtHandle_t as Handle,
    cublasLtMatmulAlgoConfigAttributes_t as AlgorithmKey, cublasLtMatmulDesc_t as Operation,
    cublasLtMatmulDescAttributes_t as OperationKey, cublasLtMatmulHeuristicResult_t as Choice,
    cublasLtMatmulPreference_t as Preference,
    cublasLtMatmulPreferenceAttributes_t as PreferenceKey, cublasLtMatrixLayout_t as Layout,
    cublasLtMatrixLayoutAttribute_t as LayoutKey, cublasStatus_t as Status, cudaDataType,
};
use parking_lot::Mutex;
use plugbay_api::{Code, DType, Error, Result};

use super::context::{Context, Current, Stream};
use super::errata::{Errata, Version};
use super::search::Library;
use super::{functions, text};

functions! {
    Table in sys {
        cublasLtGetVersion() -> usize;
        cublasLtCreate(*mut Handle);
        cublasLtDestroy(Handle);
        cublasLtMatmulDescCreate(*mut Operation, Compute, cudaDataType);
        cublasLtMatmulDescSetAttribute(Operation, OperationKey, *const c_void, usize);
        cublasLtMatmulDescDestroy(Operation);
        cublasLtMatrixLayoutCreate(*mut Layout, cudaDataType, u64, u64, i64);
        cublasLtMatrixLayoutSetAttribute(Layout, LayoutKey, *const c_void, usize);
        cublasLtMatrixLayoutDestroy(Layout);
        cublasLtMatmulPreferenceCreate(*mut Preference);
        cublasLtMatmulPreferenceSetAttribute(Preference, PreferenceKey, *const c_void, usize);
        cublasLtMatmulPreferenceDestroy(Preference);
        cublasLtMatmulAlgoGetHeuristic(
            Handle, Operation, Layout, Layout, Layout, Layout, Preference, c_int, *mut Choice,
            *mut c_int
        );
        cublasLtMatmulAlgoConfigGetAttribute(
            *const sys::cublasLtMatmulAlgo_t, AlgorithmKey, *mut c_void, usize, *mut usize
        );
        cublasLtMatmul(
            Handle, Operation, *const c_void, *const c_void, Layout, *const c_void, Layout,
            *const c_void, *const c_void, Layout, *mut c_void, Layout,
            *const sys::cublasLtMatmulAlgo_t, *mut c_void, usize, sys::cudaStream_t
        );
    }
}

/// The most matrices in one call. cuBLASLt puts the batch on a grid's third axis.
pub const MOST_MATRICES: i64 = 65_535;
/// The strictest alignment that cuBLASLt asks for, and the one that it assumes unless told.
const ALIGNMENT: u64 = 256;
/// What NVIDIA recommends for Hopper. A product takes only what its algorithm uses.
const WORKSPACE: u64 = 32 << 20;
/// How many algorithms are asked for, so that those with a known fault can be passed over.
const CANDIDATES: usize = 8;
/// Too little alignment for the algorithms with known faults, which need 16 bytes.
const LOW_ALIGNMENT: u32 = 8;
/// The plans are dropped when there are this many, which takes ever-changing shapes.
const MOST_PLANS: usize = 4096;

pub struct Functions {
    table: Table,
    /// Not in the table, where a status is an enum.
    describe: unsafe extern "C" fn(u32) -> *const std::ffi::c_char,
    pub version: Version,
    pub file: PathBuf,
}

impl Functions {
    pub(super) fn new(library: &Library) -> Result<Self> {
        // SAFETY: it names a status.
        let describe =
            unsafe { library.function("cublasLtGetStatusName").map_err(super::too_old)? };
        let table = Table::new(library)?;
        // SAFETY: it takes no argument, and needs no handle.
        let version = Version::new(unsafe { (table.cublasLtGetVersion)() });
        let file = library.file_of(table.cublasLtGetVersion as *const _);
        Ok(Self { table, describe, version, file })
    }

    fn is_supported(&self, function: &str, status: u32) -> Result<bool> {
        let declines = status == Status::CUBLAS_STATUS_NOT_SUPPORTED as u32
            || status == Status::CUBLAS_STATUS_ARCH_MISMATCH as u32;
        if declines { Ok(false) } else { self.check(function, status).map(|()| true) }
    }

    fn check(&self, function: &str, status: u32) -> Result<()> {
        let code = match status {
            0 => return Ok(()),
            _ if status == Status::CUBLAS_STATUS_ALLOC_FAILED as u32 => Code::ResourceExhausted,
            _ => Code::Internal,
        };
        // SAFETY: any status has a static string.
        let name = unsafe { text((self.describe)(status)) }.unwrap_or(format!("error {status}"));
        Err(Error::new(code, format!("{function} gave {name}")))
    }
}

macro_rules! call {
    ($functions:expr, $name:ident($($argument:expr),*)) => {
        $functions.check(stringify!($name), ($functions.table.$name)($($argument),*))
    };
}

/// Sets an attribute to a value of the type that cuBLASLt documents for it.
macro_rules! set {
    ($functions:expr, $name:ident($object:expr, $key:expr), $value:expr => $type:ty) => {{
        let value: $type = $value;
        call!($functions, $name($object, $key, (&raw const value).cast(), size_of::<$type>()))
    }};
}

/// How a batch of matrices lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Storage {
    pub rows: i64,
    pub columns: i64,
    /// The step between columns, in elements.
    pub leading: i64,
    pub batch_stride: i64,
    pub transposed: bool,
}

/// `D = op(A) · op(B) + C + bias`, all but the addresses. C lies as D does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub input: DType,
    pub output: DType,
    pub batch: i64,
    pub a: Storage,
    pub b: Storage,
    pub d: Storage,
}

/// Device addresses. `c` and `bias` are 0 if there are none.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub a: u64,
    pub b: u64,
    pub c: u64,
    pub d: u64,
    pub bias: u64,
}

/// A problem, and the alignment of A, B, C, D and the bias, or 0 for no bias.
type Key = (Problem, [u32; 5]);

/// A descriptor, and the function that destroys it.
struct Owned<T: Copy>(T, unsafe extern "C" fn(T) -> u32);

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this owns the descriptor, which queued work does not refer to.
        unsafe { self.1(self.0) };
    }
}

// SAFETY: cuBLASLt's handles and descriptors belong to no thread.
unsafe impl<T: Copy> Send for Owned<T> {}

struct Plan {
    operation: Owned<Operation>,
    /// A, B and D.
    layouts: [Owned<Layout>; 3],
    choice: Choice,
}

#[derive(Default)]
struct State {
    /// `None` where cuBLASLt has no algorithm. A plan is locked while it holds one call's bias.
    plans: HashMap<Key, Option<Arc<Mutex<Plan>>>>,
    /// Made for the first product.
    handle: Option<Owned<Handle>>,
}

pub struct Blas {
    functions: Functions,
    context: Arc<Context>,
    tf32: bool,
    pub errata: Errata,
    state: Mutex<State>,
}

impl Blas {
    pub fn new(functions: Functions, context: Arc<Context>, tf32: bool) -> Self {
        let errata = Errata { version: functions.version, capability: context.card.capability };
        Self { functions, context, tf32, errata, state: Mutex::default() }
    }

    /// Queues the product, unless cuBLASLt has no algorithm for it. `scratch` gives that many
    /// bytes, which last until the work has finished.
    ///
    /// # Safety
    /// The addresses hold what `problem` says, until the work has finished.
    pub unsafe fn multiply(
        &self,
        _: &Current,
        stream: &Stream,
        problem: &Problem,
        at: Addresses,
        scratch: impl FnOnce(usize) -> Result<u64>,
    ) -> Result<bool> {
        let c = if at.c == 0 { at.d } else { at.c };
        // What holds for every matrix of a batch.
        let alignment = |address: u64, storage: Storage, dtype: DType| {
            1 << (address | (storage.batch_stride as u64 * dtype.size() as u64) | ALIGNMENT)
                .trailing_zeros()
        };
        let alignments = [
            alignment(at.a, problem.a, problem.input),
            alignment(at.b, problem.b, problem.input),
            alignment(c, problem.d, problem.output),
            alignment(at.d, problem.d, problem.output),
            if at.bias == 0 { 0 } else { 1 << (at.bias | ALIGNMENT).trailing_zeros() },
        ];
        let Some((handle, plan)) = self.plan(&(*problem, alignments), at.bias)? else {
            return Ok(false);
        };
        let plan = plan.lock();
        let size = plan.choice.workspaceSize;
        let workspace = match size {
            0 => 0,
            _ => scratch(size + ALIGNMENT as usize)?.next_multiple_of(ALIGNMENT),
        };
        let (alpha, beta) = (1.0f32, if at.c == 0 { 0.0f32 } else { 1.0 });
        let [a_layout, b_layout, d_layout] = plan.layouts.each_ref().map(|layout| layout.0);
        // SAFETY: the caller's promise, and the plan is for this problem and these alignments.
        let status = unsafe {
            self.set_bias(plan.operation.0, at.bias)?;
            (self.functions.table.cublasLtMatmul)(
                handle,
                plan.operation.0,
                (&raw const alpha).cast(),
                at.a as _,
                a_layout,
                at.b as _,
                b_layout,
                (&raw const beta).cast(),
                c as _,
                d_layout,
                at.d as _,
                d_layout,
                &plan.choice.algo,
                workspace as _,
                size,
                stream.handle.cast(),
            )
        };
        self.functions.is_supported("cublasLtMatmul", status)
    }

    /// # Safety
    /// `operation` is alive, and no other thread is using it.
    unsafe fn set_bias(&self, operation: Operation, bias: u64) -> Result<()> {
        if bias == 0 {
            return Ok(());
        }
        let key = OperationKey::CUBLASLT_MATMUL_DESC_BIAS_POINTER;
        // SAFETY: the caller's promise.
        unsafe { set!(self.functions, cublasLtMatmulDescSetAttribute(operation, key), bias => u64) }
    }

    fn plan(&self, key: &Key, bias: u64) -> Result<Option<(Handle, Arc<Mutex<Plan>>)>> {
        let mut state = self.state.lock();
        let handle = match &state.handle {
            Some(handle) => handle.0,
            None => {
                let mut handle = ptr::null_mut();
                // SAFETY: the result has a place, and the context is current.
                let status = unsafe { (self.functions.table.cublasLtCreate)(&mut handle) };
                if !self.functions.is_supported("cublasLtCreate", status)? {
                    return Ok(None);
                }
                state.handle.insert(Owned(handle, self.functions.table.cublasLtDestroy)).0
            }
        };
        if let Some(plan) = state.plans.get(key) {
            return Ok(plan.clone().map(|plan| (handle, plan)));
        }
        if state.plans.len() >= MOST_PLANS {
            state.plans.clear();
        }
        let plan = self.choose(handle, key, bias)?.map(|plan| Arc::new(Mutex::new(plan)));
        state.plans.insert(*key, plan.clone());
        Ok(plan.map(|plan| (handle, plan)))
    }

    fn choose(
        &self,
        handle: Handle,
        (problem, alignments): &Key,
        bias: u64,
    ) -> Result<Option<Plan>> {
        let operation = self.operation(problem, bias)?;
        let layouts = [
            self.layout(problem.a, problem.input, problem.batch)?,
            self.layout(problem.b, problem.input, problem.batch)?,
            self.layout(problem.d, problem.output, problem.batch)?,
        ];
        let [a, b, d] = layouts.each_ref().map(|layout| layout.0);
        for alignments in [*alignments, alignments.map(|bytes| bytes.min(LOW_ALIGNMENT))] {
            let preference = self.preference(&alignments)?;
            // SAFETY: zeros are a valid choice.
            let (mut choices, mut found): ([Choice; CANDIDATES], _) = (unsafe { mem::zeroed() }, 0);
            let ask = self.functions.table.cublasLtMatmulAlgoGetHeuristic;
            let (wanted, places) = (CANDIDATES as c_int, choices.as_mut_ptr());
            // SAFETY: the descriptors are alive, and there is room for as many as are wanted.
            let status = unsafe {
                ask(handle, operation.0, a, b, d, d, preference.0, wanted, places, &mut found)
            };
            if !self.functions.is_supported("cublasLtMatmulAlgoGetHeuristic", status)? {
                break;
            }
            for choice in choices.into_iter().take(found as usize) {
                let algorithm = self.setting(&choice, AlgorithmKey::CUBLASLT_ALGO_CONFIG_ID)?;
                let splits =
                    self.setting(&choice, AlgorithmKey::CUBLASLT_ALGO_CONFIG_SPLITK_NUM)?;
                if !self.errata.spoils(problem, algorithm, splits) {
                    return Ok(Some(Plan { operation, layouts, choice }));
                }
            }
        }
        Ok(None)
    }

    /// One of an algorithm's 32-bit attributes.
    fn setting(&self, choice: &Choice, key: AlgorithmKey) -> Result<i32> {
        let (mut value, mut written) = (0, 0);
        let (place, size) = ((&raw mut value).cast(), size_of::<i32>());
        // SAFETY: the algorithm is cuBLASLt's own, and the results have places of the given size.
        unsafe {
            call!(
                self.functions,
                cublasLtMatmulAlgoConfigGetAttribute(&choice.algo, key, place, size, &mut written)
            )?;
        }
        Ok(value)
    }

    fn operation(&self, problem: &Problem, bias: u64) -> Result<Owned<Operation>> {
        let (functions, mut raw) = (&self.functions, ptr::null_mut());
        let compute = if self.tf32 && problem.input == DType::F32 {
            Compute::CUBLAS_COMPUTE_32F_FAST_TF32
        } else {
            Compute::CUBLAS_COMPUTE_32F
        };
        // SAFETY: the descriptor is new, and each value has its attribute's type.
        unsafe {
            call!(
                functions,
                cublasLtMatmulDescCreate(&mut raw, compute, cudaDataType::CUDA_R_32F)
            )?;
            let operation = Owned(raw, functions.table.cublasLtMatmulDescDestroy);
            for (key, storage) in [
                (OperationKey::CUBLASLT_MATMUL_DESC_TRANSA, problem.a),
                (OperationKey::CUBLASLT_MATMUL_DESC_TRANSB, problem.b),
            ] {
                // CUBLAS_OP_N is 0, and CUBLAS_OP_T is 1.
                set!(functions, cublasLtMatmulDescSetAttribute(raw, key), storage.transposed.into() => i32)?;
            }
            if bias != 0 {
                let key = OperationKey::CUBLASLT_MATMUL_DESC_EPILOGUE;
                let epilogue = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS;
                set!(functions, cublasLtMatmulDescSetAttribute(raw, key), epilogue as u32 => u32)?;
            }
            // The choice of algorithm may go by this address, but nothing promises that it does.
            self.set_bias(raw, bias).map(|()| operation)
        }
    }

    fn layout(&self, storage: Storage, dtype: DType, batch: i64) -> Result<Owned<Layout>> {
        let (functions, mut raw) = (&self.functions, ptr::null_mut());
        let Storage { rows, columns, leading, batch_stride, .. } = storage;
        let dtype = match dtype {
            DType::F16 => cudaDataType::CUDA_R_16F,
            DType::BF16 => cudaDataType::CUDA_R_16BF,
            _ => cudaDataType::CUDA_R_32F,
        };
        // SAFETY: the descriptor is new, and each value has its attribute's type.
        unsafe {
            call!(
                functions,
                cublasLtMatrixLayoutCreate(&mut raw, dtype, rows as u64, columns as u64, leading)
            )?;
            let layout = Owned(raw, functions.table.cublasLtMatrixLayoutDestroy);
            if batch > 1 {
                let key = LayoutKey::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT;
                set!(functions, cublasLtMatrixLayoutSetAttribute(raw, key), batch as i32 => i32)?;
                let key = LayoutKey::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
                set!(functions, cublasLtMatrixLayoutSetAttribute(raw, key), batch_stride => i64)?;
            }
            Ok(layout)
        }
    }

    fn preference(&self, alignments: &[u32; 5]) -> Result<Owned<Preference>> {
        use PreferenceKey::*;
        let (functions, mut raw) = (&self.functions, ptr::null_mut());
        // The other schemes add the parts of a split sum in the output's 16-bit type.
        let scheme = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        // SAFETY: the descriptor is new, and each value has its attribute's type.
        unsafe {
            call!(functions, cublasLtMatmulPreferenceCreate(&mut raw))?;
            let preference = Owned(raw, functions.table.cublasLtMatmulPreferenceDestroy);
            let key = CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            set!(functions, cublasLtMatmulPreferenceSetAttribute(raw, key), WORKSPACE => u64)?;
            for (key, value) in [
                (CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme as u32),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignments[0]),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignments[1]),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignments[2]),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignments[3]),
            ] {
                set!(functions, cublasLtMatmulPreferenceSetAttribute(raw, key), value => u32)?;
            }
            Ok(preference)
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // The handle belongs to the device that was current when it was made.
        let state = mem::take(self.state.get_mut());
        match self.context.current() {
            Ok(_current) => drop(state),
            Err(_) => mem::forget(state.handle),
        }
    }
}
