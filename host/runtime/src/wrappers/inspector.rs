//! The wrapper that logs each op, or checks it against the CPU.

use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::comparison::{Difference, Slack, compare, default_tolerance};
use super::non_finite::Findings;
use super::{Call, Wrapper};
use crate::ops::Type;
use crate::{Array, Code, DType, Device, Error, Result, Tensor, escape};

/// The ops whose results are sums of products of their inputs, and so may cancel.
const SUMS: &[&str] = &[
    "AveragePool",
    "Conv",
    "ConvTranspose",
    "CumSum",
    "Einsum",
    "Gemm",
    "MatMul",
    "ReduceMean",
    "ReduceSum",
    "plugbay.FusedConv",
    "plugbay.FusedMatMul",
];

type Sink = dyn Fn(&str) + Send + Sync;

/// Makes a device that runs each op on another, and logs it, checks it against the CPU, or both.
///
/// ```
/// # let runtime = plugbay::Runtime::new()?;
/// # let mine = runtime.device("cpu")?;
/// use plugbay::wrappers::Inspector;
///
/// let device = Inspector::new().verify().log(|line| eprintln!("{line}")).wrap(&mine)?;
/// let x = device.tensor_of(&[2], [1.0_f32, 2.0])?;
/// (&x + &x)?; // Logs "Add(float32[2], float32[2]) -> float32[2]: matches the CPU"
/// # Ok::<(), plugbay::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Inspector {
    log: Option<Arc<Sink>>,
    verify: bool,
    tolerance: Option<f64>,
    reference: Option<Device>,
    /// Of ops that matched, and of those that could not be checked. Clones share them.
    counts: Arc<[AtomicU64; 2]>,
    findings: Arc<Mutex<Findings>>,
}

/// What an [`Inspector`] has verified so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// The ops whose results matched the CPU's.
    pub matched: u64,
    /// The ops that are random, or that the CPU cannot run.
    pub unchecked: u64,
}

impl Inspector {
    /// One that only forwards.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives `sink` a line for each op: its name, types, attributes and outcome.
    pub fn log(self, sink: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { log: Some(Arc::new(sink)), ..self }
    }

    /// Runs each op on the CPU too, from the same inputs, so that errors do not add up. The first
    /// whose result differs fails with `DataLoss`, naming the op, its kernels and the element.
    pub fn verify(self) -> Self {
        Self { verify: true, ..self }
    }

    /// The relative error that verifying allows in floating-point results. By default it is 1e-10 for
    /// `float64`, 1e-4 for `float32`, 4e-3 for `float16` and 3e-2 for `bfloat16`.
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance: Some(tolerance), ..self }
    }

    /// Verifies against this device first, and against the CPU only for the ops that it lacks. A
    /// plugin's kernel for the CPU needs that: give the CPU of a runtime without the plugin.
    pub fn against(self, reference: &Device) -> Self {
        Self { reference: Some(reference.clone()), ..self }
    }

    /// The device, around `inner`.
    pub fn wrap(&self, inner: &Device) -> Result<Device> {
        if let Some(tolerance) = self.tolerance.filter(|value| !(0.0..1.0).contains(value)) {
            return Err(Error::invalid(format!(
                "the tolerance is {tolerance}, but must be from 0 to below 1"
            )));
        }
        Device::wrap(&format!("inspected({inner:?})"), std::slice::from_ref(inner), self.clone())
    }

    /// The counts, over every device that this or a clone has made.
    pub fn tally(&self) -> Tally {
        let [matched, unchecked] =
            self.counts.each_ref().map(|count| count.load(Ordering::Relaxed));
        Tally { matched, unchecked }
    }

    /// Of the ops verified so far, a line for the first that made an infinity from finite inputs, and
    /// one for the first that gave a NaN. Neither fails the op, since a mask may be meant to be −∞.
    pub fn non_finite(&self) -> Vec<String> {
        self.findings().lines().iter().map(|line| escape::message(line)).collect()
    }

    fn findings(&self) -> MutexGuard<'_, Findings> {
        self.findings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What there is to say of results that do not differ.
    fn check(&self, call: &Call<'_>, outputs: &[Tensor], kernels: &[String]) -> Result<String> {
        let (device, inputs) = (&call.members()[0], call.inputs(0));
        let arrays =
            |tensors: &[Tensor]| tensors.iter().map(Tensor::to_array).collect::<Result<Vec<_>>>();
        let unchecked = |reason: &str| {
            self.counts[1].fetch_add(1, Ordering::Relaxed);
            Ok(format!(": not checked, as {reason}"))
        };
        let got = arrays(outputs)?;
        let given = inputs.iter().flatten().filter(|input| input.dtype().is_float());
        let given = given.map(|input| input.to_array()).collect::<Result<Vec<_>>>()?;
        let op = (call.node(), call.is_elementwise());
        self.findings().note(op, [&given, &got], || signature(call, outputs));
        if !call.is_pure() {
            return unchecked("it is random or has effects");
        }
        let mut reference = self.reference.as_ref().unwrap_or(device.cpu());
        let mut outcome = call.run(reference, &inputs);
        if outcome.as_ref().is_err_and(|error| error.code() == Code::Unimplemented)
            && !device.is_cpu()
        {
            reference = device.cpu();
            outcome = call.run(reference, &inputs);
        }
        let wanted = match outcome {
            Err(error) if error.code() == Code::Unimplemented => {
                return unchecked("the CPU cannot run it");
            }
            outcome => arrays(&outcome.map_err(|error| {
                error.context(format_args!("{device:?} gave a result, but the CPU refuses"))
            })?)?,
        };
        for (index, (got, wanted)) in got.iter().zip(&wanted).enumerate() {
            let tolerance = self.tolerance.unwrap_or_else(|| default_tolerance(wanted.dtype()));
            let slack = if call.is_elementwise() { Slack::Element } else { Slack::Tensor };
            let mut difference = compare(got, wanted, tolerance, slack);
            if difference.is_some()
                && wanted.dtype().is_float()
                && SUMS.contains(&&*call.op().unwrap_or_default())
            {
                let terms = magnitudes(call, &inputs, reference)?;
                difference = compare(got, wanted, tolerance, Slack::Terms(&terms));
            }
            if let Some(difference) = difference {
                return Err(differs(call, outputs, kernels, index, &difference));
            }
        }
        self.counts[0].fetch_add(1, Ordering::Relaxed);
        Ok(": matches the CPU".into())
    }
}

