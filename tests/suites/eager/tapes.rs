//! What a tape records, keeps and refuses.

use std::thread;

use plugbay::{Code, DType, Model, Tape, custom_gradient, formats};

use super::*;

fn watching(tape: Tape, tensors: &[&Tensor]) -> Tape {
    tensors.iter().for_each(|tensor| tape.watch(tensor).unwrap());
    tape
}

#[test]
fn a_one_shot_tape_is_spent_and_a_persistent_one_is_not() -> Result<()> {
    let x = vector(&cpu(), &[3.0]);
    let (once, again) = (watching(Tape::new(), &[&x]), watching(Tape::persistent(), &[&x]));
    let (square, fourth) =
        once.record(|| again.record(|| (&x * &x).and_then(|y| Ok((y.clone(), (&y * &y)?)))))?;
    assert_eq!(floats(&once.gradient(&fourth, &[&x])?[0]), [108.0]);
    failure(once.gradient(&square, &[&x]), &["has given its gradients", "make it persistent"]);
    assert_eq!(floats(&again.gradient(&square, &[&x])?[0]), [6.0]);
    let both = again.gradient(&fourth, &[&x, &square])?;
    assert_eq!([floats(&both[0]), floats(&both[1])], [[108.0], [18.0]]);
    Ok(())
}

#[test]
fn nested_tapes_give_higher_orders() -> Result<()> {
    fn derivative(order: u32, x: &Tensor) -> Result<Tensor> {
        if order == 0 {
            return x.pow(4.0);
        }
        let tape = watching(Tape::new(), &[x]);
        let y = tape.record(|| derivative(order - 1, x))?;
        Ok(tape.gradient(&y, &[x])?.remove(0))
    }
    let x = vector(&cpu(), &[2.0, 0.0]);
    let found: Vec<_> = (1..=5).map(|order| floats(&derivative(order, &x).unwrap())).collect();
    assert_eq!(found, [[32.0, 0.0], [48.0, 0.0], [48.0, 0.0], [24.0, 24.0], [0.0, 0.0]]);

    let own = watching(Tape::persistent(), &[&x]);
    let first = own.record(|| own.gradient(&x.pow(3.0)?, &[&x]))?;
    assert_eq!(floats(&own.gradient(&first[0], &[&x])?[0]), [12.0, 0.0]);
    Ok(())
}

#[test]
fn misuse_is_refused_and_spends_nothing() -> Result<()> {
    let cpu = cpu();
    let (x, unused, stranger) =
        (vector(&cpu, &[1.0, 2.0]), vector(&cpu, &[5.0]), vector(&cpu, &[0.0]));
    let tape = watching(Tape::new(), &[&x, &unused]);
    failure(tape.watch(&x.argmax(0)?), &["int64", "cast"]);
    failure(tape.gradient(&(&x * 2.0)?, &[&x]), &["recorded nothing"]);
    let y = tape.record(|| &x * &x)?;
    failure(tape.gradient(&y, &[&x, &stranger]), &["source 1", "`watch`"]);
    failure(tape.gradient(&y.argmax(0)?, &[&x]), &["not floating-point"]);
    failure(tape.gradient_with(&[(&y, &unused)], &[&x]), &["dtype and shape"]);
    let found =
        tape.gradient_with(&[(&y, &vector(&cpu, &[10.0, 1.0])), (&x, &x)], &[&x, &unused])?;
    assert_eq!((floats(&found[0]), floats(&found[1])), (vec![21.0, 6.0], vec![0.0]));
    Ok(())
}

#[test]
fn an_op_with_no_gradient_is_named_if_a_gradient_reaches_it() -> Result<()> {
    let cpu = cpu();
    let (x, w) = (cpu.tensor_of(&[2, 2], [2.0_f32, 0.0, 0.0, 3.0])?, vector(&cpu, &[1.0]));
    let tape = watching(Tape::persistent(), &[&x, &w]);
    let y = tape.record(|| x.apply("Det", &[], &[]) * &w)?;
    assert_eq!(
        failure(tape.gradient(&y, &[&x]), &["Det has no gradient", "custom_gradient"]).code(),
        Code::Unimplemented
    );
    assert_eq!(floats(&tape.gradient(&y, &[&w])?[0]), [6.0]);
    Ok(())
}

