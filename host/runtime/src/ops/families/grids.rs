//! GridSample, which reads an image at a grid of coordinates, and AffineGrid, which makes one.

use super::sampling::{channels_first, entry, expect_pixels, length, sample, taps, zero_outside};
use super::*;

const MODES: &[&str] = &["linear", "nearest", "cubic"];
const PADDINGS: &[&str] = &["zeros", "border", "reflection"];

pub(super) fn ops() -> Vec<Definition> {
    let text = "X [N, C, spatial..], with k spatial axes, from 1 to 4, none empty; grid [N, sizes.., k] → Y [N, C, sizes..]. \
                The mode is `linear`, `nearest` or `cubic`. With `zeros`, a tap outside X reads 0, whatever X holds. A \
                coordinate that is not finite may give any result.";
    let (inputs, action) = (
        [data("X"), data("grid").meaning(Meaning::Coordinates)],
        Action::Kernel(Arrange::AsIs, text),
    );
    let infer = |site: &Site<'_>| Type::one(site.dtype(Takes::Floats)?, sampled(site, 0)?);
    vec![
        Definition::new("GridSample", 20, inputs, infer, action)
            .attribute("align_corners", 0)
            .shown()
            .attribute("mode", "linear")
            .shown()
            .attribute("padding_mode", "zeros")
            .shown()
            .upgrade(20, |b, op, inputs| {
                let mut op = op.clone();
                let mode = op.choice("mode", &["linear", "nearest", "bilinear", "bicubic"])?;
                op.set("mode", mode.trim_start_matches("bi"));
                b.apply(op, inputs).map(Some)
            })
            .lower(in_one_dtype)
            .decompose(by_gathering),
        Definition::composite("AffineGrid", [data("theta"), host("size")], affine_grid)
            .attribute("align_corners", 0),
    ]
}

/// The result's shape, where X is the site's input `x`.
fn sampled(site: &Site<'_>, x: usize) -> Result<Dims> {
    let (x, grid) = (site.input(x).shape, site.input(1).shape);
    site.op.choice("mode", MODES).and(site.op.choice("padding_mode", PADDINGS))?;
    if !(3..=6).contains(&x.len()) {
        return Err(Error::invalid("X must be [N, C] and then 1 to 4 spatial axes"));
    }
    site.expect_shape(1, &[&x[..1], &vec![UNKNOWN; x.len() - 2], &[x.len() as i64 - 2]].concat())?;
    let y: Dims = [&[x[0].max(grid[0]), x[1]], &grid[1..x.len() - 1]].concat().into();
    expect_pixels(x, &y).map(|()| y)
}

/// Leaves kernels only floats, and a grid of the image's dtype.
fn in_one_dtype(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x, grid] = required(inputs);
    let (dtype, given) = (b.dtype(x)?, b.dtype(grid)?);
    if dtype == DType::BOOL || !given.is_float() {
        return Err(Error::invalid(format!(
            "X must hold numbers and the grid floating-point ones, but they are {dtype} and {given}"
        )));
    }
    if dtype == given {
        return Ok(None);
    }
    let fits_single = given.size() < 8 && (dtype.size() < 4 || dtype == DType::F32);
    let wide = if fits_single { DType::F32 } else { DType::F64 };
    let inputs = [Some(b.cast(x, wide)?), Some(b.cast(grid, wide)?)];
    let y = b.apply(op.clone(), &inputs)?[0];
    gives(b.cast(y, dtype))
}

fn by_gathering(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x, grid] = required(inputs);
    let (mode, padding) = (op.choice("mode", MODES)?, op.choice("padding_mode", PADDINGS)?);
    let (dtype, rank, aligned) = (b.dtype(x)?, b.rank_of(x)?, op.int("align_corners") != 0);
    let grid = (b.private_op(op, "grid", inputs).of(grid))
        .reshape(|site| sampled(site, 2).and_then(|_| site.unchanged()))?;
    let (x, grid, mut axes) = (b.single(x)?, b.single(grid)?, Vec::new());
    for axis in 2..rank {
        // The grid names the last axis first.
        let (unit, n) = (entry(b, grid, rank - 1, rank - 1 - axis)?, length(b, x, axis, grid)?);
        let mut at = match aligned {
            true => formula!(b, Mul(Mul(Add(unit, 1.0), 0.5), Sub(n, 1.0)))?,
            false => formula!(b, Mul(Sub(Mul(Add(unit, 1.0), n), 1.0), 0.5))?,
        };
        if padding == "border" {
            // From this far out, every tap reads the border.
            at = formula!(b, Min(Max(at, { -2.5 }), Add(n, 1.5)))?;
        }
        let mut taps = taps(b, at, mode)?;
        if padding == "zeros" {
            zero_outside(b, &mut taps, n)?;
        }
        for tap in taps.iter_mut().filter(|_| padding == "reflection") {
            // The mirrors are at the end pixels' centres if the corners are aligned, and else at their edges.
            let period = formula!(b, Max(Mul(Sub(n, { f64::from(aligned) }), 2.0), 1.0))?;
            let phase = formula!(b, Sub({ tap.at }, Mul(Floor(Div({ tap.at }, period)), period)))?;
            tap.at = formula!(b, Min(phase, Sub(Sub(period, { f64::from(!aligned) }), phase)))?;
        }
        axes.push(taps);
    }
    let batch = b.extent(x, 0).and_then(|count| b.counting(count, rank - 2))?;
    let y = sample(b, x, batch, axes, "Add")?;
    gives(channels_first(b, y, dtype))
}

