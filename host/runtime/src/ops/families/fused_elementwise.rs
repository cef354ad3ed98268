//! A run of elementwise ops as one op, which the planner makes for a device that has a kernel for it.

use super::*;
use crate::ir::dtype_to_onnx;
use crate::ops::{Operand, builtin};

pub(crate) const NAME: &str = "plugbay.FusedElementwise";
pub(crate) const MOST_INPUTS: usize = 7;
pub(crate) const MOST_STEPS: usize = 32;

/// The ops that can be steps. None can meet bad data, except an integer division.
const OPS: &str = "Abs Add And Atan Cast Ceil Cos Div Equal Erf Exp Expm1 Floor Gelu Greater GreaterOrEqual \
                   HardSigmoid HardSwish LeakyRelu Less LessOrEqual Log Log1p Max Min Mul Neg Not Or Pow Reciprocal \
                   Relu Round Sigmoid Sign Sin Sqrt Sub Tanh Where Xor";

const TEXT: &str = "\
    Up to 7 inputs, each broadcast to Y's shape → Y, the result of the last of `steps`. Those are up to 32 ops, \
    separated by semicolons, as in `float16 Sigmoid 0; float16 Mul 0 2; float16 LeakyRelu 3 alpha=0.5`. Each is words: \
    its result's dtype, the op, the numbers of its operands, and all the attributes of its form, except that Cast has \
    none. The inputs are numbered from 0, and the steps' results follow them. A step gives what its own form does, \
    rounded to its dtype. The ops are Abs, Add, And, Atan, Cast, Ceil, Cos, Div, Equal, Erf, Exp, Expm1, Floor, Gelu, \
    Greater, GreaterOrEqual, HardSigmoid, HardSwish, LeakyRelu, Less, LessOrEqual, Log, Log1p, Max, Min, Mul, Neg, Not, \
    Or, Pow, Reciprocal, Relu, Round, Sigmoid, Sign, Sin, Sqrt, Sub, Tanh, Where and Xor. Div and Pow take only floats.";

pub(super) fn ops() -> Vec<Definition> {
    let action = Action::Kernel(Arrange::Broadcast, TEXT);
    vec![
        Definition::new(NAME, 1, [data("inputs").variadic()], infer, action)
            .with("steps", Presence::Required, "")
            .shown()
            .numerics(|_| Numerics::Opaque)
            .lower(|b, op, inputs| {
                let dtypes = inputs.iter().flatten().map(|&x| b.dtype(x));
                check(op, dtypes.collect::<Result<_>>()?).map(|()| None)
            })
            .decompose(|b, op, inputs| {
                let mut values = inputs.to_vec();
                for Step { op, operands, .. } in steps(op)? {
                    let operands: Vec<_> = operands.iter().map(|&number| values[number]).collect();
                    values.push(Some(b.apply(op, &operands)?[0]));
                }
                gives(Ok(values.pop().flatten().expect("there is a step")))
            }),
    ]
}

pub(crate) struct Step {
    pub dtype: DType,
    pub op: Op,
    pub operands: Vec<usize>,
}

impl Step {
    /// Whether an op whose result has this dtype can be one.
    pub(crate) fn can_be(op: &Op, dtype: DType) -> bool {
        OPS.split(' ').any(|name| op.is(name))
            && (dtype.is_float() || !op.is("Div") && !op.is("Pow"))
    }

    fn parse(text: &str) -> Result<Self> {
        let mut words = text.split_whitespace();
        let (dtype, name) = (dtype_named(words.next())?, words.next().unwrap_or_default());
        if !OPS.split(' ').any(|known| known == name) {
            return Err(Error::invalid(format!("{name:?} cannot be a step")));
        }
        let (mut operands, mut attributes) = (Vec::new(), Vec::<(_, Attribute)>::new());
        for word in words {
            match (word.split_once('='), word.parse()) {
                (Some((name, value)), _) => attributes
                    .push((name, value.parse::<f64>().map_or_else(|_| value.into(), Into::into))),
                (None, Ok(number)) => operands.push(number),
                (None, Err(_)) => {
                    return Err(Error::invalid(format!("{word:?} is not an operand")));
                }
            }
        }
        attributes.extend((name == "Cast").then(|| ("to", dtype_to_onnx(dtype).into())));
        Ok(Self { dtype, op: Op::new(builtin(name), &attributes, 1)?, operands })
    }