#[test]
fn a_custom_gradient_replaces_the_ops_own_at_every_order() -> Result<()> {
    let x = vector(&cpu(), &[100.0, 0.0]);
    // The gradient of log(1 + exp(x)) as it is written is NaN at 100.
    let stable = |x: &Tensor| {
        let forward = |x: &[Tensor]| Ok(vec![(x[0].exp()? + 1.0)?.log()?]);
        custom_gradient(&[x], forward, |x, _, g| Ok(vec![Some((&g[0] * x[0].sigmoid())?)]))
    };
    let (outer, inner) = (watching(Tape::new(), &[&x]), watching(Tape::new(), &[&x]));
    let first = outer.record(|| inner.gradient(&inner.record(|| stable(&x))?[0], &[&x]))?;
    assert_eq!(floats(&first[0]), [1.0, 0.5]);
    assert_eq!(floats(&outer.gradient(&first[0], &[&x])?[0]), [0.0, 0.25]);

    let wrong = |give: fn(&Tensor) -> Vec<Option<Tensor>>| {
        let tape = watching(Tape::new(), &[&x]);
        let y = tape.record(|| {
            custom_gradient(&[&x], |x| Ok(x.to_vec()), move |_, _, g| Ok(give(&g[0])))
        })?;
        tape.gradient(&y[0], &[&x])
    };
    failure(wrong(|_| vec![]), &["0 gradients for 1 inputs"]);
    failure(wrong(|g| vec![g.sum(&[], false).ok()]), &["for input 0", "float32[2]"]);
    assert_eq!(floats(&wrong(|_| vec![None])?[0]), [0.0, 0.0]);
    Ok(())
}

#[test]
fn ties_share_a_gradient_and_a_product_with_zeros_has_one() -> Result<()> {
    let gradient = |values: &[f32], body: fn(&Tensor) -> Result<Tensor>| {
        let x = vector(&cpu(), values);
        let tape = watching(Tape::new(), &[&x]);
        floats(&tape.gradient(&tape.record(|| body(&x)).unwrap(), &[&x]).unwrap()[0])
    };
    assert_eq!(gradient(&[2.0, 1.0, 2.0], |x| x.max(&[], false)), [0.5, 0.0, 0.5]);
    assert_eq!(gradient(&[1.0, 0.0], |x| x.maximum(0.0)), [1.0, 0.5]);
    assert_eq!(
        gradient(&[2.0, 2.0, 1.0], |x| x.reshape(&[1, 1, 3])?.max_pool(3, 1)),
        [1.0, 0.0, 0.0]
    );
    assert_eq!(gradient(&[2.0, 0.0, 3.0], |x| x.apply("ReduceProd", &[], &[])), [0.0, 6.0, 0.0]);
    assert_eq!(gradient(&[0.0, 0.0, 3.0], |x| x.apply("ReduceProd", &[], &[])), [0.0; 3]);
    assert_eq!(gradient(&[3.0], |x| x * x.detach()), [3.0]);
    assert_eq!(gradient(&[3.0], |x| x.cast(DType::F16)?.pow(2.0)?.cast(DType::F64)), [6.0]);
    assert_eq!(gradient(&[], |x| x.mean(&[], false)), [0.0; 0]);
    Ok(())
}

#[test]
fn a_tape_sees_only_the_threads_that_record() -> Result<()> {
    let x = vector(&cpu(), &[2.0]);
    let tape = watching(Tape::new(), &[&x]);
    let (seen, unseen) = tape.record(|| {
        thread::scope(|scope| {
            let (seen, unseen) =
                (scope.spawn(|| tape.record(|| &x * 3.0)), scope.spawn(|| &x * 100.0));
            (seen.join().unwrap(), unseen.join().unwrap())
        })
    });
    let y = tape.record(|| seen + unseen?)?;
    assert_eq!(floats(&tape.gradient(&y, &[&x])?[0]), [3.0]);
    Ok(())
}