impl Wrapper for Inspector {
    fn call(&self, call: &Call<'_>) -> Result<Vec<Vec<Tensor>>> {
        let outcome = call.forward_as_planned(0).and_then(|(outputs, kernels)| {
            let verdict =
                if self.verify { self.check(call, &outputs, &kernels)? } else { String::new() };
            Ok((outputs, verdict))
        });
        if let Some(log) = &self.log {
            let node = call.node().map_or_else(String::new, |node| format!("{node}: "));
            log(&escape::message(&match &outcome {
                Ok((outputs, verdict)) => format!("{node}{}{verdict}", signature(call, outputs)),
                Err(error) => format!("{node}{}: failed: {error}", signature(call, &[])),
            }));
        }
        Ok(vec![outcome?.0])
    }
}

/// The result for the inputs' absolute values: the size of the terms that each element sums.
fn magnitudes(call: &Call<'_>, inputs: &[Option<&Tensor>], cpu: &Device) -> Result<Array> {
    let absolute = |tensor: &Tensor| match tensor.dtype() {
        // Terms that cancel may add up to more than it holds.
        DType::F16 => tensor.to(cpu)?.cast(DType::F32)?.abs(),
        dtype if dtype.is_float() => tensor.to(cpu)?.abs(),
        _ => Ok(tensor.clone()),
    };
    let inputs =
        inputs.iter().map(|input| input.map(absolute).transpose()).collect::<Result<Vec<_>>>()?;
    call.run(cpu, &inputs.iter().map(Option::as_ref).collect::<Vec<_>>())?[0].to_array()
}

/// As in `Gather(float32[3, 2], int64[1], axis=0) -> float32[1, 2]`.
fn signature(call: &Call<'_>, outputs: &[Tensor]) -> String {
    let shown = |tensor: &Tensor| Type::to_string(&tensor.ty());
    let inputs = call.inputs(0).into_iter().map(|input| input.map_or_else(|| "_".into(), shown));
    let attributes = call.attributes().into_iter().map(|(name, value)| format!("{name}={value}"));
    let arguments: Vec<_> = inputs.chain(attributes).collect();
    let mut text = format!("{}({})", call.op().unwrap_or_default(), arguments.join(", "));
    if !outputs.is_empty() {
        _ = write!(text, " -> {}", outputs.iter().map(shown).collect::<Vec<_>>().join(", "));
    }
    text
}

fn differs(
    call: &Call<'_>,
    outputs: &[Tensor],
    kernels: &[String],
    index: usize,
    difference: &Difference,
) -> Error {
    let mut distinct: Vec<&str> = Vec::new();
    kernels
        .iter()
        .for_each(|kernel| distinct.extend((!distinct.contains(&&**kernel)).then_some(&**kernel)));
    let kernels = if distinct.is_empty() {
        String::new()
    } else {
        format!("; its kernels are {}", distinct.join(", "))
    };
    let (device, signature) = (&call.members()[0], signature(call, outputs));
    let message = format!(
        "{signature} on {device:?} differs from the CPU\n  in output {index}, {difference}{kernels}"
    );
    Error::new(Code::DataLoss, message)
}