    fn words(&self) -> String {
        let Self { dtype, op, operands } = self;
        let specs = op.definition.attributes.iter().filter(|spec| spec.shown);
        let attributes = specs.map(|AttributeSpec { name, .. }| match op.get(name) {
            Some(Attribute::String(text)) => format!(" {name}={}", text.escape_ascii()),
            _ => format!(" {name}={:?}", op.float(name)),
        });
        let rest: String = operands.iter().map(|it| format!(" {it}")).chain(attributes).collect();
        format!("{dtype} {op}{rest}")
    }
}

/// The op that takes these steps.
pub(crate) fn of_steps(steps: &[Step]) -> Result<Op> {
    let text = Vec::from_iter(steps.iter().map(Step::words)).join("; ");
    Op::new(builtin(NAME), &[("steps", text.as_str().into())], 1)
}

fn text(op: &Op) -> &str {
    let Some(Attribute::String(bytes)) = op.get("steps") else { return "" };
    str::from_utf8(bytes).unwrap_or_default()
}

fn steps(op: &Op) -> Result<Vec<Step>> {
    let parse =
        |text: &str| Step::parse(text).map_err(|it| it.context(format_args!("the step {text:?}")));
    text(op).split(';').map(str::trim).map(parse).collect()
}

fn dtype_named(word: Option<&str>) -> Result<DType> {
    let found = DType::ALL.iter().copied().find(|dtype| Some(&*dtype.to_string()) == word);
    found.ok_or_else(|| Error::invalid("a step must start with its dtype"))
}

fn infer(site: &Site<'_>) -> Result<Types> {
    let last = text(site.op).rsplit(';').next().unwrap_or_default();
    Type::one(dtype_named(last.split_whitespace().next())?, site.broadcast()?)
}

/// Holds the steps to the form, for inputs of these dtypes, so that a kernel need not.
fn check(op: &Op, mut dtypes: Vec<DType>) -> Result<()> {
    if dtypes.len() > MOST_INPUTS || text(op).matches(';').count() >= MOST_STEPS {
        let message = format!("it takes at most {MOST_INPUTS} inputs and {MOST_STEPS} steps");
        return Err(Error::invalid(message));
    }
    let steps = steps(op)?;
    for step in &steps {
        let operand = |&number: &usize| {
            Some(Operand { dtype: *dtypes.get(number)?, shape: &[], value: None })
        };
        let inputs: Vec<_> = step.operands.iter().map(operand).collect();
        let definition = &step.op.definition;
        let count = if definition.inputs[0].variadic { 2 } else { definition.inputs.len() };
        let fits = inputs.len() == count
            && inputs.iter().all(Option::is_some)
            && Step::can_be(&step.op, step.dtype)
            && !(step.op.is("Cast") && dtypes[step.operands[0]] == step.dtype)
            && (definition.infer)(&Site { op: &step.op, inputs: &inputs })
                .is_ok_and(|types| types[0].dtype == step.dtype);
        if !fits {
            let message = format!("the step {:?} does not suit its operands", step.words());
            return Err(Error::invalid(message));
        }
        dtypes.push(step.dtype);
    }
    if Vec::from_iter(steps.iter().map(Step::words)).join("; ") != text(op) {
        let wanted = of_steps(&steps)?;
        return Err(Error::invalid(format!("the steps must be spelled {:?}", text(&wanted))));
    }
    match (0..dtypes.len() - 1).find(|it| steps.iter().all(|step| !step.operands.contains(it))) {
        Some(number) => Err(Error::invalid(format!("no step reads value {number}"))),
        None => Ok(()),
    }
}
