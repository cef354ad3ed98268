//! ConvTranspose and Col2Im, and `plugbay.OverlapAdd`, by which both can add up blocks that overlap. In
//! its decomposition each output element gathers its terms, so no device needs a scatter.

use super::convolution::per_channel;
use super::phases::{self, Spread};
use super::windows::{completed, completing, filtering};
use super::*;
use crate::ops::Operand;

pub(super) fn ops() -> Vec<Definition> {
    let list = || Attribute::Ints(vec![]);
    let text = "X [N, C, spatial..], W [C, M/group, kernel..], optional B [M]; pads, as for MaxPool → Y [N, M, \
                spatial..]. Along each axis, element i of X times tap t is added at i × stride + t × dilation − the \
                leading pad, if that is in Y. The trailing pad is how far the taps reach past Y's end. If it is 0, Y \
                may be longer than they reach. What no tap reaches is the bias, or 0. C, or a spatial size of X, may be 0.";
    let inputs = [data("X"), data("W"), data("B").optional()];
    let action = Action::Kernel(Arrange::With(arrange_transposed), text);
    let transposed = Definition::new("ConvTranspose", 11, inputs, infer_transposed, action)
        .numerics(|_| Numerics::Multiplies)
        .lower(completing)
        .decompose(conv_transpose);
    let columns = Definition::composite(
        "Col2Im",
        [data("input"), host("image_shape"), host("block_shape")],
        col2im,
    );
    let text = "X [N, C, kernel.., blocks..]; sizes and leading pads, each host-valued int64 with one value for each \
                spatial axis → Y [N, C, sizes..], the sum of the blocks, as in Col2Im. Along each axis, element t of \
                block i is added at i × stride + t × dilation − pad, if that is in Y. There may be no blocks.";
    let inputs = [data("X"), host("sizes"), host("pads")];
    let action = Action::Kernel(Arrange::AsIs, text);
    vec![
        Definition::new("plugbay.OverlapAdd", 1, inputs, infer_sum, action)
            .with("strides", Presence::Required, list())
            .shown()
            .with("dilations", Presence::Required, list())
            .shown()
            .decompose(by_gathering),
        (filtering(transposed).attribute("group", 1).shown())
            .with("output_padding", Presence::Optional, list())
            .with("output_shape", Presence::Optional, list()),
        filtering(columns),
    ]
}

/// Along one axis, element `tap` of block `index` lands at `index × stride + tap × dilation − before`.
#[derive(Clone, Copy)]
struct Overlap {
    kernel: i64,
    blocks: i64,
    size: i64,
    stride: i64,
    dilation: i64,
    before: i64,
}

/// The taps that land in one place are `period` apart, and only multiples of `gcd` are reached.
#[derive(Clone, Copy)]
struct Rhythm {
    gcd: i64,
    period: i64,
    /// The first tap that reaches `gcd`, give or take whole strides.
    unit: i64,
}

impl Overlap {
    /// The distance from where the first element lands to just past the last.
    fn reach(&self) -> i64 {
        let taps = self.dilation.saturating_mul(self.kernel - 1).saturating_add(1);
        self.stride.saturating_mul(self.blocks - 1).saturating_add(taps)
    }

    /// By Euclid's extended algorithm.
    fn rhythm(&self) -> Rhythm {
        let (mut a, mut b) = ([self.stride, 0], [self.dilation, 1]);
        while b[0] != 0 {
            (a, b) = (b, [a[0] % b[0], a[1] - a[0] / b[0] * b[1]]);
        }
        let period = self.stride / a[0];
        Rhythm { gcd: a[0], period, unit: a[1].rem_euclid(period) }
    }

    /// The most elements that land in one place.
    fn depth(&self, Rhythm { period, .. }: Rhythm) -> i64 {
        if self.kernel == UNKNOWN { UNKNOWN } else { (self.kernel - 1) / period + 1 }
    }

    /// The tap and the block of one of the `depth` elements that may land at a place, if it does.
    fn term(&self, Rhythm { gcd, period, unit }: Rhythm, place: i64, nth: i64) -> Option<[i64; 2]> {
        let reach = place.checked_add(self.before).filter(|reach| reach % gcd == 0)?;
        let tap = (reach / gcd % period * unit % period).checked_add(nth * period)?;
        let block = (reach - tap.checked_mul(self.dilation)?) / self.stride;
        (tap < self.kernel && (0..self.blocks).contains(&block)).then_some([tap, block])
    }
}

