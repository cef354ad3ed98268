//! Einsum, as views, sums and matrix products of two operands at a time.

use smallvec::smallvec;

use super::*;

/// A letter or, below `A`, one of the axes of an ellipsis, which are numbered from its right.
type Label = u8;

/// Choosing the order of the products takes the square of their number.
const MOST_OPERANDS: usize = 256;

/// A value, with a label for each axis.
struct Operand {
    value: Value,
    labels: Vec<Label>,
}

pub(super) fn ops() -> Vec<Definition> {
    vec![
        Definition::composite("Einsum", [data("Inputs").variadic()], einsum)
            .widened(bfloat16_since_28)
            .numerics(|_| Numerics::Multiplies)
            .with("equation", Presence::Required, ""),
    ]
}

/// The labels of a term, whose ellipsis stands for `spare(letters)` axes.
fn labels(term: &str, spare: impl Fn(usize) -> usize) -> Result<Vec<Label>, String> {
    let (before, after) = term.split_once("...").unwrap_or((term, ""));
    if let Some(other) = before.chars().chain(after.chars()).find(|c| !c.is_ascii_alphabetic()) {
        return Err(format!("has {other:?} where a letter belongs"));
    }
    let count = if term.contains("...") { spare(before.len() + after.len()) } else { 0 };
    Ok(before.bytes().chain((0..count as Label).rev()).chain(after.bytes()).collect())
}

/// The labels of each input and of the output, or what is wrong with the equation.
fn parse(equation: &str, ranks: &[usize]) -> Result<(Vec<Vec<Label>>, Vec<Label>), String> {
    let equation = equation.replace(' ', "");
    let (left, right) =
        equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    let terms: Vec<_> = left.split(',').collect();
    if terms.len() != ranks.len() {
        return Err(format!("has {} terms for {} inputs", terms.len(), ranks.len()));
    }
    let input = |(term, &rank): (&&str, &usize)| match labels(term, |letters| {
        rank.saturating_sub(letters)
    })? {
        labels if labels.len() == rank => Ok(labels),
        _ => Err(format!("has the term {term:?} for an input of {rank} dimensions")),
    };
    let inputs = terms.iter().zip(ranks).map(input).collect::<Result<Vec<_>, String>>()?;
    let all = inputs.concat();
    let uses = |labels: &[Label], label| labels.iter().filter(|&&other| other == label).count();
    let spare = (0..b'A').take_while(|label| all.contains(label)).count();
    let once: String =
        (b'A'..=b'z').filter(|&label| uses(&all, label) == 1).map(char::from).collect();
    let output = labels(right.unwrap_or(&format!("...{once}")), |_| spare)?;
    match output.iter().find(|&&label| uses(&output, label) > 1 || !all.contains(&label)) {
        Some(&label) => Err(format!(
            "must have {:?} in an input, and only once in its output",
            char::from(label)
        )),
        None => Ok((inputs, output)),
    }
}

fn einsum(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    if inputs.len() > MOST_OPERANDS {
        let count = inputs.len();
        return Err(Error::invalid(format!("has {count} inputs; the most is {MOST_OPERANDS}")));
    }
    let dtype = b.takes(op, inputs, Takes::Numbers)?;
    let Some(Attribute::String(equation)) = op.get("equation") else { return Ok(None) };
    let equation = String::from_utf8_lossy(equation);
    let ranks = inputs.iter().flatten().map(|&x| b.rank_of(x)).collect::<Result<Vec<_>>>()?;
    let (terms, output) = parse(&equation, &ranks)
        .map_err(|flaw| Error::invalid(format!("the equation {equation:?} {flaw}")))?;
    let is_summed_alone = |label: &Label| {
        !output.contains(label) && terms.iter().filter(|term| term.contains(label)).count() == 1
    };
    let has_partial_results =
        terms.len() > 2 || terms.len() == 2 && terms.iter().flatten().any(is_summed_alone);
    let wide = match dtype.size() {
        // MatMul takes no narrower integers, and these give the same low bits.
        ..4 if dtype.is_integer() => DType::I32,
        // A partial result may be beyond the range of a 16-bit float though the whole is not.
        ..4 if has_partial_results => DType::F32,
        _ => dtype,
    };
    let operands =
        inputs.iter().flatten().zip(terms).map(|(&value, labels)| {
            Operand { value: b.cast(value, wide)?, labels }.diagonal(b, op)
        });
    let mut rest = operands.collect::<Result<Vec<_>>>()?;
    let mut result = rest.remove(0);
    while !rest.is_empty() {
        // An operand that shares no label would make an outer product, so it waits.
        let shares =
            |other: &Operand| other.labels.iter().any(|label| result.labels.contains(label));
        let next = rest.remove(rest.iter().position(shares).unwrap_or(0));
        let needed: Vec<_> =
            rest.iter().flat_map(|later| &later.labels).chain(&output).copied().collect();
        let left = result.keeping(b, &[&needed[..], &next.labels].concat())?;
        let right = next.keeping(b, &[&needed[..], &left.labels].concat())?;
        result = product(b, op, [left, right], &needed)?;
    }
    let y = result.keeping(b, &output)?.ordered(b, &output)?;
    gives(b.cast(y, dtype))
}

