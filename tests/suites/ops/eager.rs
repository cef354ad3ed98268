//! One op at a time.

use plugbay::{Array, Attribute, Code, DType};

use crate::{cpu, queue, tensor, values};

const GRID: [f32; 6] = [1.0, -2.0, 3.0, -4.0, 5.0, -6.0];

#[test]
fn an_op_takes_a_kernel_then_a_decomposition_then_the_cpu() {
    let device = queue("Copy,Add,Max");
    let x = tensor(&device, &[2, 3], &GRID);
    let run = |op, inputs: &[_]| {
        (values::<f32>(&device.call(op, inputs, &[]).unwrap()), device.fallbacks())
    };
    assert_eq!(run("Add", &[&x, &x]), (GRID.map(|v| v + v).to_vec(), 0));
    assert_eq!(run("Relu", &[&x]), (GRID.map(|v| v.max(0.0)).to_vec(), 0));
    assert_eq!(run("Mul", &[&x, &x]), (GRID.map(|v| v * v).to_vec(), 1));
    assert_eq!(run("Mul", &[&x, &x]).1, 2, "a cached route is counted too");
    assert_eq!(device.call("Mul", &[&x, &x], &[]).unwrap().device().name(), "queue:0");
}

#[test]
fn views_share_their_input_and_read_back_in_order() {
    for device in [cpu(), queue("Copy")] {
        let x = tensor(&device, &[2, 3], &GRID);
        let [start, end, axis, step] =
            [-1_i64, i64::MIN, 0, -2].map(|n| tensor(&device, &[1], &[n]));
        device.synchronize().unwrap();
        let before = device.memory().unwrap().in_use;
        let turned = device.call("Transpose", &[&x], &[]).unwrap();
        let cut = device.call("Slice", &[&turned, &start, &end, &axis, &step], &[]).unwrap();
        assert_eq!((cut.shape(), cut.strides()), (&[2, 2][..], &[-2, 3][..]));
        assert_eq!(device.memory().unwrap().in_use, before);
        assert_eq!(values::<f32>(&cut), [3.0, -6.0, 1.0, -4.0]);
        assert_eq!(device.fallbacks(), 0);
    }
}

#[test]
fn a_strided_tensor_crosses_to_a_device_that_cannot_copy_and_back() {
    let (cpu, bare) = (cpu(), queue(""));
    let turned = cpu.call("Transpose", &[&tensor(&cpu, &[2, 3], &GRID)], &[]).unwrap();
    assert_eq!(values::<f32>(&turned.to(&bare).unwrap()), [1.0, -4.0, -2.0, 5.0, 3.0, -6.0]);
    let sum = bare.call("Add", &[&turned, &turned], &[]).unwrap();
    assert_eq!(values::<f32>(&sum.to(&cpu).unwrap()), [2.0, -8.0, -4.0, 10.0, 6.0, -12.0]);
}

#[test]
fn a_cached_route_is_not_reused_for_other_attributes_ranks_or_axes() {
    let cpu = cpu();
    let x = tensor(&cpu, &[2, 3], &GRID);
    let sum = |axes: &[i64], keep: i64| {
        let axes = cpu.upload(&Array::vector(axes)).unwrap();
        let y = cpu.call("ReduceSum", &[&x, &axes], &[("keepdims", keep.into())]).unwrap();
        (y.shape().to_vec(), values::<f32>(&y))
    };
    assert_eq!(sum(&[0], 0), (vec![3], vec![-3.0, 3.0, -3.0]));
    assert_eq!(sum(&[1], 0), (vec![2], vec![2.0, -5.0]));
    assert_eq!(sum(&[1], 1), (vec![2, 1], vec![2.0, -5.0]));
    assert_eq!(sum(&[1, 0], 0), (vec![], vec![-3.0]));
}

#[test]
fn every_dtype_is_copied_cast_and_added() {
    let cpu = cpu();
    let numbers = [(DType::F16, 10), (DType::BF16, 16), (DType::F32, 1), (DType::F64, 11)];
    let integers =
        [DType::U8, DType::I8, DType::U16, DType::I16, DType::I32, DType::I64].into_iter().zip(2..);
    for (dtype, code) in
        numbers.into_iter().chain(integers).chain([(DType::U32, 12), (DType::U64, 13)])
    {
        let x = cpu
            .call("Cast", &[&tensor(&cpu, &[2, 2], &[1, 2, 3, 4])], &[("to", code.into())])
            .unwrap();
        let sum = cpu.call("Add", &[&x, &cpu.call("Transpose", &[&x], &[]).unwrap()], &[]).unwrap();
        assert_eq!(
            (sum.dtype(), sum.to_array().unwrap().to_f64()),
            (dtype, vec![2.0, 5.0, 5.0, 8.0])
        );
    }
}

#[test]
fn an_op_may_have_several_outputs_and_inputs_left_out() {
    let cpu = cpu();
    let (x, limit) = (tensor(&cpu, &[6], &GRID), tensor(&cpu, &[], &[2.0_f32]));
    let clipped = cpu.call_many("Clip", &[Some(&x), None, Some(&limit)], &[], 1).unwrap();
    let parts = cpu.call_many("Split", &[Some(&clipped[0])], &[], 3).unwrap();
    let parts: Vec<_> = parts.iter().map(values::<f32>).collect();
    assert_eq!(parts, [[1.0, -2.0], [2.0, -4.0], [2.0, -6.0]]);
}

#[test]
fn a_wrong_call_names_the_op_and_the_cause() {
    let cpu = cpu();
    let (x, short, ids) = (
        tensor(&cpu, &[2, 3], &GRID),
        tensor(&cpu, &[2], &GRID[..2]),
        tensor(&cpu, &[1], &[1_i64]),
    );
    let huge = tensor(&cpu, &[3], &[1_i64 << 40, 1 << 40, 1]);
    let message = |op, inputs: &[_], attributes: &[(&str, Attribute)]| {
        let message = cpu.call(op, inputs, attributes).unwrap_err().to_string();
        assert!(message.starts_with(op), "{message}");
        message
    };
    let cases = [
        (message("Matmul", &[&x, &x], &[]), "did you mean MatMul"),
        (message("MatMul", &[&x, &x], &[]), "[2, 3] by [2, 3]"),
        (message("Add", &[&x], &[]), "(B) is missing"),
        (message("Add", &[&x, &short], &[]), "[2, 3] and [2]"),
        (message("Add", &[&x, &ids], &[]), "float32 and int64"),
        (message("Softmax", &[&x], &[("axes", 1.into())]), "did you mean \"axis\""),
        (message("Softmax", &[&x], &[("axis", 1.0.into())]), "must be an integer"),
        (message("Softmax", &[&x], &[("axis", 2.into())]), "axis 2 is out of range"),
        (message("Expand", &[&short, &huge], &[]), "too large"),
    ];
    cases.iter().for_each(|(message, cause)| assert!(message.contains(cause), "{message}"));
}

#[test]
fn a_result_larger_than_memory_is_an_error() {
    let cpu = cpu();
    let sizes = tensor(&cpu, &[2], &[1_i64 << 25, 1 << 25]);
    let view = cpu.call("Expand", &[&tensor(&cpu, &[], &[1.0_f32]), &sizes], &[]).unwrap();
    assert_eq!(cpu.call("Neg", &[&view], &[]).unwrap_err().code(), Code::ResourceExhausted);
    assert_eq!(view.to_array().unwrap_err().code(), Code::ResourceExhausted);
}