fn table_type(axes: &[Overlap]) -> Result<Types> {
    let depth =
        shape::product(&axes.iter().map(|axis| axis.depth(axis.rhythm())).collect::<Dims>());
    Type::one(
        DType::I64,
        [depth].into_iter().chain(axes.iter().map(|axis| axis.size)).collect::<Dims>(),
    )
}

/// `[terms, sizes..]` positions in `[kernel.., blocks..]`. The position after the last stands for none.
fn table(axes: &[Overlap]) -> Result<Option<Array>> {
    let sizes = table_type(axes)?.swap_remove(0).shape;
    if !shape::is_known(&sizes) || axes.iter().any(|axis| axis.blocks.min(axis.before) == UNKNOWN) {
        return Ok(None);
    }
    let [kernel, blocks] = [|axis: &Overlap| axis.kernel, |axis: &Overlap| axis.blocks]
        .map(|size| shape::product(&axes.iter().map(size).collect::<Dims>()));
    let none = shape::byte_size(DType::U8, &[kernel, blocks])? as i64;
    let rhythms: Vec<_> = axes.iter().map(Overlap::rhythm).collect();
    let places = shape::product(&sizes[1..]);
    tabulate(&sizes, |at| {
        let (mut term, mut place, mut position, mut steps) =
            (at / places, at % places, 0, [blocks, 1]);
        for (axis, &rhythm) in axes.iter().zip(&rhythms).rev() {
            let depth = axis.depth(rhythm);
            let found = axis.term(rhythm, place % axis.size, term % depth);
            let Some([tap, block]) = found.filter(|_| none > 0) else { return none };
            position += tap * steps[0] + block * steps[1];
            (term, place, steps) =
                (term / depth, place / axis.size, [steps[0] * axis.kernel, steps[1] * axis.blocks]);
        }
        position
    })
}

/// The axes of a `plugbay.OverlapAdd`.
fn stated_axes(site: &Site<'_>) -> Result<Vec<Overlap>> {
    let x = site.input(0).shape;
    let [strides, dilations] =
        ["strides", "dilations"].map(|name| site.op.ints(name).unwrap_or_default());
    let (rank, is_step) = (strides.len(), |step| (1..1 << 31).contains(step));
    let list = |index| {
        site.expect_shape(index, &[rank as i64])?;
        match (site.input(index).dtype, site.list(index)?) {
            (DType::I64, List::Known(list)) if list.iter().all(|&value| value >= 0) => Ok(list),
            (DType::I64, List::Unknown(_)) => Ok(Dims::from_elem(UNKNOWN, rank)),
            _ => Err(Error::invalid("sizes and pads must be int64, and not negative")),
        }
    };
    if rank == 0
        || [x.len(), dilations.len()] != [2 + 2 * rank, rank]
        || !strides.iter().chain(dilations).all(is_step)
        || x[2..2 + rank].iter().any(|size| *size != UNKNOWN && !is_step(size))
    {
        return Err(Error::invalid(
            "X must be [N, C, kernel.., blocks..], with a kernel size, a stride and a dilation from 1 to 2^31 - 1 for each spatial axis",
        ));
    }
    let (sizes, pads) = (list(1)?, list(2)?);
    let axis = |at: usize| Overlap {
        kernel: x[2 + at],
        blocks: x[2 + rank + at],
        size: sizes[at],
        stride: strides[at],
        dilation: dilations[at],
        before: pads[at],
    };
    Ok((0..rank).map(axis).collect())
}

fn infer_sum(site: &Site<'_>) -> Result<Types> {
    let sizes = stated_axes(site)?.into_iter().map(|axis| axis.size);
    let sizes: Dims = site.input(0).shape[..2].iter().copied().chain(sizes).collect();
    Type::one(site.dtype(Takes::Numbers)?, sizes)
}

fn by_gathering(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x] = required(inputs);
    let places = (b.private_op(op, "places", inputs))
        .table(|site| table_type(&stated_axes(site)?), |site| table(&stated_axes(site)?))?;
    let columns = b.merge(x, &[1, 1, b.rank_of(x)? - 2])?;
    let (pads, axes) = (b.ints([0, 0, 0, 0, 0, 1]), b.ints([2]));
    let columns = b.call("Pad", &[columns, pads])?;
    let terms = b.along("Gather", &[columns, places], 2)?;
    gives(b.call_with("ReduceSum", &[terms, axes], &[("keepdims", 0.into())]))
}

