//! Operators and methods, against values worked out by hand.

use plugbay::DType;

use super::*;

#[test]
fn operators_take_tensors_numbers_and_results() -> Result<()> {
    for device in three() {
        let (x, y) = (vector(&device, &[1.0, 2.0]), vector(&device, &[10.0, 40.0]));
        assert_eq!(floats(&(&x * &y + &x)?), [11.0, 82.0]);
        assert_eq!(floats(&(&y - &x * 2.0)?), [8.0, 36.0]);
        assert_eq!(floats(&(1.0 - &x)?), [0.0, -1.0]);
        assert_eq!(floats(&(80.0 / y.clone())?), [8.0, 2.0]);
        assert_eq!(floats(&(-&x)?), [-1.0, -2.0]);
        let (small, large) = (x.less(1.5)?, y.greater(5.0)?);
        assert_eq!((&small & &large)?.to_vec::<bool>()?, [true, false]);
        assert_eq!((!(&small | &small)?)?.to_vec::<bool>()?, [false, true]);
        assert_eq!(floats(&x.select(&small, &y)?), [1.0, 40.0]);
        assert_eq!((&x + &y)?.device().name(), device.name());
    }
    Ok(())
}

#[test]
fn a_scalar_is_broadcast_from_any_place_on_every_call() -> Result<()> {
    let cpu = cpu();
    let x = cpu.tensor_of(&[2, 1, 2], [1.0_f32, 2.0, 4.0, 8.0])?;
    let (no, nine) = (cpu.tensor_of(&[], [false])?, cpu.tensor_of(&[], [9.0_f32])?);
    // The first call finds the route, and later ones take a shorter way.
    for _ in 0..3 {
        for (y, values) in [
            (&x - 1.0, [0.0, 1.0, 3.0, 7.0]),
            (8.0 / &x, [8.0, 4.0, 2.0, 1.0]),
            (nine.select(&no, &x), [1.0, 2.0, 4.0, 8.0]),
            (x.select(&no, &nine), [9.0; 4]),
            (nine.select(&x.less(3.0)?, &x), [9.0, 9.0, 4.0, 8.0]),
        ] {
            let y = y?;
            assert_eq!((y.shape(), floats(&y)), (x.shape(), values.to_vec()));
        }
        assert_eq!((vector(&cpu, &[]) + 1.0)?.shape(), [0]);
    }
    Ok(())
}

#[test]
fn an_error_in_the_middle_of_an_expression_comes_out_at_its_end() {
    let cpu = cpu();
    let (two, three) = (vector(&cpu, &[1.0; 2]), vector(&cpu, &[1.0; 3]));
    failure(&two * &three + &two, &["Mul", "[2]", "[3]"]);
    failure(&two + &two * &three, &["Mul", "[2]", "[3]"]);
}

#[test]
fn a_number_that_the_dtype_would_change_is_refused() -> Result<()> {
    let bytes = cpu().tensor_of(&[1], [3_u8])?;
    assert_eq!((&bytes * 2.0)?.to_vec::<u8>()?, [6]);
    for number in [0.5, -1.0, 256.0, f64::NAN] {
        failure(&bytes * number, &["uint8 cannot hold", "cast"]);
    }
    Ok(())
}

#[test]
fn methods_rearrange_as_numpy_does() -> Result<()> {
    let x = cpu().tensor_of(&[2, 3], [0_i32, 1, 2, 3, 4, 5])?;
    let holds = |tensor: Result<Tensor>, shape: &[i64], values: &[i32]| {
        let tensor = tensor.unwrap();
        assert_eq!((tensor.shape(), &tensor.to_vec::<i32>().unwrap()[..]), (shape, values));
    };
    holds(x.transpose(0, -1), &[3, 2], &[0, 3, 1, 4, 2, 5]);
    holds(x.reshape(&[-1, 2]), &[3, 2], &[0, 1, 2, 3, 4, 5]);
    holds(x.slice(1, 1..), &[2, 2], &[1, 2, 4, 5]);
    holds(x.slice(-1, ..=-1), &[2, 3], &[0, 1, 2, 3, 4, 5]);
    holds(x.slice(1, -2..-1), &[2, 1], &[1, 4]);
    holds(x.slice(0, 5..9)?.reshape(&[3, 0]), &[3, 0], &[]);
    holds(x.split(1, &[1, 2]).map(|mut parts| parts.remove(0))?.squeeze(1), &[2], &[0, 3]);
    holds(Tensor::concat(&[&x.slice(0, 1..)?, &x], 0), &[3, 3], &[3, 4, 5, 0, 1, 2, 3, 4, 5]);
    holds(x.gather(1, &x.device().tensor_of(&[2], [-1_i64, 0])?), &[2, 2], &[2, 0, 5, 3]);
    holds(x.sum(&[0], false), &[3], &[3, 5, 7]);
    holds(x.max(&[], true), &[1, 1], &[5]);
    holds(x.matmul(&x.transpose(0, 1)?), &[2, 2], &[5, 14, 14, 50]);
    holds(x.device().full(DType::I32, &[2], 7.0), &[2], &[7, 7]);
    assert_eq!(x.argmax(1)?.to_vec::<i64>()?, [2, 2]);
    failure(x.item(), &["not one element"]);
    failure(x.transpose(0, 2), &["transpose", "2"]);
    Ok(())
}

#[test]
fn cross_entropy_is_the_mean_negative_log_likelihood() -> Result<()> {
    let cpu = cpu();
    let logits = cpu.tensor_of(&[2, 2], [0.0, 3.0_f64.ln(), 1000.0, 1000.0])?;
    let loss = logits.cross_entropy(&cpu.tensor_of(&[2], [1_i32, 0])?)?.item()?;
    assert!((loss + (0.75_f64.ln() + 0.5_f64.ln()) / 2.0).abs() < 1e-12, "{loss}");
    failure(logits.cross_entropy(&cpu.tensor_of(&[1], [1_i32])?), &["label for each row"]);
    failure(logits.cross_entropy(&cpu.tensor_of(&[2], [2_i64, 0])?), &["out of range"]);
    Ok(())
}

#[test]
fn any_op_can_be_called_by_name() -> Result<()> {
    let x = vector(&cpu(), &[-4.0, 2.0]);
    assert_eq!(floats(&x.apply("LeakyRelu", &[], &[("alpha", 0.25.into())])?), [-1.0, 2.0]);
    failure(x.apply("LeakyRely", &[], &[]), &["did you mean LeakyRelu"]);
    Ok(())
}
