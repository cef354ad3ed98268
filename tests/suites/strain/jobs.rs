//! Models in a store, with inputs and the answers that are known for them.

use plugbay::fs::{Capabilities, Files};
use plugbay::{Array, Device, Model, Plan, PlanOptions, Result, Runtime, formats};

use crate::doubles::{Store, cloud};
use crate::encode::{external, inline, input, model, node, output};

pub fn capabilities() -> Capabilities {
    cloud() | Capabilities::PINNED_READS
}

pub struct Job {
    pub name: &'static str,
    /// The model's first output.
    pub answer: Array,
}

fn bytes(values: &[i32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

impl Job {
    /// A classifier, whose ten images show the digits in order.
    pub fn digits(store: &Store) -> Self {
        store.put("digits.onnx", include_bytes!("../../../examples/digits/model.onnx"));
        store.put("digits.input", include_bytes!("../../../examples/digits/images.npy"));
        Self { name: "digits", answer: Array::vector(Vec::from_iter(0..10_i64)) }
    }

    /// It has external weights, a kernel that can fault, and a strided view. On the queue device,
    /// `Mul` falls back.
    pub fn rows(store: &Store) -> Self {
        let parts = [
            input("x", &[2]),
            external("table", &[3, 2], "rows.bin", 4),
            external("scale", &[2], "rows.bin", 0),
            inline("offset", &[1], &bytes(&[100])),
            node("Gather", &["table", "x"], "picked"),
            node("Mul", &["picked", "scale"], "scaled"),
            node("Transpose", &["scaled"], "turned"),
            node("MatMul", &["turned", "picked"], "product"),
            node("Add", &["product", "offset"], "y"),
            output("y"),
        ];
        store.put("rows.onnx", model(&parts));
        store.put("rows.bin", bytes(&[10, 1, 2, 3, 4, 5, 6]));
        store.put("rows.input", [&b"\x08\x02\x10\x06\x4a\x08"[..], &bytes(&[2, 0])].concat());
        // The rows are [5, 6] and [1, 2], and their columns are scaled by 10 and by 1.
        Self { name: "rows", answer: Array::new(&[2, 2], [360, 420, 132, 140]).unwrap() }
    }

    pub fn plan(&self, runtime: &Runtime, device: &Device) -> Result<Plan> {
        Model::load(runtime, format!("mem://b/{}.onnx", self.name))?
            .plan(device, &PlanOptions::default())
    }

    /// Reads the input, runs the plan, and reads the outputs back. The first must be the answer.
    pub fn run(&self, files: &Files, device: &Device, plan: &Plan) -> Result<Vec<(String, Array)>> {
        let input = formats::read_tensor(files, format!("mem://b/{}.input", self.name), "")?;
        let outputs = plan.run(&[(&plan.inputs()[0].name, device.upload(&input)?)])?;
        let arrays = outputs.into_iter().map(|(name, tensor)| Ok((name, tensor.to_array()?)));
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        assert_eq!(arrays[0].1.to_f64(), self.answer.to_f64(), "{}", self.name);
        Ok(arrays)
    }
}