/// The axes of a ConvTranspose or a Col2Im.
fn implied_axes(site: &Site<'_>) -> Result<Vec<Overlap>> {
    // A step of the op has a longer name.
    match site.op.definition.name.starts_with("Col2Im") {
        true => column_axes(site),
        false => transposed_axes(site),
    }
}

/// Checks a ConvTranspose or a Col2Im, and gives the sizes and the pads of its `plugbay.OverlapAdd`.
fn placement(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<[Value; 2]> {
    let mut list = |name, which: usize| {
        b.private_op(op, name, inputs).given([which]).table(
            |site| Type::one(DType::I64, &[implied_axes(site)?.len() as i64][..]),
            |site| {
                let (axes, which) = (implied_axes(site)?, site.numbers()[0] as usize);
                let is_known =
                    |axis: &Overlap| shape::is_known(&[axis.kernel, axis.blocks, axis.size]);
                let list = axes.iter().map(|axis| [axis.size, axis.before][which]);
                Ok(axes.iter().all(is_known).then(|| Array::vector(list.collect::<Vec<_>>())))
            },
        )
    };
    Ok([list("sizes", 0)?, list("pads", 1)?])
}

fn add_up(b: &mut Builder<'_>, op: &Op, blocks: Value, [sizes, pads]: [Value; 2]) -> Result<Value> {
    let op = completed(op, &vec![1; b.rank_of(blocks)? / 2 + 1])?;
    let steps = ["strides", "dilations"]
        .map(|name| (name, op.ints(name).unwrap_or_default().to_vec().into()));
    b.call_with("plugbay.OverlapAdd", &[blocks, sizes, pads], &steps)
}

fn transposed_axes(site: &Site<'_>) -> Result<Vec<Overlap>> {
    let (x, w) = (site.input(0).shape, site.input(1).shape);
    let (op, group, rank) = (completed(site.op, x)?, site.op.int("group"), x.len() - 2);
    let stated = op
        .ints("kernel_shape")
        .is_none_or(|kernel| w.len() > 2 && shape::may_equal(kernel, &w[2..]));
    let divides = group > 0
        && (w.first() == Some(&UNKNOWN) || w.first().is_some_and(|channels| channels % group == 0));
    if w.len() != x.len()
        || shape::unify(x[1], w[0]).is_none()
        || !divides
        || !stated
        || w[2..].contains(&0)
    {
        return Err(Error::invalid(format!(
            "with group = {group}, X {} cannot take the filters W {}, which must be [C, M/group, kernel..] with C a multiple of group",
            Shown(x),
            Shown(w)
        )));
    }
    site.expect_shape(2, &[shape::product(&[w[1], group])])?;
    let list = |name| match op.ints(name) {
        // Some exporters put the batch and the channels first.
        Some(list)
            if [rank, rank + 2].contains(&list.len())
                && list.iter().all(|size| (0..1 << 31).contains(size)) =>
        {
            Ok(Some(&list[list.len() - rank..]))
        }
        Some(list) => Err(Error::invalid(format!(
            "{name} must have {rank} values, from 0 to 2^31 - 1, but is {list:?}"
        ))),
        None => Ok(None),
    };
    let (extra, asked) = (list("output_padding")?, list("output_shape")?);
    let [strides, dilations, pads] =
        ["strides", "dilations", "pads"].map(|name| op.ints(name).unwrap_or_default());
    let padding = op.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])?;
    let axis = |at: usize| {
        let (kernel, blocks, stride, dilation) = (w[2 + at], x[2 + at], strides[at], dilations[at]);
        let mut axis = Overlap {
            kernel,
            blocks,
            size: asked.map_or(UNKNOWN, |sizes| sizes[at]),
            stride,
            dilation,
            before: 0,
        };
        if kernel == UNKNOWN || blocks == UNKNOWN {
            return Ok(axis);
        }
        let whole = axis.reach().saturating_add(extra.map_or(0, |extra| extra[at]));
        if asked.is_none() && !padding.starts_with("SAME") {
            let [before, after] =
                if padding == "VALID" { [0; 2] } else { [pads[at], pads[rank + at]] };
            (axis.before, axis.size) = (before, whole - before - after);
        } else {
            axis.size = asked.map_or(blocks.saturating_mul(stride), |sizes| sizes[at]);
            // A result that is longer than the blocks reach is filled out at its end.
            let total = (whole - axis.size).max(0);
            axis.before = if padding == "SAME_UPPER" { total / 2 } else { total - total / 2 };
        }
        if axis.size < 0 {
            return Err(Error::invalid(format!(
                "the pads {pads:?} leave nothing of an axis of {whole}"
            )));
        }
        Ok(axis)
    };
    (0..rank).map(axis).collect()
}

