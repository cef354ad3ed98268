//! ONNX Runtime's own ops, which its optimisers, quantisers and model builders write. Each is
//! lowered to the forms that devices already have.

mod attention;
mod dynamic;
mod fused;
mod grouped_query;
mod norms;
mod qoperators;
mod refusals;
mod rotary;

use super::*;

pub(super) fn ops() -> Vec<Definition> {
    let families = [
        attention::ops,
        dynamic::ops,
        fused::ops,
        grouped_query::ops,
        norms::ops,
        qoperators::ops,
        rotary::ops,
    ];
    families.into_iter().flat_map(|family| family()).collect()
}
