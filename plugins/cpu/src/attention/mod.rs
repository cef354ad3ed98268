//! `plugbay.Attention`, which never holds more than a tile of the scores.
//!
//! The queries of all the heads that share a head of K and V are the *rows* of one problem, so each
//! key is read once for all of them. A row's softmax is kept as its greatest score so far, and sums
//! that are relative to that. `tiled` takes many rows, and `decoding` a few.

mod decoding;
mod lanes;
#[cfg(test)]
mod tests;
mod tiled;

use std::ops::Range;

use plugbay_api::{Code, DType, Error, Result};

use crate::kernels::{Call, Kernels, Spec, output};
use crate::machine::Machine;
use crate::room::ensure_room;
use crate::strided::Strided;

/// The greatest score of a row that has seen none. It is finite, so that −∞ gets a weight of 0.
const NO_SCORE: f32 = f32::MIN;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let spec = Spec::new("Attention", &[DType::F32]).domain("plugbay").strided().supports(|node| {
        // The scale goes into Q before the product, where a larger one could overflow.
        match node.attribute("scale").float()? {
            ..=1.0 => Ok(()),
            _ => Err(Error::unimplemented("it takes no scale over 1")),
        }
    });
    kernels.add(spec, |machine, call| Attention::of(call)?.run(machine, output(call)?))
}

#[derive(Clone, Copy, PartialEq)]
enum Guard {
    None,
    Empty,
    Nan,
}

/// The form's inputs and attributes.
#[derive(Clone, Copy)]
struct Attention<'a> {
    q: Strided<'a, f32>,
    k: Strided<'a, f32>,
    v: Strided<'a, f32>,
    bias: Option<Strided<'a, f32>>,
    mask: Option<Strided<'a, u8>>,
    lengths: Option<Strided<'a, i64>>,
    past: Option<i64>,
    sinks: Option<Strided<'a, f32>>,
    scale: f32,
    softcap: f32,
    mask_value: f32,
    /// How far a query sees behind it and ahead, or −1.
    window: [i64; 2],
    guard: Guard,
}

/// One query of one head.
#[derive(Clone, Copy)]
struct Row {
    batch: usize,
    head: usize,
    query: usize,
}

impl Row {
    /// Where a bias or a mask has its element for a key.
    #[inline(always)]
    fn with(self, key: usize) -> [usize; 4] {
        [self.batch, self.head, self.query, key]
    }
}

impl<'a> Attention<'a> {
    fn of(call: &Call<'a>) -> Result<Self> {
        let [q, k, v] = [0, 1, 2].map(|index| call.input(index).and_then(Strided::<f32>::of));
        let (q, k, v) = (q?, k?, v?);
        let past = call.optional_input(6).map(Strided::<i64>::of).transpose()?;
        let lengths = call.optional_input(5).map(Strided::<i64>::of).transpose()?;
        let keys = k.shape[1];
        let mut given = (0..q.shape[0]).filter_map(|batch| Some(lengths?.at([0, 0, 0, batch])));
        if let Some(length) = given.find(|length| !(0..=keys as i64).contains(length)) {
            let message = format!("a sequence's length is {length}, out of range for {keys} keys");
            return Err(Error::new(Code::OutOfRange, message));
        }
        // A finite value of a wider type must not hide a key as an infinity does.
        let mask_value = call.attribute("mask_value").float()?;
        let most = if mask_value.is_finite() { f32::MAX } else { f32::INFINITY };
        let scale = match call.attribute("scale").float()? {
            0.0 => (q.shape[3] as f64).sqrt().recip(),
            scale => scale,
        };
        let guard = match call.attribute("guard").string()? {
            b"none" => Guard::None,
            b"empty" => Guard::Empty,
            b"nan" => Guard::Nan,
            _ => return Err(Error::invalid("the guard must be none, empty or nan")),
        };
        let [left, right] =
            ["left_window_size", "right_window_size"].map(|name| call.attribute(name).int());
        Ok(Self {
            q,
            k,
            v,
            bias: call.optional_input(3).map(Strided::of).transpose()?,
            mask: call.optional_input(4).map(Strided::of).transpose()?,
            lengths,
            past: past.map(|past| past.at([0; 4])),
            sinks: call.optional_input(7).map(Strided::of).transpose()?,
            scale: scale as f32,
            softcap: call.attribute("softcap").float()? as f32,
            mask_value: (mask_value as f32).clamp(-most, most),
            window: [left?, right?],
            guard,
        })
    }

