//! What the host works out from the sequences' lengths: masks, positions and places in the cache.

use std::ops::Range;

use smallvec::SmallVec;

use super::*;
use crate::Code;
use crate::ops::Splice;
use crate::tensor::Layout;

const IN_RUN: &str = "a run knows its sizes and its host-valued inputs";

/// Refuses a sliding cache that cannot hold the window.
pub(super) fn check_capacity(op: &Op, capacity: i64) -> Result<()> {
    match op.int("local_window_size") {
        window if (0..window).contains(&capacity) => Err(Error::invalid(format!(
            "with sliding_window_cache, the past must have room for a window of {window} tokens, \
             but has {capacity}; start with one that long, of any values"
        ))),
        _ => Ok(()),
    }
}

/// Refuses more tokens in all than there are.
pub(super) fn check_total(total: i64, past: i64, tokens: i64) -> Result<()> {
    if past >= 0 && tokens >= 0 && total > past.saturating_add(tokens) {
        return Err(Error::invalid(format!(
            "total_sequence_length is {total}, but past_key has only {past} tokens and the query {tokens}"
        )));
    }
    Ok(())
}

/// How many of `count` tokens have left a sliding cache. When it is full, all but the window go.
fn evicted(op: &Op, capacity: i64, count: i64) -> i64 {
    let at_once = capacity - op.int("local_window_size") + 1;
    (count - capacity).max(0).unsigned_abs().div_ceil(at_once as u64) as i64 * at_once
}

/// The sequences of one call.
struct Sequences {
    /// How many tokens each is given, with any padding.
    tokens: i64,
    total: i64,
    /// How long each is after the call, without padding.
    lengths: Dims,
    window: Option<i64>,
}

impl Sequences {
    /// `None` until enough is known. Input `sized` is [batch, tokens, ..].
    fn of(site: &Site<'_>, sized: usize) -> Result<Option<Self>> {
        let (tokens, total) = (site.input(sized).shape[1], site.integer(TOTAL)?);
        let (Some(last), Some(total), 0..) = (site.input(LENGTHS).value, total, tokens) else {
            return Ok(None);
        };
        if total < tokens {
            return Err(Error::invalid(format!(
                "total_sequence_length is {total}, but must count the query's {tokens} tokens"
            )));
        }
        // Only a first prompt is padded.
        let least = if tokens == total { 1 } else { tokens.max(1) };
        let mut lengths = last.to_indices()?;
        for length in &mut lengths {
            if !(least - 1..total).contains(length) {
                return Err(Error::invalid(format!(
                    "seqlens_k holds {length}, but must be from {} to {}, for {tokens} new tokens \
                     and a total_sequence_length of {total}",
                    least - 1,
                    total - 1
                )));
            }
            *length += 1;
        }
        let window = Some(site.op.int("local_window_size")).filter(|&window| window > 0);
        Ok(Some(Self { tokens, total, lengths, window }))
    }

    /// As [`of`](Self::of), but without the tokens that had left input `cache`, if that slides.
    fn in_cache(site: &Site<'_>, sized: usize, cache: usize) -> Result<Option<Self>> {
        let mut found = Self::of(site, sized)?;
        if let Some(Self { tokens, lengths, .. }) = found.as_mut().filter(|_| slides(site.op)) {
            let capacity @ 0.. = site.input(cache).shape[2] else { return Ok(None) };
            check_capacity(site.op, capacity)?;
            lengths.iter_mut().for_each(|length| {
                *length -= evicted(site.op, capacity, (*length - *tokens).max(0))
            });
        }
        Ok(found)
    }

    /// How many tokens each had before the call.
    fn pasts(&self) -> impl Iterator<Item = i64> {
        self.lengths.iter().map(|length| (length - self.tokens).max(0))
    }

    /// The keys that some query may see. The last query of the longest sequence stands at their end.
    fn keys(&self) -> Range<i64> {
        let shortest = self.pasts().min().unwrap_or(0);
        let first = self.window.map_or(0, |window| (shortest + 1 - window).max(0));
        first..self.pasts().max().unwrap_or(0) + self.tokens
    }

    /// A mask needs a row for each query, unless the form's causality is all that tells them apart.
    fn mask_shape(&self) -> [i64; 4] {
        let is_even = self.pasts().min() == self.pasts().max();
        let rows = if is_even && self.window.is_none() { 1 } else { self.tokens };
        [self.lengths.len() as i64, 1, rows, self.keys().end - self.keys().start]
    }
}

pub(super) fn key_count(site: &Site<'_>) -> Result<i64> {
    Ok(Sequences::in_cache(site, 1, PAST_KEY)?
        .map_or(UNKNOWN, |it| it.keys().end - it.keys().start))
}

pub(super) fn cut_to_keys(site: &Site<'_>, layout: &Layout, axis: usize) -> Result<Layout> {
    let keys = Sequences::in_cache(site, 1, PAST_KEY)?.expect(IN_RUN).keys();
    Ok(layout.sliced(axis, keys.start, keys.end - keys.start, 1))
}

pub(super) fn infer_mask(site: &Site<'_>) -> Result<Types> {
    check(site)?;
    let unknown = [site.input(0).shape[0], 1, UNKNOWN, UNKNOWN];
    Type::one(
        DType::BOOL,
        &Sequences::in_cache(site, 0, PAST_KEY)?.map_or(unknown, |it| it.mask_shape())[..],
    )
}

