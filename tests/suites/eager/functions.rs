//! Tracing, calling, printing and saving functions.

use plugbay::{DType, Dim, Function, Model, Route, Tape, ValueInfo, custom_gradient, formats};

use super::*;

fn rows(name: &str, columns: i64) -> ValueInfo {
    ValueInfo::new(name, DType::F32, [Dim::from("batch"), columns.into()])
}

/// A layer, its weights, and an input for it.
fn layer(device: &Device) -> Result<(Function, [Tensor; 2], Tensor)> {
    let (w, b) =
        (device.tensor_of(&[2, 2], [1.0_f32, 0.0, -1.0, 2.0])?, vector(device, &[0.5, -9.0]));
    let function = Function::trace(device, &[rows("x", 2)], &["y"], |x| {
        let _unused = x[0].exp()?;
        let hidden = (x[0].matmul(&w.named("w").transpose(0, 1)?)? + &b)?;
        Ok(vec![(hidden.named("hidden").relu()? * 2.0)?.sum(&[1], false)?])
    })?;
    Ok((function, [w, b], device.tensor_of(&[2, 2], [1.0_f32, 2.0, 3.0, 8.0])?))
}

#[test]
fn a_traced_function_runs_planned_on_any_device_at_any_batch_size() -> Result<()> {
    let [cpu, first, second] = three();
    let (function, _, x) = layer(&first)?;
    for device in [&cpu, &first, &second] {
        let y = function.call(device, &[&x])?.remove(0);
        assert_eq!((y.device().name(), floats(&y)), (device.name(), vec![3.0, 15.0]));
        assert_eq!(floats(&function.call(device, &[&x.slice(0, 1..)?])?[0]), [15.0]);
    }
    let nodes = function.plan(&cpu, &Default::default())?.nodes();
    let route = |op: &str| nodes.iter().find(|node| node.op == op).map(|node| node.route);
    assert_eq!(
        [route("Transpose"), route("MatMul"), route("Exp")],
        [Some(Route::Folded), Some(Route::Fused), None]
    );
    failure(function.call(&cpu, &[]), &["takes (x: float32[batch, 2])", "0 inputs"]);
    failure(function.call(&cpu, &[&x.cast(DType::F64)?]), &["\"x\" must be float32[batch, 2]"]);
    Ok(())
}

#[test]
fn it_prints_one_op_a_line() -> Result<()> {
    let printed = "\
function(x: float32[batch, 2]) -> (y: float32[?]) {
    weight w: float32[2, 2]
    weight w1: float32[2]
    v1: float32[2, 2] = Transpose(w, perm=[1, 0])
    v2: float32[?, 2] = MatMul(x, v1)
    hidden: float32[?, 2] = Add(v2, w1)
    v3: float32[?, 2] = Relu(hidden)
    v4: float32[?, 2] = Mul(v3, 2.0)
    y: float32[?] = ReduceSum(v4, [1], keepdims=0)
}";
    assert_eq!(layer(&cpu())?.0.to_string(), printed);
    Ok(())
}

#[test]
fn gradients_reach_the_tensors_that_a_trace_captured() -> Result<()> {
    let cpu = cpu();
    let ((function, [w, b], x), tape) = (layer(&cpu)?, Tape::new());
    [&w, &b].iter().try_for_each(|weight| tape.watch(weight))?;
    let y = tape.record(|| function.call(&cpu, &[&x]))?;
    let found = tape.gradient(&y[0], &[&w, &b])?;
    assert_eq!(
        (floats(&found[0]), floats(&found[1])),
        (vec![8.0, 20.0, 6.0, 16.0], vec![4.0, 2.0])
    );
    Ok(())
}

#[test]
fn a_trace_keeps_custom_gradients_and_detaching() -> Result<()> {
    let cpu = cpu();
    let function = Function::trace(&cpu, &[ValueInfo::new("x", DType::F32, [1])], &["y"], |x| {
        let reversed =
            custom_gradient(&[&x[0]], |x| Ok(x.to_vec()), |_, _, g| Ok(vec![Some((-&g[0])?)]))?;
        Ok(vec![(&reversed[0] * x[0].detach())?])
    })?;
    let (x, tape) = (vector(&cpu, &[3.0]), Tape::new());
    assert_eq!(floats(&function.call(&cpu, &[&x])?[0]), [9.0]);
    tape.watch(&x)?;
    assert_eq!(
        floats(&tape.gradient(&tape.record(|| function.call(&cpu, &[&x]))?[0], &[&x])?[0]),
        [-3.0]
    );
    Ok(())
}