    fn run(&self, machine: &Machine, y: &mut [f32]) -> Result<()> {
        if self.keys() == 0 || y.is_empty() {
            y.fill(0.0);
            return Ok(());
        }
        // Keys that are broadcast take no memory, and enough of them would take years that nothing
        // can interrupt. So there may be only as many as could be stored.
        if self.k.strides[1] == 0 {
            ensure_room(self.keys(), size_of::<f32>() * self.widths().into_iter().sum::<usize>())?;
        }
        if self.rows() <= decoding::MOST_ROWS && self.k.has_dense_rows() && self.v.has_dense_rows()
        {
            decoding::attend(machine, self, y)
        } else {
            tiled::attend(machine, self, y)
        }
    }

    fn keys(&self) -> usize {
        self.k.shape[1]
    }

    /// Those of K and V.
    fn widths(&self) -> [usize; 2] {
        [self.k.shape[3], self.v.shape[3]]
    }

    /// How many heads of Q share one of K and V.
    fn group(&self) -> usize {
        self.q.shape[2] / self.k.shape[2]
    }

    /// How many rows each head of K and V has.
    fn rows(&self) -> usize {
        self.q.shape[1] * self.group()
    }

    /// Rows are in the order of their queries, so that neighbours see nearly the same keys.
    #[inline(always)]
    fn row(&self, batch: usize, kv_head: usize, index: usize) -> Row {
        match self.group() {
            1 => Row { batch, head: kv_head, query: index },
            group => Row { batch, head: kv_head * group + index % group, query: index / group },
        }
    }

    /// The work of the whole op, as [`Machine`] counts it.
    fn cost(&self) -> usize {
        let rows: usize = self.q.shape[..3].iter().product();
        let each = self.widths().into_iter().sum::<usize>() / 4 + 4;
        rows.saturating_mul(self.keys()).saturating_mul(each)
    }

    /// The keys that are within a row's window and its sequence's length. Both ends rise with the query.
    #[inline(always)]
    fn visible(&self, row: Row) -> Range<usize> {
        let (keys, queries) = (self.keys() as i64, self.q.shape[1] as i64);
        let length = self.lengths.map_or(keys, |lengths| lengths.at([0, 0, 0, row.batch]));
        let past = self.past.unwrap_or(length.saturating_sub(queries));
        let (position, [left, right]) = (past.saturating_add(row.query as i64), self.window);
        let start = if left < 0 { 0 } else { position.saturating_sub(left) };
        let end = if right < 0 { length } else { position.saturating_add(right).saturating_add(1) };
        let end = end.min(length).clamp(0, keys);
        start.clamp(0, end) as usize..end as usize
    }

    /// Whether every key is hidden from a row, whatever its products are.
    #[cold]
    fn is_empty(&self, row: Row) -> bool {
        self.visible(row).all(|key| {
            let is_masked = self.mask.is_some_and(|mask| mask.at(row.with(key)) == 0);
            let bias = self.bias.map_or(0.0, |bias| bias.at(row.with(key)));
            bias + if is_masked { self.mask_value } else { 0.0 } == f32::NEG_INFINITY
        })
    }

    /// Where a row's result starts in Y.
    #[inline(always)]
    fn place(&self, row: Row) -> usize {
        let [_, queries, heads, _] = self.q.shape;
        ((row.batch * queries + row.query) * heads + row.head) * self.v.shape[3]
    }

    /// Writes a row's result from its weighted `sums` of values and its `total` of weights, which are
    /// relative to the score `top`.
    #[inline(always)]
    fn finish(&self, row: Row, [top, mut total]: [f32; 2], sums: &[f32], y: &mut [f32]) {
        let mut carried = 1.0;
        if let Some(sinks) = self.sinks {
            let sink = sinks.at([0, 0, 0, row.head]);
            carried = (top - top.max(sink)).exp();
            total = total * carried + (sink - top.max(sink)).exp();
        }
        if total > 0.0 {
            let factor = carried / total;
            return y.iter_mut().zip(sums).for_each(|(y, sum)| *y = sum * factor);
        }
        let is_zero = match self.guard {
            Guard::None => false,
            Guard::Empty => total == 0.0 || self.is_empty(row),
            Guard::Nan => true,
        };
        y.fill(if is_zero { 0.0 } else { f32::NAN });
    }
}

/// The part of a range that is in `bounds`, counted from the start of those.
#[inline(always)]
fn within(range: &Range<usize>, bounds: &Range<usize>) -> Range<usize> {
    let place = |at: usize| at.clamp(bounds.start, bounds.end) - bounds.start;
    place(range.start)..place(range.end)
}

/// Takes `count` elements off the front of some working memory.
fn take<'a>(memory: &mut &'a mut [f32], count: usize) -> &'a mut [f32] {
    memory.split_off_mut(..count).expect("the workspace has room for all its parts")
}
