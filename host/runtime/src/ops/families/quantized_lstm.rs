//! An LSTM whose weights are bytes, and ONNX Runtime's DynamicQuantizeLSTM, which is lowered to it.

use super::heads::expect_rank;
use super::integer_products::check_operand;
use super::quantization::centred;
use super::recurrent::{directions, is_usual_cell};
use super::scaled_product::check_singles;
use super::*;
use crate::ops::builtin;

const NAME: &str = "plugbay.QuantizedLSTM";
/// W and R, each with its scale and its zero point.
const WEIGHTS: [[usize; 3]; 2] = [[1, 8, 9], [2, 10, 11]];

pub(super) fn ops() -> Vec<Definition> {
    let text = "X; W [D, width, 4H] and R [D, H, 4H], each uint8 or int8; LSTM's five optional inputs; W's scales and zero \
                points and then R's, each [D, 4H] → LSTM's outputs. Every float is fixed as float32, and a zero point has \
                its tensor's dtype. This is LSTM with the transposes of the weights that W and R stand for. Before a \
                product, a kernel may round each row of X and of h to 256 even steps over a range that holds it and 0, and \
                is no wider than one for all of X, or for all of that h. A row that is not finite may then act as NaN.";
    let inputs = [
        &[fixed("X"), data("W"), data("R")][..],
        &["B", "sequence_lens", "initial_h", "initial_c", "P"].map(|name| fixed(name).optional()),
        &[fixed("W_scale"), data("W_zero_point"), fixed("R_scale"), data("R_zero_point")],
    ]
    .concat();
    let form = Definition::new(NAME, 1, &inputs[..], infer, Action::Kernel(Arrange::AsIs, text));
    vec![
        (form.outputs(3).attribute("direction", "forward").shown())
            .fixed_output()
            .numerics(|_| Numerics::Opaque)
            .lower(|b, op, inputs| {
                let whole = Op { outputs: 3, ..op.clone() };
                (op.outputs < 3).then(|| b.apply(whole, inputs)).transpose()
            })
            .decompose(|b, op, inputs| in_floats(b, as_lstm(op)?, inputs)),
        Definition::composite("com.microsoft.DynamicQuantizeLSTM", inputs, dynamic)
            .outputs(3)
            .attribute("direction", "forward")
            .attribute("input_forget", 0)
            .attribute("activation_alpha", Attribute::Floats(vec![]))
            .attribute("activation_beta", Attribute::Floats(vec![]))
            .with("activations", Presence::Optional, Attribute::Strings(vec![]))
            .with("clip", Presence::Optional, 0.0)
            .with("hidden_size", Presence::Optional, 0),
    ]
}

/// ONNX's LSTM with the same attributes and outputs.
fn as_lstm(op: &Op) -> Result<Op> {
    let attributes = op.named_attributes().map(|(name, value)| (name, value.clone()));
    Op::new(builtin("LSTM"), &attributes.collect::<Vec<_>>(), op.outputs)
}

/// Checks all but the shapes of the scales and zero points, and gives the shape of Y.
fn check(site: &Site<'_>, hidden: Option<i64>) -> Result<[i64; 4]> {
    expect_rank(site, &[0, 1, 2], 3)?;
    check_singles(site, &[0, 3, 5, 6, 7, 8, 10])?;
    WEIGHTS.into_iter().try_for_each(|[codes, _, zeros]| check_operand(site, [codes, zeros]))?;
    let lengths = site.optional(4).map_or(DType::I32, |lengths| lengths.dtype);
    quantization::check_dtype("sequence_lens", lengths, &[DType::I32])?;
    let (x, ways) = (site.input(0).shape, directions(site.op)?.len() as i64);
    let hidden = hidden.unwrap_or(site.input(2).shape[1]);
    let times = |count| shape::product(&[count, hidden]);
    site.expect_shape(1, &[ways, x[2], times(4)])?;
    site.expect_shape(2, &[ways, hidden, times(4)])?;
    site.expect_shape(3, &[ways, times(8)])?;
    site.expect_shape(4, &x[1..2])?;
    [5, 6].into_iter().try_for_each(|index| site.expect_shape(index, &[ways, x[1], hidden]))?;
    site.expect_shape(7, &[ways, times(3)]).map(|()| [x[0], ways, x[1], hidden])
}

fn infer(site: &Site<'_>) -> Result<Types> {
    let y = check(site, None)?;
    (8..12).try_for_each(|index| site.expect_shape(index, &[y[1], shape::product(&[4, y[3]])]))?;
    Ok((0..3).map(|index| Type { dtype: DType::F32, shape: y[index.min(1)..].into() }).collect())
}

fn dynamic(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let (lstm, mut inputs) = (as_lstm(op)?, inputs.to_vec());
    let hidden = op.get("hidden_size").map(|_| op.int("hidden_size"));
    let [_, ways, _, hidden] = b.inspect(op, &inputs, |site| check(site, hidden))?;
    let sizes = [b.ints([ways]), b.extent(required::<3>(&inputs)[2], 2)?];
    let sizes = b.along("Concat", &sizes, 0)?;
    for index in 8..12 {
        let [given] = required(&inputs[index..]);
        let rank = b.rank_of(given)?.clamp(1, 2);
        let wanted = [ways, shape::product(&[4, hidden])];
        b.inspect(op, &inputs, |site| site.expect_shape(index, &wanted[..rank]))?;
        inputs[index] = Some(formula!(b, Expand({ b.with_axes(given, 1, 2 - rank)? }, sizes))?);
    }
    if !is_usual_cell(&lstm)? {
        return in_floats(b, lstm, &inputs);
    }
    let direction = op.choice("direction", &["forward", "reverse", "bidirectional"])?;
    b.apply(Op::new(builtin(NAME), &[("direction", direction.into())], 3)?, &inputs).map(Some)
}

/// Takes the form's inputs.
fn in_floats(b: &mut Builder<'_>, lstm: Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let mut operands = inputs[..8].to_vec();
    for places in WEIGHTS {
        let [codes, scales, zeros] = required(&places.map(|at| inputs[at]));
        let (scales, zeros) = (b.with_axes(scales, 1, 1)?, b.with_axes(zeros, 1, 1)?);
        let weights = formula!(b, Mul({ centred(b, codes, Some(zeros), DType::F32)? }, scales))?;
        operands[places[0]] = Some(b.permuted(weights, [0, 2, 1])?);
    }
    b.apply(lstm, &operands).map(Some)
}