fn infer_transposed(site: &Site<'_>) -> Result<Types> {
    let (dtype, axes) = (site.dtype(Takes::Floats)?, transposed_axes(site)?);
    let filters = shape::product(&[site.input(1).shape[1], site.op.int("group")]);
    let sizes = [site.input(0).shape[0], filters].into_iter();
    Type::one(dtype, sizes.chain(axes.iter().map(|axis| axis.size)).collect::<Dims>())
}

fn arrange_transposed(site: &Site<'_>, output: &[i64]) -> Result<Arrangement> {
    // Only with `output_shape` do the pads depend on X's sizes, so any that outlast them will do.
    let mut sizes = Dims::from(site.input(0).shape);
    if site.op.ints("output_shape").is_none() {
        sizes[2..].iter_mut().filter(|size| **size == UNKNOWN).for_each(|size| *size = 1 << 32);
    }
    let x = Operand { shape: &sizes, ..site.input(0) };
    let axes = transposed_axes(&Site { inputs: &[Some(x), site.optional(1)], ..*site })?;
    let pads = |axis: &Overlap| match shape::is_known(&[axis.kernel, axis.blocks]) {
        true => [axis.before, (axis.reach() - axis.before).saturating_sub(axis.size).max(0)],
        false => [UNKNOWN; 2],
    };
    let pads = [0, 1].into_iter().flat_map(|end| axes.iter().map(move |axis| pads(axis)[end]));
    let feeds = [site.input(0).shape, site.input(1).shape, &output[1..2]].map(Feed::reshape);
    arrangement(feeds.into_iter().chain([Feed::Ints(pads.collect())]), output)
}

/// The axes of a checked op, if it can be taken phase by phase whatever the size of its input.
fn spreads(op: &Op, x: &[i64], w: &[i64]) -> Result<Option<Vec<Spread>>> {
    let (op, rank) = (completed(op, x)?, x.len() - 2);
    let [strides, dilations, pads, extra] = ["strides", "dilations", "pads", "output_padding"]
        .map(|name| op.ints(name).unwrap_or_default());
    if !shape::is_known(w) || w.contains(&0) || op.ints("output_shape").is_some() {
        return Ok(None);
    }
    let padding = op.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])?;
    let axis = |at: usize| {
        let (kernel, stride) = (w[2 + at], strides[at]);
        let extra = extra.len().checked_sub(rank - at).map_or(0, |at| extra[at]);
        let total = kernel + extra - stride;
        let [before, after] = match padding {
            "NOTSET" => [pads[at], pads[rank + at]],
            "VALID" => [0; 2],
            "SAME_UPPER" => [total / 2, total - total / 2],
            _ => [total - total / 2, total / 2],
        };
        // An input that is shorter than a phase's taps would be mostly padding.
        let is_short = (0..kernel / stride).contains(&x[2 + at]);
        let suits = dilations[at] == 1 && stride <= kernel && !is_short;
        suits.then_some(Spread { kernel, stride, cut: [before, after - extra] })
    };
    // Each axis may double the number of convolutions.
    Ok((0..rank).map(axis).collect::<Option<_>>().filter(|_| rank <= 3))
}