/// Which of the keys each query sees.
pub(super) fn mask(site: &Site<'_>) -> Result<Option<Array>> {
    let Some(sequences) = Sequences::in_cache(site, 0, PAST_KEY)?.filter(|_| site.is_settled())
    else {
        return Ok(None);
    };
    let (sizes, keys) = (sequences.mask_shape(), sequences.keys());
    let is_causal = site.op.int("causal") == 1 && sizes[2] == sequences.tokens;
    let (mut seen, size) = (Vec::new(), shape::byte_size(DType::BOOL, &sizes)?);
    seen.try_reserve_exact(size).map_err(|_| {
        Error::new(
            Code::ResourceExhausted,
            format!("there is no memory for a mask of {size} bytes"),
        )
    })?;
    for (&length, past) in sequences.lengths.iter().zip(sequences.pasts()) {
        for next in (past + 1..).take(sizes[2] as usize) {
            let end = if is_causal { next.min(length) } else { length };
            let start = sequences.window.map_or(0, |window| next - window).min(end);
            let row = seen.len();
            for (until, is_seen) in [(start, 0_u8), (end, 1), (keys.end, 0)] {
                seen.resize(row + (until - keys.start).max(0) as usize, is_seen);
            }
        }
    }
    Array::from_bytes(DType::BOOL, &sizes, seen).map(Some)
}

/// The row of the angles for each token.
pub(super) fn positions(site: &Site<'_>) -> Result<Option<Array>> {
    let Some(sequences) = Sequences::of(site, 1)?.filter(|_| site.is_settled()) else {
        return Ok(None);
    };
    let (sizes, tokens) = (&site.input(1).shape[..2], sequences.tokens);
    let given = site.optional(POSITIONS).and_then(|ids| ids.value).map(Array::to_indices);
    let from = |first: i64| (0..tokens).map(move |token| first.saturating_add(token));
    let rows: Vec<_> = match given.transpose()? {
        None => sequences.pasts().flat_map(from).collect(),
        // By the schema, a first prompt reads only the first of them.
        Some(ids) if tokens == sequences.total && !ids.is_empty() => {
            sequences.pasts().flat_map(|_| from(ids[0])).collect()
        }
        Some(ids) => site.expect_shape(POSITIONS, sizes).map(|()| ids.into_vec())?,
    };
    let most = site.input(COS).shape[0];
    match rows.iter().find(|row| !(0..most).contains(row)) {
        Some(row) => Err(Error::invalid(format!(
            "a token stands at position {row}, but cos_cache has only {most} rows"
        ))),
        None => Array::new(sizes, rows).map(Some),
    }
}

/// The type of a cache that has this length, and what is known of the new tokens' width.
fn cache_of(site: &Site<'_>, length: i64) -> Result<Types> {
    let mut types = site.resized(2, length)?;
    if types[0].shape[3] == UNKNOWN {
        types[0].shape[3] = per_head(site.input(1).shape[2], site.op.int("kv_num_heads"))?;
    }
    Ok(types)
}

/// A buffer with room to spare keeps its length.
pub(super) fn infer_cache(site: &Site<'_>) -> Result<Types> {
    match (site.input(0).shape[2], site.integer(TOTAL)?) {
        (past @ 0.., Some(total)) => {
            check_total(total, past, site.input(1).shape[1])?;
            cache_of(site, past.max(total))
        }
        _ => cache_of(site, UNKNOWN),
    }
}

/// What a sliding cache holds, followed by all the new tokens.
pub(super) fn infer_staged(site: &Site<'_>) -> Result<Types> {
    cache_of(site, Sequences::in_cache(site, 1, 0)?.map_or(UNKNOWN, |it| it.keys().end))
}

/// Puts all the new tokens after each sequence's own.
pub(super) fn place(site: &Site<'_>, new: &Layout) -> Result<Splice> {
    let sequences = Sequences::in_cache(site, 1, 0)?.expect(IN_RUN);
    splice(site, new, sequences.pasts().map(|past| [0..past, 0..sequences.tokens]))
}

/// Keeps the latest tokens of each sequence, without its padding.
pub(super) fn place_in_window(site: &Site<'_>, new: &Layout) -> Result<Splice> {
    let (sequences, capacity) = (Sequences::of(site, 1)?.expect(IN_RUN), site.input(0).shape[2]);
    check_capacity(site.op, capacity)?;
    let runs = sequences.lengths.iter().zip(sequences.pasts()).map(|(&length, past)| {
        let [before, after] = [past, length].map(|count| evicted(site.op, capacity, count));
        [after.min(past) - before..past - before, (after - past).max(0)..length - past]
    });
    splice(site, new, runs)
}

fn splice(
    site: &Site<'_>,
    new: &Layout,
    runs: impl Iterator<Item = [Range<i64>; 2]>,
) -> Result<Splice> {
    let (runs, cache) = (runs.collect::<SmallVec<[_; 1]>>(), site.input(0).shape);
    let tokens = new.shape()[1];
    let fits = runs.len() as i64 == cache[0]
        && runs.iter().all(|[kept, _]| kept.end <= cache[2])
        && *new.shape() == [cache[0], tokens, shape::product(&[cache[1], cache[3]])];
    // The mask has said more, unless nothing reads the attention itself.
    let by_heads = fits.then(|| new.reshaped(&[cache[0], tokens, cache[1], cache[3]]));
    let by_heads = by_heads.flatten().ok_or_else(|| {
        let (cache, new) = (Shown(cache), Shown(new.shape()));
        Error::invalid(format!("the cache {cache} does not fit the new tokens {new} and seqlens_k"))
    })?;
    Ok(Splice { axis: 2, runs, added: by_heads.permuted(&SWAP) })
}
