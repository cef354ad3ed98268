//! Ops that a plugin adds, with attributes and a shape function.

use plugbay::{Array, Code, Device, Runtime};
use plugbay_api::kernel::{Attribute, KernelSpec, Kind, OpSpec};
use plugbay_api::{DType, Error, Plugin, Registrar, Result, plugin_init};

use crate::rig::queue::Queue;
use crate::rig::*;

fn register(registrar: &mut Registrar) -> Result<()> {
    let cpu = Kind::foreign("cpu", "host.v1");
    let kernel = |op| KernelSpec::new(op, &[DType::F32]).domain("com.example");

    // Repeats a vector, and scales it.
    let repeat = OpSpec::new("com.example", "Repeat", 1, 1)
        .required_attribute("times", Attribute::Int(0))
        .attribute("scale", Attribute::Float(1.0));
    registrar.op(repeat.pure(), |node| {
        let input = node.input(0)?;
        let &[length] = input.shape() else { return Err(Error::invalid("it takes a vector")) };
        node.define_output(0, input.dtype(), &[node.attribute("times").int()?, length])
    })?;
    registrar.prepared_kernel(
        &cpu,
        kernel("Repeat"),
        |node| Ok(node.attribute("scale").float()? as f32),
        |scale, call| {
            let values = call.input(0)?.values::<f32>()?.iter().cycle();
            call.output(0)?.values()?.iter_mut().zip(values).for_each(|(y, x)| *y = x * scale);
            Ok(())
        },
    )?;

    // Splits a vector at a host-valued threshold, so that the shapes depend on the data.
    registrar.op(OpSpec::new("com.example", "Partition", 2, 2).host_input(1), |node| {
        (0..2).try_for_each(|output| node.define_output(output, DType::F32, &[-1]))
    })?;
    registrar.kernel(&cpu, kernel("Partition").defines_outputs(), |call| {
        let threshold = call.input(1)?.values::<i64>()?[0] as f32;
        let values = call.input(0)?.values::<f32>()?.iter();
        let (low, high): (Vec<f32>, _) = values.partition(|&&value| value < threshold);
        for (index, part) in [low, high].iter().enumerate() {
            let output = call.define_output(index, DType::F32, &[part.len() as i64])?;
            output.values()?.copy_from_slice(part);
        }
        Ok(())
    })?;

    // Shape functions with bugs.
    registrar.op(OpSpec::new("com.example", "Fickle", 1, 1), |node| {
        let shape = node.input(0)?.shape();
        node.define_output(0, if shape == [-1] { DType::F32 } else { DType::U8 }, shape)
    })?;
    registrar.kernel(&cpu, kernel("Fickle"), |_| Ok(()))?;
    registrar.op(OpSpec::new("com.example", "Shapeless", 1, 1), |_| Ok(()))?;
    registrar.kernel(&cpu, kernel("Shapeless"), |_| Ok(()))
}

fn link(runtime: &Runtime) {
    // SAFETY: the macro makes a valid entry point.
    unsafe { runtime.link_plugin(plugin_init!(Plugin::new("example", "1", register))) }.unwrap();
}

/// Runs `check` on the cpu, and on a device that must fall back to it.
fn on_both_devices(check: impl Fn(&Device)) {
    let queue = Queue::new(&[]);
    link(&queue.runtime);
    check(&queue.device("cpu:0"));
    check(&queue.device("queue:0"));
}

#[test]
fn a_custom_op_gets_its_attributes_defaults_and_inferred_shape() {
    on_both_devices(|device| {
        let input = vector(device, &[1.0, 2.0]);
        let repeat = |attributes: &[_]| {
            device.call("com.example.Repeat", &[&input], attributes).unwrap().to_array().unwrap()
        };
        assert_eq!(
            repeat(&[("times", 2.into())]),
            Array::new(&[2, 2], [1f32, 2., 1., 2.]).unwrap()
        );
        let scaled = repeat(&[("scale", 0.5.into()), ("times", 1.into())]);
        assert_eq!(scaled, Array::new(&[1, 2], [0.5f32, 1.0]).unwrap());
        assert_eq!(repeat(&[("times", 0.into())]).shape(), [0, 2]);
    });
}

#[test]
fn a_custom_op_can_have_shapes_that_depend_on_the_data() {
    on_both_devices(|device| {
        let values = vector(device, &[5.0, 1.0, 7.0]);
        for (threshold, low, high) in
            [(3i64, &[1f32][..], &[5f32, 7.][..]), (0, &[], &[5., 1., 7.])]
        {
            let threshold = device.upload(&Array::scalar(threshold)).unwrap();
            let inputs = [Some(&values), Some(&threshold)];
            let parts = device.call_many("com.example.Partition", &inputs, &[], 2).unwrap();
            assert_eq!(parts.iter().map(floats).collect::<Vec<_>>(), [low, high]);
        }
    });
}

#[test]
fn a_wrong_use_of_a_custom_op_is_refused_by_name() {
    on_both_devices(|device| {
        let input = vector(device, &[1.0]);
        let repeat =
            |inputs: &[_], attributes: &[_]| device.call("com.example.Repeat", inputs, attributes);
        let once = [("times", 1.into())];
        failure(repeat(&[&input], &[]), &["Repeat", "times"]);
        failure(repeat(&[&input], &[("times", "two".into())]), &["Repeat", "times", "integer"]);
        failure(repeat(&[&input], &[once[0].clone(), ("scael", 2.0.into())]), &["Repeat", "scael"]);
        failure(repeat(&[&input, &input], &once), &["Repeat", "input"]);
        let scalar = device.upload(&Array::scalar(1f32)).unwrap();
        let error = failure(repeat(&[&scalar], &once), &["Repeat", "it takes a vector"]);
        assert_eq!(error.code(), Code::InvalidArgument);
        let integers = device.upload(&Array::vector([1i32])).unwrap();
        failure(repeat(&[&integers], &once), &["Repeat", "int32"]);
    });
}

#[test]
fn a_shape_function_that_gives_no_usable_shape_is_an_error() {
    on_both_devices(|device| {
        let input = vector(device, &[1.0, 2.0]);
        failure(device.call("com.example.Shapeless", &[&input], &[]), &["Shapeless"]);
        for times in [-1, -2, i64::MAX] {
            let attributes = [("times", times.into())];
            failure(device.call("com.example.Repeat", &[&input], &attributes), &["Repeat"]);
        }
    });
}

#[test]
fn an_op_that_was_unknown_works_once_its_plugin_is_loaded() {
    let runtime = plugbay_tests::isolated().build().unwrap();
    let cpu = runtime.device("cpu").unwrap();
    let repeat =
        || cpu.call("com.example.Repeat", &[&vector(&cpu, &[3.0])], &[("times", 2.into())]);
    failure(repeat(), &["com.example", "Repeat"]);
    link(&runtime);
    assert_eq!(floats(&repeat().unwrap()), [3.0, 3.0]);
}

#[test]
fn a_shape_function_may_not_change_its_answer_after_planning() {
    let queue = Queue::new(&[]);
    link(&queue.runtime);
    let cpu = queue.device("cpu");
    let outcome = cpu.call("com.example.Fickle", &[&vector(&cpu, &[1.0])], &[]);
    failure(outcome, &["plugin example", "float32[?]", "uint8[1]"]);
}
