//! Problems for a run of elementwise ops as one, and their answers.

use plugbay::{DType, Result};

use super::edges;
use super::elementwise::each_shape;
use crate::kernel::elements::Precision;
use crate::kernel::problem::{Maker, Problem, Set};
use crate::kernel::reference::{Answer, Reference};
use crate::kernel::tolerance::Tolerance;

/// Steps, with `T` for the dtype, and the number of inputs. None magnifies an error in another.
const SMOOTH: &[(&str, usize)] = &[
    ("T Sigmoid 0; T Mul 0 2; T Mul 3 1", 2),
    (
        "T Tanh 0; T Exp 2; T Log 3; T Atan 1; T Sub 4 5; T Sin 0; T Add 6 7; T Cos 1; T Sub 8 9; \
         T Erf 0; T Add 10 11; T Expm1 2; T Sub 12 13; T Sqrt 3; T Log1p 15; T Add 14 16; \
         T Reciprocal 3; T Pow 18 9; T Sub 17 19; T Div 1 3; T Add 20 21; \
         T Gelu 0 approximate=none; T Gelu 1 approximate=tanh; T Sub 23 24; T HardSwish 0; \
         T HardSigmoid 1 alpha=0.25 beta=0.375; T Add 26 27; T LeakyRelu 1 alpha=-0.5; \
         T Add 22 25; T Sub 28 29; T Add 30 31",
        2,
    ),
];

/// Steps that round nothing.
const EXACT: &str = "\
    bool Less 0 1; bool GreaterOrEqual 2 3; bool Xor 7 8; T Floor 4; T Ceil 5; bool Equal 10 11; \
    bool Not 12; bool And 9 13; bool Greater 6 0; bool LessOrEqual 1 2; bool And 15 16; \
    bool Or 14 17; T Round 3; T Sign 6; T Max 19 20; T Abs 0; T Neg 22; T Relu 1; T Where 9 23 24; \
    T Min 25 4; T Where 18 21 26";

/// A Cast rounds, or truncates, whatever follows it.
const CASTS: &str = "\
    int32 Cast 0; int32 Mul 1 1; int64 Cast 2; int64 Neg 3; H Cast 0; T Cast 5; T Cast 4; \
    bool Cast 1; T Where 8 6 7";

pub(super) fn problems(_: &str, set: Set, maker: &Maker, _: &[DType]) -> Vec<Problem> {
    let other = if maker.dtype == DType::BF16 { DType::F16 } else { DType::BF16 };
    let with_steps = |problem: Problem, steps: &str| {
        let steps = steps.replace("T ", &format!("{} ", maker.dtype));
        problem.attribute("steps", steps.replace("H ", &format!("{other} ")).as_str())
    };
    if set == Set::Edges {
        let problem = Problem { is_exact: true, ..Problem::new([edges(maker.dtype)]) };
        return vec![with_steps(problem, "T Neg 0; T Relu 1; T Min 2 0")];
    }
    let all = SMOOTH.iter().map(|&(steps, count)| (steps, count, false));
    let all = all.chain([(EXACT, 7, true), (CASTS, 1, true)]).enumerate();
    let of_steps = |(turn, (steps, count, is_exact)): (usize, (&str, usize, bool))| {
        let inputs = |shape: &[i64]| Problem::new((0..count).map(|_| maker.ordinary(shape)));
        let problems = each_shape(set, inputs).into_iter().skip(turn % 2).step_by(2);
        Vec::from_iter(problems.map(|problem| with_steps(Problem { is_exact, ..problem }, steps)))
    };
    all.flat_map(of_steps).collect()
}

/// The steps one by one on the cpu. No value on the way is over 16.
pub(in crate::kernel) fn answer(
    reference: &Reference,
    dtype: DType,
    problem: &Problem,
) -> Result<Answer> {
    let values = reference.call("plugbay.FusedElementwise", problem)?;
    let epsilons = if dtype.size() < 4 { 32.0 } else { 512.0 };
    let bound = if problem.is_exact { 0.0 } else { epsilons * Precision::of(dtype).epsilon };
    let tolerance = Tolerance::Within(vec![bound; values.to_f64().len()]);
    Ok(Answer::new(dtype, values, tolerance))
}
