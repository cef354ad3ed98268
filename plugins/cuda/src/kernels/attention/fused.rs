//! The launch rules of the kernels that keep attention's scores in registers.

use plugbay_api::{DType, Result};

use super::Operands;
use crate::kernels::job::{Grid, Job, MOST_BLOCKS_ACROSS, WARP, div_ceil};
use crate::kernels::view::View;
use crate::modules::catalog::File;
use crate::modules::parameters::{ATTENDING_WARPS, Attention, TERM_BIAS, TERM_MASK};

/// Up to this many queries take the decoding kernel, which shares the keys out among blocks.
const FEW_QUERIES: i64 = 16;
/// One block takes up to this many keys in less time than a second launch would cost.
const MOST_UNSPLIT_KEYS: i64 = 640;
const LEAST_KEYS_IN_SPLIT: i64 = 128;

/// Queues the call, if one of the kernels takes it.
pub fn attend(job: &Job, operands: &Operands, parameters: Attention) -> Result<bool> {
    let Operands { q, k, v, y, .. } = operands;
    let ([batch, queries, _, width], pack) = (y.sizes()?, y.pack());
    let fits = job.gpu.context.card.capability >= 80
        && q.shape[3] == width
        && [q, k, v, y].iter().all(|view| view.address != 0 && view.has_aligned_rows(pack))
        && queries.max(parameters.keys) < 1 << 29
        && batch <= MOST_BLOCKS_ACROSS
        && width % 8 == 0
        && width * y.width() <= 512;
    match queries {
        _ if !fits => Ok(false),
        ..=FEW_QUERIES => decode(job, operands, parameters),
        _ => prompt(job, operands, parameters),
    }
}

fn decode(job: &Job, Operands { y, .. }: &Operands, mut parameters: Attention) -> Result<bool> {
    let ([batch, queries, heads, width], Attention { keys, group, .. }) = (y.sizes()?, parameters);
    let blocks = heads / group * div_ceil(group * queries, 8);
    if blocks > MOST_BLOCKS_ACROSS {
        return Ok(false);
    }
    // Each warp has its rows' sums in shared memory.
    let warps = if width <= 128 { 8 } else { 4 };
    let module = File::Decode.specialized(y.dtype, &[width, warps]);
    let room = job.gpu.context.card.multiprocessors / (batch * blocks);
    let splits =
        if keys > MOST_UNSPLIT_KEYS { room.min(keys / LEAST_KEYS_IN_SPLIT).max(1) } else { 1 };
    parameters.splits = splits as i32;
    if splits > 1 {
        parameters.partials = job.scratch(batch * heads * queries * splits * (width + 4) * 4)?;
    }
    job.launch_grid(
        (module, "decode"),
        Grid::new([splits, blocks, batch], WARP * warps),
        &parameters,
    )?;
    if splits > 1 {
        let grid = Grid::new([heads, queries, batch], div_ceil(2 * width, WARP) * WARP);
        job.launch_grid((module, "combine"), grid, &parameters)?;
    }
    Ok(true)
}

fn prompt(job: &Job, operands: &Operands, mut parameters: Attention) -> Result<bool> {
    let Operands { y, bias, mask, .. } = operands;
    let [batch, queries, heads, width] = y.sizes()?;
    let (tiles, keys) = (if width <= 128 { 2 } else { 1 }, if width <= 64 { 64 } else { 32 });
    let rows = 16 * tiles * ATTENDING_WARPS;
    let blocks = div_ceil(queries, rows);
    if y.dtype == DType::F32
        || width % 16 != 0
        || parameters.softcap != 0.0
        || blocks > MOST_BLOCKS_ACROSS
    {
        return Ok(false);
    }
    let terms = |test: fn(&View) -> bool| {
        let given = [(TERM_BIAS, bias), (TERM_MASK, mask)].into_iter();
        given.filter(|(_, term)| term.address != 0 && test(term)).map(|it| it.0).sum::<i64>()
    };
    parameters.packed_terms = terms(|term| term.has_aligned_rows(8)) as u32;
    let (kinds, has_rows) = (terms(|_| true), terms(|term| term.step(2) != 0) != 0);
    let module =
        File::Attention.specialized(y.dtype, &[width, tiles, keys, kinds, has_rows.into()]);
    let shared_bytes = ((rows + 4 * keys) * (width + 8) * 2) as u32;
    let grid = Grid { shared_bytes, ..Grid::new([heads, blocks, batch], WARP * ATTENDING_WARPS) };
    job.launch_grid((module, "attend"), grid, &parameters).map(|()| true)
}
