//! The target for a model's bytes: reading them, planning the result, and running that.

use std::sync::LazyLock;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use plugbay::{Array, Cancellation, DType, Device, Dim, Model, PlanOptions, Tensor, ValueInfo};

use crate::sandbox::{RUNTIME, accepted, serve};

/// A model may loop for ever, so its run is cancelled after this.
const PATIENCE: Duration = Duration::from_millis(30);

pub fn check(input: &[u8]) -> bool {
    serve(input);
    // A download is decoded by other code than a mapping.
    let [local, remote] =
        ["input", "store://bucket/input"].map(|uri| accepted(Model::load(&RUNTIME, uri)));
    assert_eq!(local.is_some(), remote.is_some());
    let Some(model) = (if input.len().is_multiple_of(2) { local } else { remote }) else {
        return false;
    };
    assert!(!model.to_string().is_empty());
    let made_up = |device: &Device, input: &ValueInfo| {
        let size = |dim: &Dim| if let Dim::Fixed(size) = dim { *size } else { 2 };
        let shape: Vec<_> = input.shape.iter().flatten().map(size).collect();
        repeated(device, (input.dtype?, &[1]), &shape)
    };
    run(&model, "cpu", made_up)
}

/// A tensor whose every element starts with these bytes. It takes no memory, whatever its shape.
pub fn repeated(device: &Device, (dtype, bytes): (DType, &[u8]), shape: &[i64]) -> Option<Tensor> {
    let mut bytes = bytes.to_vec();
    bytes.resize(dtype.size(), 0);
    let arrays = [accepted(Array::from_bytes(dtype, &[], bytes))?, Array::vector(shape)];
    let [one, shape] = arrays.map(|array| device.upload(&array).unwrap());
    accepted(device.call("Expand", &[&one, &shape], &[]))
}

/// Plans a model, and runs it twice, since a second run reuses what the first worked out.
pub fn run(
    model: &Model,
    device: &str,
    make: impl Fn(&Device, &ValueInfo) -> Option<Tensor>,
) -> bool {
    let device = RUNTIME.device(device).unwrap();
    let outcome = patiently(|| {
        let plan = accepted(model.plan(&device, &PlanOptions::default()))?;
        let inputs = plan.inputs().iter().map(|input| Some((&*input.name, make(&device, input)?)));
        let inputs = inputs.collect::<Option<Vec<_>>>()?;
        for _ in 0..2 {
            for (_, output) in accepted(plan.run(&inputs))? {
                assert_eq!(accepted(output.to_array())?.shape(), output.shape());
            }
        }
        Some(())
    });
    outcome.is_some()
}

fn patiently<T>(work: impl FnOnce() -> T) -> T {
    static WATCHED: LazyLock<Sender<Cancellation>> = LazyLock::new(|| {
        let (sender, flags) = mpsc::channel();
        thread::spawn(move || {
            let mut latest = Cancellation::default();
            loop {
                match flags.recv_timeout(PATIENCE) {
                    Ok(flag) => latest = flag,
                    Err(RecvTimeoutError::Timeout) => latest.cancel(),
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        });
        sender
    });
    let flag = Cancellation::default();
    WATCHED.send(flag.clone()).unwrap();
    flag.scope(work)
}
