//! The inspector, and wrappers that users write.

use std::sync::{Arc, Mutex};

use plugbay::wrappers::{Call, Inspector, Wrapper};
use plugbay::{Code, DType, Model, Tape, formats};

use super::*;

/// Makes each result of one op wrong by a factor.
struct Skewed(&'static str, f64);

impl Wrapper for Skewed {
    fn call(&self, call: &Call<'_>) -> Result<Vec<Vec<Tensor>>> {
        let outputs = call.forward(0)?;
        Ok(vec![if call.op().as_deref() == Some(self.0) {
            vec![(&outputs[0] * self.1)?]
        } else {
            outputs
        }])
    }
}

fn logging(inspector: Inspector, inner: &Device) -> (Device, Arc<Mutex<Vec<String>>>) {
    let lines = Arc::<Mutex<Vec<String>>>::default();
    let sink = Arc::clone(&lines);
    (inspector.log(move |line| sink.lock().unwrap().push(line.into())).wrap(inner).unwrap(), lines)
}

#[test]
fn each_op_is_logged_and_so_is_its_gradient() -> Result<()> {
    let (device, lines) = logging(Inspector::new(), &three()[1]);
    let (x, tape) = (vector(&device, &[0.0, 0.0]), Tape::new());
    assert_eq!(floats(&x.softmax(0)?), [0.5, 0.5]);
    failure(&x + vector(&device, &[1.0; 3]), &["Add"]);
    tape.watch(&x)?;
    let y = tape.record(|| x.sin())?;
    assert_eq!(
        floats(&tape.gradient_with(&[(&y, &vector(&device, &[2.0, 3.0]))], &[&x])?[0]),
        [2.0, 3.0]
    );
    let lines = lines.lock().unwrap();
    assert_eq!(lines[0], "Softmax(float32[2], axis=0) -> float32[2]");
    assert!(lines[1].starts_with("Add(float32[2], float32[3]): failed: "), "{}", lines[1]);
    assert!(lines[2..].iter().map(|line| &line[..3]).eq(["Sin", "Cos", "Mul"]), "{lines:?}");
    Ok(())
}

#[test]
fn verifying_names_the_first_op_that_differs() -> Result<()> {
    let inner = Device::wrap("skewed", &three()[1..2], Skewed("Exp", 1.001))?;
    let inspector = Inspector::new().verify();
    let x = vector(&inspector.wrap(&inner)?, &[-1000.0, 0.0, 1.0]);
    let error = failure(
        (&x + &x)?.exp(),
        &["Exp(float32[3])", "on skewed differs", "2 of 3 elements", "at [1], is 1.001", "not 1.0"],
    );
    assert_eq!((error.code(), inspector.tally().matched), (Code::DataLoss, 1));
    assert!(x.to(&inspector.clone().tolerance(0.01).wrap(&inner)?)?.exp().is_ok());
    failure(inspector.tolerance(-1.0).wrap(&inner), &["tolerance"]);
    Ok(())
}

#[test]
fn verifying_allows_for_cancellation_in_sums_and_for_no_more() -> Result<()> {
    let terms = |skew| {
        let inner = Device::wrap("skewed", &[cpu()], Skewed("ReduceSum", skew))?;
        vector(&Inspector::new().verify().wrap(&inner)?, &[1000.0, 1.0, -1000.0]).sum(&[], false)
    };
    assert!(terms(1.001).is_ok());
    failure(terms(1.1), &["ReduceSum", "differs"]);
    Ok(())
}

#[test]
fn a_model_is_verified_with_the_fused_ops_that_its_plan_has() -> Result<()> {
    let runtime = isolated().build()?;
    let (cpu, model) =
        (runtime.device("cpu")?, Model::load(&runtime, format!("{DIGITS}/model.onnx"))?);
    let images =
        cpu.upload(&formats::read_tensor(runtime.files(), format!("{DIGITS}/images.npy"), "")?)?;
    let (device, lines) = logging(Inspector::new().verify(), &cpu);
    assert_eq!(model.call(&device, &[&images])?[0].to_vec::<i64>()?, Vec::from_iter(0..10));
    let fused = lines.lock().unwrap()[2].clone();
    assert!(
        fused.starts_with("Gemm node #2: plugbay.FusedMatMul(")
            && fused.ends_with("matches the CPU"),
        "{fused}"
    );

    let wrong = Inspector::new().verify().wrap(&Device::wrap(
        "skewed",
        &[cpu],
        Skewed("Softmax", 0.99),
    )?)?;
    failure(model.call(&wrong, &[&images]), &["Softmax node #5", "differs"]);
    Ok(())
}

#[test]
fn a_wrapper_that_gives_the_wrong_number_of_outputs_is_blamed() -> Result<()> {
    struct Silent;
    impl Wrapper for Silent {
        fn call(&self, _: &Call<'_>) -> Result<Vec<Vec<Tensor>>> {
            Ok(vec![vec![]])
        }
    }
    failure(
        vector(&Device::wrap("silent", &[cpu()], Silent)?, &[1.0]).exp(),
        &["wrapper silent must give 1 outputs"],
    );
    Ok(())
}

#[test]
fn verifying_catches_a_wrong_sum_whose_terms_overflow_float16() -> Result<()> {
    let cpu = cpu();
    let x = vector(&cpu, &[40000.0, -40000.0, 1024.0]).cast(DType::F16)?;
    let inner = Device::wrap("skewed", &[cpu], Skewed("ReduceSum", 2.0))?;
    let x = x.to(&Inspector::new().verify().wrap(&inner)?)?;
    failure(x.sum(&[], false), &["ReduceSum", "differs"]);
    Ok(())
}

#[test]
fn a_model_whose_weights_are_on_the_inspector_is_still_verified_as_planned() -> Result<()> {
    let runtime = isolated().build()?;
    let cpu = runtime.device("cpu")?;
    let (device, lines) = logging(Inspector::new().verify(), &cpu);
    let model = Model::load(&runtime, format!("{DIGITS}/model.onnx"))?;
    let images = cpu.full(DType::F32, &[1, 8, 8], 4.0)?;
    model.with_weights(&model.weights(&device)?)?.call(&device, &[&images])?;
    assert!(lines.lock().unwrap().iter().any(|line| line.contains("plugbay.FusedMatMul(")));
    Ok(())
}