impl Operand {
    fn axis(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    /// Merges the axes that share a label.
    fn diagonal(mut self, b: &mut Builder<'_>, op: &Op) -> Result<Self> {
        for second in (0..self.labels.len()).rev() {
            let Some(first) = self.axis(self.labels[second]).filter(|&first| first < second) else {
                continue;
            };
            self.value =
                b.private_op(op, "diagonal", &[Some(self.value)]).given([first, second]).view(
                    |site| {
                        let [first, second] = [0, 1].map(|at| site.numbers()[at] as usize);
                        let mut sizes = Dims::from_slice(site.input(0).shape);
                        let other = sizes.remove(second);
                        sizes[first] = shape::unify(sizes[first], other)
                            .ok_or_else(|| mismatch(sizes[first], other))?;
                        Type::one(site.input(0).dtype, sizes)
                    },
                    |site, layout, _| {
                        Ok(smallvec![
                            layout.diagonal(site.numbers()[0] as usize, site.numbers()[1] as usize)
                        ])
                    },
                )?;
            self.labels.remove(second);
        }
        Ok(self)
    }

    /// Sums over the other labels.
    fn keeping(mut self, b: &mut Builder<'_>, wanted: &[Label]) -> Result<Self> {
        let unwanted = (0..).zip(&self.labels).filter(|(_, label)| !wanted.contains(label));
        let axes: Vec<i64> = unwanted.map(|(axis, _)| axis).collect();
        if !axes.is_empty() {
            let axes = b.ints(axes);
            self.value =
                b.call_with("ReduceSum", &[self.value, axes], &[("keepdims", 0.into())])?;
            self.labels.retain(|label| wanted.contains(label));
        }
        Ok(self)
    }

    /// The value with its axes in the order of `labels`, which has all of its own.
    fn ordered(&self, b: &mut Builder<'_>, labels: &[Label]) -> Result<Value> {
        b.permuted(self.value, labels.iter().filter_map(|&label| self.axis(label)))
    }

    /// Broadcasts the axes that are about to be contracted with those of `other`.
    fn matched(&self, b: &mut Builder<'_>, op: &Op, other: &Self, inner: &[Label]) -> Result<Self> {
        let pairs: Vec<_> = inner
            .iter()
            .filter_map(|&label| Some([self.axis(label)?, other.axis(label)?]))
            .collect();
        let (own, others) = (&b.ty(self.value)?.shape, &b.ty(other.value)?.shape);
        // What is unknown in the other is checked by its step, so that a weight stays a constant.
        let stays = |&[a, b]: &[usize; 2]| {
            own[a] != UNKNOWN && (own[a] == others[b] || own[a] != 1 && others[b] == UNKNOWN)
        };
        let mut value = self.value;
        if !pairs.iter().all(stays) {
            value = b
                .private_op(op, "match", &[Some(value), Some(other.value)])
                .given(pairs.concat())
                .view(
                    |site| {
                        let mut sizes = Dims::from_slice(site.input(0).shape);
                        for pair in site.numbers().chunks(2) {
                            let (size, other) = (
                                &mut sizes[pair[0] as usize],
                                site.input(1).shape[pair[1] as usize],
                            );
                            *size = shape::broadcast(&[*size], &[other])
                                .map_err(|_| mismatch(*size, other))?[0];
                        }
                        Type::one(site.input(0).dtype, sizes)
                    },
                    |_, layout, types| Ok(smallvec![layout.broadcast(&types[0].shape)]),
                )?;
        }
        Ok(Self { value, labels: self.labels.clone() })
    }
}

fn mismatch(a: i64, b: i64) -> Error {
    Error::invalid(format!("axes that the equation gives one label have the sizes {a} and {b}"))
}

/// Multiplies two operands, and sums over the labels that they share and that are not `needed`.
fn product(
    b: &mut Builder<'_>,
    op: &Op,
    [left, right]: [Operand; 2],
    needed: &[Label],
) -> Result<Operand> {
    let (shared, rows): (Vec<_>, Vec<_>) =
        left.labels.iter().partition(|label| right.labels.contains(label));
    let (batch, inner): (Vec<Label>, Vec<Label>) =
        shared.iter().partition(|label| needed.contains(label));
    let columns: Vec<_> =
        right.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
    let labels = [&batch[..], &rows, &columns].concat();
    let (x, y) = (left.matched(b, op, &right, &inner)?, right.matched(b, op, &left, &inner)?);
    let x = x.ordered(b, &[&batch[..], &rows, &inner].concat())?;
    let y = y.ordered(b, &[&batch[..], &inner, &columns].concat())?;
    let [batch, rows, inner, columns] = [batch, rows, inner, columns].map(|labels| labels.len());
    if inner == 0 {
        let value = formula!(
            b,
            Mul({ b.with_axes(x, batch + rows, columns)? }, { b.with_axes(y, batch, rows)? })
        )?;
        return Ok(Operand { value, labels });
    }
    let matrices = |b: &mut Builder<'_>, x, runs: [usize; 2]| {
        b.merge(x, &[&vec![1; batch][..], &runs].concat())
    };
    let z = formula!(
        b,
        MatMul({ matrices(b, x, [rows, inner])? }, { matrices(b, y, [inner, columns])? })
    )?;
    let axes =
        |value, from: usize, count| (from..from + count).map(move |axis| vec![(value, axis)]);
    let groups: Vec<_> = axes(z, 0, batch)
        .chain(axes(x, batch, rows))
        .chain(axes(y, batch + inner, columns))
        .collect();
    Ok(Operand { value: b.regroup(z, &groups)?, labels })
}