#[test]
fn weights_are_replaced_by_name_and_saved_as_they_now_are() -> Result<()> {
    let (runtime, folder) = (isolated().build()?, tempfile::tempdir()?);
    let cpu = runtime.device("cpu")?;
    let (function, _, x) = layer(&cpu)?;
    let changed = function.with_weights(&[("w1", vector(&cpu, &[0.0, 0.0]))])?;
    let path = folder.path().join("new/layer.onnx");
    changed.save(&runtime, &path)?;
    assert_eq!(floats(&Model::load(&runtime, &path)?.call(&cpu, &[&x])?[0]), [8.0, 32.0]);
    assert_eq!(floats(&function.call(&cpu, &[&x])?[0]), [3.0, 15.0]);
    failure(function.with_weights(&[("w2", x.clone())]), &["no weight \"w2\"", "w, w1"]);
    failure(function.with_weights(&[("w1", x)]), &["must be float32[2]", "float32[2, 2]"]);
    Ok(())
}

#[test]
fn intermediate_values_are_asked_for_by_name() -> Result<()> {
    let (runtime, folder) = (isolated().build()?, tempfile::tempdir()?);
    let cpu = runtime.device("cpu")?;
    let (function, _, x) = layer(&cpu)?;
    let found = function.with_outputs(&["hidden", "x"])?.call(&cpu, &[&x])?;
    assert_eq!((floats(&found[0]), floats(&found[1])), (vec![1.5, -6.0, 3.5, 4.0], floats(&x)));
    failure(function.with_outputs(&["hiden"]), &["did you mean \"hidden\""]);

    let model = Model::load(&runtime, format!("{DIGITS}/model.onnx"))?;
    assert!(model.values().take(3).eq(["scaled", "pixels", "hidden"]));
    model.with_outputs(&["scaled"])?.save(&runtime, folder.path().join("part.onnx"))?;
    let part = Model::load(&runtime, folder.path().join("part.onnx"))?;
    assert_eq!(part.outputs()[0].to_string(), "float32[?, 8, 8]");
    assert_eq!(
        floats(&part.call(&cpu, &[&cpu.full(DType::F32, &[1, 8, 8], 4.0)?])?[0]),
        [0.25; 64]
    );
    Ok(())
}

#[test]
fn a_loaded_model_is_called_inside_a_trace() -> Result<()> {
    let runtime = isolated().build()?;
    let (cpu, model) =
        (runtime.device("cpu")?, Model::load(&runtime, format!("{DIGITS}/model.onnx"))?);
    let outer = Function::trace(&cpu, &[rows("pixels", 64)], &["next"], |x| {
        Ok(vec![(&model.call(&cpu, &[&x[0].reshape(&[-1, 8, 8])?])?[0] + 1.0)?])
    })?;
    let images =
        cpu.upload(&formats::read_tensor(runtime.files(), format!("{DIGITS}/images.npy"), "")?)?;
    assert_eq!(
        outer.call(&cpu, &[&images.flatten(1)?])?[0].to_vec::<i64>()?,
        Vec::from_iter(1..=10)
    );
    assert!(outer.weights(&cpu)?.iter().any(|(name, _)| name == "hidden_weight"));
    assert!(
        outer.to_string().contains("= Gemm(") && !outer.to_string().contains("Softmax"),
        "{outer}"
    );
    Ok(())
}

#[test]
fn outputs_may_be_inputs_constants_or_repeats() -> Result<()> {
    let cpu = cpu();
    let w = vector(&cpu, &[7.0]);
    let function = Function::trace(
        &cpu,
        &[ValueInfo::new("x", DType::F32, [1])],
        &["a", "b", "c", "d"],
        |x| {
            let negated = (-&x[0])?;
            Ok(vec![x[0].clone(), w.clone(), negated.clone(), negated])
        },
    )?;
    let outputs = function.call(&cpu, &[&vector(&cpu, &[2.0])])?;
    assert_eq!(outputs.iter().flat_map(floats).collect::<Vec<_>>(), [2.0, 7.0, -2.0, -2.0]);
    Ok(())
}

#[test]
fn what_a_trace_cannot_do_is_refused_with_the_reason() -> Result<()> {
    let (cpu, inputs) = (cpu(), [rows("x", 2)]);
    failure(
        Function::trace(&cpu, &inputs, &["y"], |x| x[0].item().map(|_| vec![])),
        &["belongs to a trace"],
    );
    failure(Function::trace(&cpu, &inputs, &["y"], |_| Ok(vec![])), &["0 tensors", "1 outputs"]);
    failure(
        Function::trace(&cpu, &inputs, &["x"], |x| Ok(x.to_vec())),
        &["name of their own", "\"x\""],
    );
    failure(
        Function::trace(&cpu, &inputs, &["y"], |x| Ok(vec![(&x[0] + vector(&cpu, &[1.0; 3]))?])),
        &["Add", "[3]"],
    );
    let mut leaked = None;
    Function::trace(&cpu, &inputs, &["y"], |x| {
        failure(Function::trace(&cpu, &[], &["z"], |_| Ok(vec![x[0].exp()?])), &["another trace"]);
        leaked = Some(x[0].clone());
        Ok(x.to_vec())
    })?;
    let leaked = leaked.unwrap();
    failure(leaked.exp(), &["Exp", "belongs to a trace"]);
    failure(layer(&cpu)?.0.call(&cpu, &[&leaked]), &["belongs to a trace"]);
    Ok(())
}
