//! A stand-in for a vendor's SDK, which knows nothing of Plugbay. It compiles ONNX into a list of
//! steps, runs them, and exports and imports them. Replace it with the real one.

use std::collections::HashMap;

pub const VERSION: &str = "stand-in 1";
pub const OPS: [&str; 4] = ["Add", "Mul", "Relu", "MatMul"];

type Result<T> = std::result::Result<T, &'static str>;

#[derive(Clone)]
pub struct Tensor {
    pub shape: Vec<i64>,
    pub values: Vec<f32>,
}

impl Tensor {
    pub fn new(shape: &[i64], values: &[f32]) -> Self {
        let (shape, values) = (shape.into(), values.into());
        Self { shape, values }
    }
}

/// Values are numbered: the inputs, then the constants, then the result of each step.
#[derive(Default)]
pub struct Program {
    constants: Vec<Tensor>,
    /// A position in `OPS`, and the two values that it reads. Relu reads one twice.
    steps: Vec<[usize; 3]>,
    outputs: Vec<usize>,
}

impl Program {
    /// `weight` gives the data of an initializer that the model does not hold.
    pub fn compile<'a>(model: &'a [u8], weight: impl Fn(&str) -> Option<&'a [u8]>) -> Result<Self> {
        // The numbers are those of the fields in onnx.proto.
        let graph = fields(model, 7).next().ok_or("there is no graph")?;
        let (mut program, mut numbers) = (Self::default(), HashMap::new());
        for input in fields(graph, 11) {
            numbers.insert(text(input, 1), numbers.len());
        }
        for tensor in fields(graph, 5) {
            let name = text(tensor, 8);
            let data = fields(tensor, 9).next().or_else(|| weight(name));
            let shape = fields(tensor, 1).map(|mut size| varint(&mut size) as i64);
            let (shape, values) = (shape.collect(), floats(data.ok_or("a weight has no data")?));
            program.constants.push(Tensor { shape, values });
            numbers.insert(name, numbers.len());
        }
        for node in fields(graph, 1) {
            let op = OPS.iter().position(|op| *op == text(node, 4));
            let reads: Vec<_> = fields(node, 1).map(|it| numbers[utf8(it)]).collect();
            let step = [op.ok_or("unknown op")?, reads[0], reads[reads.len() - 1]];
            program.steps.push(step);
            numbers.insert(text(node, 2), numbers.len());
        }
        program.outputs = fields(graph, 12).map(|it| numbers[text(it, 1)]).collect();
        Ok(program)
    }

    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let given: Vec<_> = inputs.iter().chain(&self.constants).collect();
        let mut results = Vec::new();
        for &[op, a, b] in &self.steps {
            let [a, b] = [a, b].map(|at| {
                given
                    .get(at)
                    .map_or_else(|| &results[at - given.len()], |it| *it)
            });
            let result = match OPS[op] {
                "Add" => broadcast(a, b, |a, b| a + b),
                "Mul" => broadcast(a, b, |a, b| a * b),
                "Relu" => broadcast(a, b, |a, _| if a < 0.0 { 0.0 } else { a }),
                _ => multiply(a, b),
            };
            results.push(result?);
        }
        Ok(self
            .outputs
            .iter()
            .map(|at| results[at - given.len()].clone())
            .collect())
    }

    /// Lists of bytes, each after its length: the steps, the outputs, and each shape and its data.
    pub fn export(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut add =
            |list: Vec<u8>| bytes.extend([list.len().to_le_bytes().into(), list].concat());
        for numbers in [self.steps.as_flattened(), &self.outputs] {
            add(numbers.iter().flat_map(|it| it.to_le_bytes()).collect());
        }
        for Tensor { shape, values } in &self.constants {
            add(shape.iter().flat_map(|it| it.to_le_bytes()).collect());
            add(values.iter().flat_map(|it| it.to_le_bytes()).collect());
        }
        bytes
    }

    pub fn import(mut bytes: &[u8]) -> Result<Self> {
        let mut next = || {
            let length = usize::from_le_bytes(bytes.split_off(..8)?.try_into().ok()?);
            bytes.split_off(..length)
        };
        let numbers = |list: &[u8]| {
            Vec::from_iter(
                list.as_chunks()
                    .0
                    .iter()
                    .map(|it| usize::from_le_bytes(*it)),
            )
        };
        let (steps, outputs) = next().zip(next()).ok_or("it is not a program")?;
        let (steps, outputs) = (numbers(steps).as_chunks().0.into(), numbers(outputs));
        let mut constants = Vec::new();
        while let Some((shape, data)) = next().zip(next()) {
            let shape = numbers(shape).into_iter().map(|size| size as i64).collect();
            let values = floats(data);
            constants.push(Tensor { shape, values });
        }
        Ok(Self {
            constants,
            steps,
            outputs,
        })
    }
}

fn broadcast(a: &Tensor, b: &Tensor, combine: fn(f32, f32) -> f32) -> Result<Tensor> {
    // Axes are counted from the last.
    let size = |x: &Tensor, axis| x.shape.iter().rev().nth(axis).map_or(1, |size| *size);
    let mut shape = Vec::new();
    for axis in 0..a.shape.len().max(b.shape.len()) {
        shape.push(match (size(a, axis), size(b, axis)) {
            (1, size) | (size, 1) => size,
            (size, other) if size == other => size,
            _ => return Err("the shapes do not broadcast"),
        });
    }
    let element = |x: &Tensor, mut index: i64| {
        let (mut at, mut stride) = (0, 1);
        for (axis, whole) in shape.iter().enumerate() {
            at += index % whole % size(x, axis) * stride;
            (index, stride) = (index / whole, stride * size(x, axis));
        }
        x.values[at as usize]
    };
    let indices = 0..shape.iter().product();
    let values = indices
        .map(|index| combine(element(a, index), element(b, index)))
        .collect();
    shape.reverse();
    Ok(Tensor { shape, values })
}

/// [.., K] times [K, N].
fn multiply(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let (rows, depth, width) = match (&a.shape[..], &b.shape[..]) {
        ([rows @ .., depth], [other, width]) if depth == other => (rows, *depth, *width),
        _ => return Err("the shapes cannot be multiplied"),
    };
    let shape = [rows, &[width]].concat();
    let element = |at: i64| {
        let (row, column) = (at / width * depth, at % width);
        let term = |k| a.values[(row + k) as usize] * b.values[(k * width + column) as usize];
        (0..depth).map(term).sum::<f32>()
    };
    let values = (0..shape.iter().product()).map(element).collect();
    Ok(Tensor { shape, values })
}

/// Each field of a protobuf message that has this number. An integer is left as its bytes.
fn fields(mut message: &[u8], number: u64) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        while !message.is_empty() {
            let key = varint(&mut message);
            let length = match key & 7 {
                0 => 1 + message.iter().position(|byte| *byte < 128)?,
                1 => 8,
                2 => varint(&mut message) as usize,
                _ => 4,
            };
            let field = message.split_off(..length)?;
            if key >> 3 == number {
                return Some(field);
            }
        }
        None
    })
}

fn varint(bytes: &mut &[u8]) -> u64 {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = bytes.split_off_first().map_or(0, |byte| *byte);
        value |= u64::from(byte & 127) << shift;
        if byte < 128 {
            break;
        }
    }
    value
}

fn utf8(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap_or_default()
}

fn text(message: &[u8], number: u64) -> &str {
    fields(message, number).next().map_or("", utf8)
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    let (elements, _) = bytes.as_chunks();
    elements.iter().copied().map(f32::from_le_bytes).collect()
}