#[test]
fn a_loaded_model_is_fine_tuned_through_its_weights() -> Result<()> {
    let runtime = with_queue(&[]).build()?;
    let model = Model::load(&runtime, format!("{DIGITS}/model.onnx"))?;
    for device in &devices(&runtime)[..2] {
        let images = device.upload(&formats::read_tensor(
            runtime.files(),
            format!("{DIGITS}/images.npy"),
            "",
        )?)?;
        // Each image is to be taken for the next digit.
        let labels: Vec<i64> = (0..10).map(|digit| (digit + 1) % 10).collect();
        let mut tuned = model.with_outputs(&["logits"])?;
        for _ in 0..40 {
            let mut weights = tuned.weights(device)?;
            weights.retain(|(name, _)| name != "full_ink");
            let sources: Vec<_> = weights.iter().map(|(_, weight)| weight).collect();
            let tape = watching(Tape::new(), &sources);
            let loss = tape.record(|| {
                tuned.call(device, &[&images])?[0]
                    .cross_entropy(&device.tensor_of(&[10], &labels[..])?)
            })?;
            let moved = weights
                .iter()
                .zip(tape.gradient(&loss, &sources)?)
                .map(|((name, weight), gradient)| Ok((name, (weight - gradient * 0.2)?)));
            tuned = tuned.with_weights(&moved.collect::<Result<Vec<_>>>()?)?;
        }
        assert_eq!(
            tuned.with_outputs(&["digit"])?.call(device, &[&images])?[0].to_vec::<i64>()?,
            labels
        );
        assert_eq!(model.call(device, &[&images])?[0].to_vec::<i64>()?, Vec::from_iter(0..10));

        let (tape, plan) =
            (watching(Tape::new(), &[&images]), model.plan(device, &Default::default())?);
        failure(tape.record(|| plan.run(&[("images", images.clone())])), &["tape", "`call`"]);
    }
    Ok(())
}

fn gradient_of(values: &[f32], body: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Vec<f32>> {
    let x = vector(&cpu(), values);
    let tape = watching(Tape::new(), &[&x]);
    Ok(floats(&tape.gradient(&tape.record(|| body(&x))?, &[&x])?[0]))
}

#[test]
fn top_k_has_a_gradient_when_only_its_values_are_asked_for() -> Result<()> {
    let top = |x: &Tensor| x.apply("TopK", &[&x.device().tensor_of(&[1], [2_i64])?], &[]);
    assert_eq!(gradient_of(&[3.0, 1.0, 2.0], top)?, [1.0, 0.0, 1.0]);
    Ok(())
}

#[test]
fn the_elus_have_a_gradient_where_an_exponential_would_overflow() -> Result<()> {
    for (op, slope) in [("Elu", 1.0), ("Celu", 1.0), ("Selu", 1.050_701)] {
        assert_eq!(gradient_of(&[100.0], |x| x.apply(op, &[], &[]))?, [slope], "{op}");
    }
    Ok(())
}

#[test]
fn the_norm_of_zeros_has_a_gradient_of_zeros() -> Result<()> {
    let norm = |x: &Tensor| x.apply("ReduceL2", &[], &[]);
    assert_eq!(gradient_of(&[0.0, 0.0], norm)?, [0.0, 0.0]);
    assert_eq!(gradient_of(&[0.0, -4.0], norm)?, [0.0, -1.0]);
    Ok(())
}

#[test]
fn a_models_weights_get_their_gradient_from_a_call_on_another_device() -> Result<()> {
    let runtime = with_queue(&[]).build()?;
    let [cpu, queue, _] = devices(&runtime);
    let model = Model::load(&runtime, format!("{DIGITS}/model.onnx"))?.with_outputs(&["logits"])?;
    let images = cpu.full(DType::F32, &[1, 8, 8], 4.0)?;
    let weights = model.weights(&cpu)?;
    let weight = &weights.iter().find(|(name, _)| name == "hidden_weight").unwrap().1;
    let gradient = |device: &Device| -> Result<Tensor> {
        let tape = watching(Tape::new(), &[weight]);
        let logits = tape.record(|| model.call(device, &[&images]))?;
        Ok(tape.gradient(&logits[0], &[weight])?.remove(0))
    };
    let wanted = gradient(&cpu)?;
    assert!(floats(&wanted).iter().any(|value| value.abs() > 1e-2));
    assert_close(&gradient(&queue)?, &wanted, 1e-3, "the gradient");
    Ok(())
}
