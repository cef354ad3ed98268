//! Running totals along an axis.

use super::*;

pub(super) fn ops() -> Vec<Definition> {
    let text = "X [outer, n, inner] → Y, of the same shape, accumulated along n.";
    let running = |name, form| {
        let arrange = Arrange::With(|site, shape| {
            let sizes = axis(site)?.map_or([UNKNOWN; 3], |axis| around(shape, axis..axis + 1));
            arrangement([Feed::reshape(&sizes)], &sizes)
        });
        let infer =
            |site: &Site<'_>| axis(site).and(site.dtype(Takes::Numbers)).and(site.unchanged());
        Definition::new(name, form, [data("x"), host("axis")], infer, Action::Kernel(arrange, text))
            .attribute("exclusive", 0)
            .shown()
            .attribute("reverse", 0)
            .shown()
    };
    let arrange = Arrange::With(|site, _| {
        around_axis(site).and_then(|sizes| arrangement([Feed::reshape(&sizes)], &sizes))
    });
    let infer = |site: &Site<'_>| site.axis().and(site.dtype(Takes::Floats)).and(site.unchanged());
    vec![
        running("CumSum", 11),
        running("CumProd", 26).since(26),
        Definition::new("LogCumSumExp", 29, [data("X")], infer, Action::Kernel(arrange, text))
            .since(29)
            .attribute("axis", 0),
    ]
}

fn axis(site: &Site<'_>) -> Result<Option<usize>> {
    site.integer(1)?.map(|axis| shape::axis(axis, site.input(0).shape.len())).transpose()
}