/// The spatial sizes of an AffineGrid.
fn grid_sizes(site: &Site<'_>) -> Result<Dims> {
    let (size, axes) = (site.list(1)?, shape::product(site.input(1).shape) - 2);
    let size = if let List::Known(size) = size { Some(size) } else { None };
    if !(2..=3).contains(&axes) || size.iter().flatten().any(|&size| size < 0) {
        return Err(Error::invalid("size must be [N, C, H, W] or [N, C, D, H, W]"));
    }
    let size = size.unwrap_or_else(|| Dims::from_elem(UNKNOWN, axes as usize + 2));
    site.expect_shape(0, &[size[0], axes, axes + 1])?;
    Ok(size[2..].into())
}

/// The coordinate of pixel `index` of `count`, from -1 to 1.
fn normalized(op: &Op, index: i64, count: i64) -> f64 {
    let (index, n) = (index as f64, count as f64);
    match op.int("align_corners") != 0 {
        _ if count == 1 => 0.0,
        true => 2.0 * index / (n - 1.0) - 1.0,
        false => (2.0 * index + 1.0) / n - 1.0,
    }
}

/// `[(D,) H, axes]`: each row's coordinates, (y, z, 1).
fn rows_shape(site: &Site<'_>) -> Result<Dims> {
    let mut sizes = grid_sizes(site)?;
    let axes = sizes.len();
    sizes[axes - 1] = axes as i64;
    Ok(sizes)
}

/// `[axes, W, axes + 1]`: what each of a row's coordinates adds to each of its pixels', (x, y, z, 1).
fn basis_shape(site: &Site<'_>) -> Result<[i64; 3]> {
    let sizes = grid_sizes(site)?;
    Ok([sizes.len() as i64, sizes[sizes.len() - 1], sizes.len() as i64 + 1])
}

/// Each row of the grid is a sum of two or three whole rows, which is a product with long rows. One
/// product for each pixel would have rows of two or three elements, which no device does well.
fn affine_grid(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    if let later @ Some(_) = b.await_lengths(op, inputs, &[1]) {
        return Ok(later);
    }
    let ([theta], dtype) = (required(inputs), b.takes(op, inputs, Takes::Floats)?);
    let rows = b.private_op(op, "rows", inputs).table(
        |site| Type::one(DType::F64, rows_shape(site)?),
        |site| {
            let sizes = rows_shape(site)?;
            let axes = sizes.len();
            tabulate(&sizes, |at| match axes.checked_sub(2 + at as usize % axes) {
                Some(axis) => {
                    let index = at / shape::product(&sizes[axis + 1..]) % sizes[axis];
                    normalized(site.op, index, sizes[axis])
                }
                None => 1.0,
            })
        },
    )?;
    let basis = b.private_op(op, "basis", inputs).table(
        |site| Type::one(DType::F64, &basis_shape(site)?[..]),
        |site| {
            let sizes @ [axes, width, terms] = basis_shape(site)?;
            tabulate(&sizes, |at| match (at / terms / width + 1, at % terms) {
                (own, 0) if own == axes => normalized(site.op, at / terms % width, width),
                (own, term) => f64::from(own == term),
            })
        },
    )?;
    let (theta, axes) = (b.single(theta)?, b.rank_of(rows)?);
    let columns = b.permuted(theta, [0, 2, 1]).and_then(|columns| b.with_axes(columns, 1, 1))?;
    let lines = formula!(b, MatMul(CastLike(basis, theta), columns))?;
    let flat = b.merge(lines, &[1, 1, 2]).and_then(|flat| b.with_axes(flat, 1, axes - 2))?;
    let y = formula!(b, MatMul(CastLike(rows, theta), flat))?;
    let sizes = (0..axes).map(|axis| (y, axis)).chain([(lines, 2), (lines, 3)]);
    let y = b.regroup(y, &sizes.map(|size| vec![size]).collect::<Vec<_>>())?;
    gives(b.cast(y, dtype))
}