/// Where phases will not do, each input element makes a block of each output channel: one product for each group.
fn conv_transpose(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let ([_, w], dtype) = (required(inputs), b.takes(op, inputs, Takes::Floats)?);
    let x = (b.private_op(op, "checked", inputs))
        .reshape(|site| transposed_axes(site).and_then(|_| site.unchanged()))?;
    // Phases pad the input with zeros, of which a tap that is not finite would make NaNs.
    if let Some(axes) = spreads(op, &b.ty(x)?.shape, &b.ty(w)?.shape)?
        && b.program.facts(w).constant.as_ref().is_some_and(|w| w.numbers().all(f64::is_finite))
    {
        return gives(phases::convolve(b, op, &[Some(x), Some(w), optional(inputs, 2)], &axes));
    }
    let (x, w) = (b.single(x)?, b.single(w)?);
    let places = placement(b, op, inputs)?;
    let rank = b.rank_of(x)?;
    let grouped = |b: &mut Builder<'_>, value, axis| {
        b.private_op(op, "group", &[Some(value)]).given([axis]).reshape(|site| {
            let (sizes, axis, group) =
                (site.input(0).shape, site.numbers()[0] as usize, site.op.int("group"));
            let each = if sizes[axis] == UNKNOWN { UNKNOWN } else { sizes[axis] / group };
            site.reshaped(
                &[&sizes[..axis], &[group, each, shape::product(&sizes[axis + 1..])]].concat(),
            )
        })
    };
    let (rows, filters) = (grouped(b, x, 1)?, grouped(b, w, 0)?);
    let filters = b.permuted(filters, [0, 2, 1])?;
    let blocks = formula!(b, MatMul(filters, rows))?;
    let mut groups = vec![vec![(blocks, 0)], vec![(blocks, 1), (w, 1)]];
    groups.extend([w, x].into_iter().flat_map(|of| (2..rank).map(move |axis| vec![(of, axis)])));
    let blocks = b.regroup(blocks, &groups)?;
    let mut y = add_up(b, op, blocks, places)?;
    if let Some(bias) = optional(inputs, 2) {
        let bias = b.single(bias).and_then(|bias| per_channel(b, bias, rank))?;
        y = b.call("Add", &[y, bias])?;
    }
    gives(b.cast(y, dtype))
}

fn column_axes(site: &Site<'_>) -> Result<Vec<Overlap>> {
    let (x, lists) = (site.input(0).shape, [site.list(1)?, site.list(2)?]);
    let rank = shape::product(site.input(1).shape) as usize;
    (1..3).try_for_each(|index| site.expect_shape(index, &[rank as i64]))?;
    let op = completed(site.op, &vec![1; rank + 2])?;
    let [strides, dilations, pads] =
        ["strides", "dilations", "pads"].map(|name| op.ints(name).unwrap_or_default());
    let [image, block] =
        lists.map(|list| if let List::Known(sizes) = list { Some(sizes) } else { None });
    let bounded =
        |sizes: &Option<Dims>| sizes.iter().flatten().all(|size| (1..1 << 31).contains(size));
    if x.len() != 3 || !bounded(&image) || !bounded(&block) {
        return Err(Error::invalid(
            "the input must be [N, C × block, blocks], and each size of the image and the block positive",
        ));
    }
    let axis = |at: usize| {
        let [size, kernel] =
            [&image, &block].map(|sizes| sizes.as_ref().map_or(UNKNOWN, |sizes| sizes[at]));
        let room = size + pads[at] + pads[rank + at] - dilations[at] * (kernel - 1) - 1;
        let blocks = if size == UNKNOWN || kernel == UNKNOWN {
            UNKNOWN
        } else {
            (room.div_euclid(strides[at]) + 1).max(0)
        };
        Overlap {
            kernel,
            blocks,
            size,
            stride: strides[at],
            dilation: dilations[at],
            before: pads[at],
        }
    };
    let axes: Vec<_> = (0..rank).map(axis).collect();
    site.expect_shape(
        0,
        &[UNKNOWN, UNKNOWN, shape::product(&axes.iter().map(|axis| axis.blocks).collect::<Dims>())],
    )?;
    Ok(axes)
}

fn col2im(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    if let later @ Some(_) = b.await_lengths(op, inputs, &[1, 2]) {
        return Ok(later);
    }
    b.takes(op, inputs, Takes::Numbers)?;
    let places = placement(b, op, inputs)?;
    let blocks = b.private_op(op, "blocks", inputs).reshape(|site| {
        let (x, axes) = (site.input(0).shape, column_axes(site)?);
        let kernel: Dims = axes.iter().map(|axis| axis.kernel).collect();
        let blocks: Dims = axes.iter().map(|axis| axis.blocks).collect();
        let taps = shape::product(&kernel);
        let channels = if x[1] == UNKNOWN || taps == UNKNOWN { UNKNOWN } else { x[1] / taps };
        site.reshaped(&[&[x[0], channels], &kernel[..], &blocks].concat())
    })?;
    gives(add_up(b, op, blocks, places))
}
