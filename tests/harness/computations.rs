//! Small computations that reach every gradient rule, and a transformer block, written as eager ops.

use plugbay::{Attribute, DType, Device, Result, Tensor};

use crate::gradients::random;

type Body = Box<dyn Fn(&[Tensor]) -> Result<Tensor>>;

/// A function of floating-point tensors, with shapes and a range on which it is smooth.
pub struct Computation {
    /// Unique, and fit for a file's name.
    pub name: String,
    /// Of its inputs.
    pub shapes: Vec<Vec<i64>>,
    range: (f64, f64),
    body: Body,
}

impl Computation {
    /// Seeded inputs.
    pub fn inputs(&self, device: &Device, dtype: DType) -> Result<Vec<Tensor>> {
        let input =
            |(shape, seed): (&Vec<i64>, u64)| random(device, seed, shape, self.range)?.cast(dtype);
        self.shapes.iter().zip(100..).map(input).collect()
    }

    /// Its one output.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![(self.body)(inputs)?])
    }
}

const ANY: (f64, f64) = (-2.0, 2.0);
const SMALL: (f64, f64) = (-0.8, 0.8);
const POSITIVE: (f64, f64) = (1.2, 3.0);

fn ints(like: &Tensor, shape: &[i64], values: &[i64]) -> Result<Tensor> {
    like.device().tensor_of(shape, values)
}

fn list(like: &Tensor, values: &[i64]) -> Result<Tensor> {
    ints(like, &[values.len() as i64], values)
}

#[derive(Default)]
struct All(Vec<Computation>);

impl All {
    fn add(
        &mut self,
        name: &str,
        shapes: &[&[i64]],
        range: (f64, f64),
        body: impl Fn(&[Tensor]) -> Result<Tensor> + 'static,
    ) {
        let (name, shapes) = (
            format!("{name}-{}", self.0.len()),
            shapes.iter().map(|shape| shape.to_vec()).collect(),
        );
        self.0.push(Computation { name, shapes, range, body: Box::new(body) });
    }

    /// One op on all the inputs, and then on constant lists.
    fn op(
        &mut self,
        op: &'static str,
        shapes: &[&[i64]],
        range: (f64, f64),
        lists: &[&[i64]],
        attributes: &[(&'static str, Attribute)],
    ) {
        let (lists, attributes): (Vec<_>, _) =
            (lists.iter().map(|list| list.to_vec()).collect(), attributes.to_vec());
        self.add(op, shapes, range, move |x| {
            let lists =
                lists.iter().map(|values| list(&x[0], values)).collect::<Result<Vec<_>>>()?;
            x[0].apply(op, &x[1..].iter().chain(&lists).collect::<Vec<_>>(), &attributes)
        });
    }
}

/// Every computation.
pub fn all() -> Vec<Computation> {
    let mut all = All::default();
    [elementwise, shaping, indexing, reductions, products, windows]
        .iter()
        .for_each(|family| family(&mut all));
    all.add("block", &BLOCK.map(|(_, shape)| shape), SMALL, transformer_block);
    all.0
}

fn elementwise(all: &mut All) {
    let any = "Neg Abs Exp Expm1 Erf Sin Cos Atan Sinh Cosh Tanh Asinh Sigmoid Softplus Relu Gelu Floor Ceil Round Sign \
               LeakyRelu Elu HardSwish Identity";
    for (names, range) in
        [(any, ANY), ("Tan Asin Acos Atanh Log1p", SMALL), ("Reciprocal Sqrt Log Acosh", POSITIVE)]
    {
        names.split_whitespace().for_each(|op| all.op(op, &[&[2, 3]], range, &[], &[]));
    }
    all.op("Gelu", &[&[7]], ANY, &[], &[("approximate", "tanh".into())]);
    all.op("Mod", &[&[2, 3], &[3]], POSITIVE, &[], &[("fmod", 1.into())]);
    for op in ["Add", "Sub", "Mul", "Div", "Pow", "Max", "Min"] {
        for shapes in [[&[2, 3][..], &[2, 3]], [&[2, 1, 3], &[4, 1]], [&[], &[3]]] {
            all.op(op, &shapes, POSITIVE, &[], &[]);
        }
    }
    all.op("Max", &[&[4], &[4], &[2, 1]], ANY, &[], &[]);
    all.add("Pow", &[&[5]], ANY, |x| x[0].pow(3.0));
    all.add("Where", &[&[2, 3], &[3]], ANY, |x| x[0].select(&x[0].greater(0.0)?, &x[1]));
    all.add("Clip", &[&[9]], ANY, |x| x[0].maximum(-1.0)?.minimum(1.0));
    all.add("shared", &[&[3]], ANY, |x| &x[0] * &x[0] + (x[0].sin()? * 2.0)?);
}

fn shaping(all: &mut All) {
    let x: &[&[i64]] = &[&[2, 3, 4]];
    all.op("Reshape", x, ANY, &[&[0, -1, 2]], &[]);
    all.op("Flatten", x, ANY, &[], &[("axis", 2.into())]);
    all.op("Unsqueeze", x, ANY, &[&[0, -1]], &[]);
    all.op("Squeeze", &[&[2, 1, 3]], ANY, &[&[1]], &[]);
    all.op("Transpose", x, ANY, &[], &[]);
    all.op("Transpose", x, ANY, &[], &[("perm", vec![1_i64, 2, 0].into())]);
    all.op("Expand", &[&[3, 1]], ANY, &[&[2, 1, 4]], &[]);
    all.op("Tile", &[&[2, 3]], ANY, &[&[2, 2]], &[]);
    all.op("Concat", &[&[2, 3], &[1, 3], &[2, 3]], ANY, &[], &[("axis", 0.into())]);
    all.op("Concat", &[&[2, 3], &[2, 1]], ANY, &[], &[("axis", (-1).into())]);
    all.add("Split", x, ANY, |x| x[0].split(2, &[1, 2, 1]).and_then(|parts| &parts[0] * &parts[1]));
    all.op("Slice", x, ANY, &[&[1, 1], &[2, 99]], &[]);
    all.op("Slice", &[&[7, 6]], ANY, &[&[-2, 1], &[-99, 6], &[0, -1], &[-2, 3]], &[]);
    all.op("Slice", &[&[5, 2]], ANY, &[&[99], &[2], &[0], &[-4]], &[]);
    all.op("Slice", x, ANY, &[&[2], &[1], &[1]], &[]);
    for mode in ["constant", "reflect", "edge", "wrap"] {
        all.op("Pad", &[&[3, 4]], ANY, &[&[1, 2, 0, 1]], &[("mode", mode.into())]);
    }
    all.add("Pad", &[&[3, 4], &[]], ANY, |x| {
        x[0].apply("Pad", &[&list(&x[0], &[1, -1, 2, 1])?, &x[1]], &[])
    });
}

fn indexing(all: &mut All) {
    for axis in [0, 1, -1] {
        all.add("Gather", &[&[3, 3, 4]], ANY, move |x| {
            x[0].gather(axis, &ints(&x[0], &[2, 2], &[2, 0, -1, 2])?)
        });
    }
    all.add("Gather", &[&[3, 2]], ANY, |x| {
        x[0].gather(0, &ints(&x[0], &[], &[1])?.cast(DType::I32)?)
    });
    all.add("GatherND", &[&[3, 2, 2]], ANY, |x| {
        x[0].apply("GatherND", &[&ints(&x[0], &[3, 2], &[0, 1, 2, 0, 0, 1])?], &[])
    });
    all.add("cross_entropy", &[&[3, 5]], ANY, |x| x[0].cross_entropy(&list(&x[0], &[4, 0, 4])?));
    all.add("TopK", &[&[2, 5]], ANY, |x| {
        Ok(x[0]
            .device()
            .call_many("TopK", &[Some(&x[0]), Some(&list(&x[0], &[2])?)], &[], 2)?
            .swap_remove(0))
    });
    for reduction in ["none", "add"] {
        let attributes = move || [("reduction", reduction.into())];
        all.add("ScatterND", &[&[4, 2], &[2, 2]], ANY, move |x| {
            x[0].apply("ScatterND", &[&ints(&x[0], &[2, 1], &[3, 1])?, &x[1]], &attributes())
        });
        all.add("ScatterElements", &[&[3, 2], &[1, 2]], ANY, move |x| {
            x[0].apply("ScatterElements", &[&ints(&x[0], &[1, 2], &[2, 0])?, &x[1]], &attributes())
        });
    }
}

fn reductions(all: &mut All) {
    let x: &[&[i64]] = &[&[2, 3, 4]];
    for op in ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"] {
        all.op(op, x, ANY, &[], &[("keepdims", 0.into())]);
        all.op(op, x, ANY, &[&[0, -1]], &[("keepdims", 0.into())]);
        all.op(op, x, ANY, &[&[1]], &[]);
    }
    for op in ["Softmax", "LogSoftmax"] {
        all.op(op, x, ANY, &[], &[]);
        all.op(op, x, ANY, &[], &[("axis", 0.into())]);
    }
    for [exclusive, reverse] in [[0, 0], [1, 1]] {
        let attributes = [("exclusive", exclusive.into()), ("reverse", reverse.into())];
        all.add("CumSum", x, ANY, move |x| {
            x[0].apply("CumSum", &[&ints(&x[0], &[], &[1])?], &attributes)
        });
    }
}

fn products(all: &mut All) {
    let pairs: [[&[i64]; 2]; 8] = [
        [&[2, 3], &[3, 4]],
        [&[2, 2, 3], &[3, 4]],
        [&[2, 3], &[2, 3, 4]],
        [&[2, 1, 2, 3], &[3, 3, 2]],
        [&[3], &[3]],
        [&[3], &[2, 3, 4]],
        [&[2, 4, 3], &[3]],
        [&[3], &[3, 2]],
    ];
    pairs.iter().for_each(|shapes| all.op("MatMul", shapes, ANY, &[], &[]));
    all.op(
        "Gemm",
        &[&[3, 2], &[4, 3], &[4]],
        ANY,
        &[],
        &[("transA", 1.into()), ("transB", 1.into()), ("alpha", 0.5.into())],
    );
    all.op("Einsum", &[&[2, 3, 4], &[2, 4, 2]], ANY, &[], &[("equation", "bij,bjk->bki".into())]);
    all.op("LayerNormalization", &[&[2, 3, 4], &[4], &[4]], ANY, &[], &[]);
    all.op("LayerNormalization", &[&[2, 3, 4], &[3, 4]], ANY, &[], &[("axis", 1.into())]);
}

fn windows(all: &mut All) {
    let ints = |name, values: &[i64]| (name, Attribute::Ints(values.into()));
    all.op("Conv", &[&[2, 2, 5, 4], &[3, 2, 3, 3], &[3]], ANY, &[], &[ints("pads", &[1; 4])]);
    let odd = [
        ints("strides", &[2, 3]),
        ints("dilations", &[2, 1]),
        ints("pads", &[0, 3, 1, 0]),
        ("group", 2.into()),
    ];
    all.op("Conv", &[&[2, 4, 7, 6], &[6, 2, 2, 2]], ANY, &[], &odd);
    all.op(
        "Conv",
        &[&[1, 3, 8], &[3, 1, 3]],
        ANY,
        &[],
        &[ints("strides", &[2]), ("auto_pad", "SAME_LOWER".into()), ("group", 3.into())],
    );
    all.op("Conv", &[&[2, 1, 3, 3, 4], &[2, 1, 2, 1, 2]], ANY, &[], &[]);
    for op in ["MaxPool", "AveragePool"] {
        all.op(
            op,
            &[&[2, 2, 4, 5]],
            ANY,
            &[],
            &[ints("kernel_shape", &[2, 2]), ints("strides", &[2, 2])],
        );
        let mut odd = vec![
            ints("kernel_shape", &[3, 2]),
            ints("strides", &[2, 2]),
            ints("pads", &[1, 0, 1, 0]),
            ("ceil_mode", 1.into()),
        ];
        odd.extend((op == "AveragePool").then(|| ("count_include_pad", 1.into())));
        all.op(op, &[&[2, 1, 6, 5]], ANY, &[], &odd);
        all.op(
            op,
            &[&[2, 2, 7]],
            ANY,
            &[],
            &[ints("kernel_shape", &[2]), ints("dilations", &[2]), ints("pads", &[1, 1])],
        );
    }
    all.op("GlobalAveragePool", &[&[2, 2, 3, 3]], ANY, &[], &[]);
    all.add("BatchNormalization", &[&[3, 2, 2], &[2], &[2], &[2], &[2]], POSITIVE, |x| {
        let inputs: Vec<_> = x.iter().map(Some).collect();
        Ok(x[0]
            .device()
            .call_many("BatchNormalization", &inputs, &[("training_mode", 1.into())], 3)?
            .swap_remove(0))
    });
}

/// The inputs of [`transformer_block`], under the names that PyTorch's `TransformerEncoderLayer` has.
pub const BLOCK: [(&str, &[i64]); 13] = [
    ("x", &[2, 5, 16]),
    ("self_attn.in_proj_weight", &[48, 16]),
    ("self_attn.in_proj_bias", &[48]),
    ("self_attn.out_proj.weight", &[16, 16]),
    ("self_attn.out_proj.bias", &[16]),
    ("linear1.weight", &[32, 16]),
    ("linear1.bias", &[32]),
    ("linear2.weight", &[16, 32]),
    ("linear2.bias", &[16]),
    ("norm1.weight", &[16]),
    ("norm1.bias", &[16]),
    ("norm2.weight", &[16]),
    ("norm2.bias", &[16]),
];

/// Causal self-attention with four heads, and a Gelu perceptron, each after a normalisation.
pub fn transformer_block(inputs: &[Tensor]) -> Result<Tensor> {
    let linear = |x: &Tensor, at: usize| x.matmul(&inputs[at].transpose(0, 1)?)? + &inputs[at + 1];
    let norm = |x: &Tensor, at: usize| x.layer_norm(&inputs[at], &inputs[at + 1], 1e-5);
    let (x, length) = (&inputs[0], inputs[0].shape()[1]);
    let heads = linear(&norm(x, 9)?, 1)?
        .reshape(&[-1, length, 12, 4])?
        .transpose(1, 2)?
        .split(1, &[4; 3])?;
    let earlier: Vec<_> = (0..length * length).map(|at| at % length <= at / length).collect();
    let scores = (heads[0].matmul(&heads[1].transpose(-1, -2)?)? * 0.5)?;
    let scores =
        scores.select(&x.device().tensor_of(&[length, length], earlier)?, f64::NEG_INFINITY)?;
    let mixed =
        scores.softmax(-1)?.matmul(&heads[2])?.transpose(1, 2)?.reshape(&[-1, length, 16])?;
    let x = (x + linear(&mixed, 3))?;
    &x + linear(&linear(&norm(&x, 11)?, 5)?.gelu()?, 7)
}
