//! Ops that slide a window over the spatial axes of [N, C, spatial..].

use super::*;

const PADDINGS: &[&str] = &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"];
/// Window sizes, strides, dilations and pads are below this, so that their products cannot overflow.
const LIMIT: i64 = 1 << 31;

pub(super) fn ops() -> Vec<Definition> {
    let text = "X [N, C, spatial..]; pads, host-valued int64, every leading pad and then every trailing one → \
                Y [N, C, spatial..]. The last window may hang over the padded end.";
    let arrange = Arrange::With(|site, output| {
        arrangement([Feed::reshape(site.input(0).shape), Feed::Ints(windows(site)?.1)], output)
    });
    let infer = |site: &Site<'_>| Type::one(site.dtype(Takes::Numbers)?, windows(site)?.0);
    let list = || Attribute::Ints(vec![]);
    let max_pool =
        (Definition::new("MaxPool", 10, [data("X")], infer, Action::Kernel(arrange, text)))
            .with("kernel_shape", Presence::Required, list())
            .shown()
            .with("strides", Presence::Optional, list())
            .shown()
            .with("dilations", Presence::Optional, list())
            .shown()
            .with("pads", Presence::Optional, list())
            .attribute("auto_pad", "NOTSET")
            .attribute("ceil_mode", 0)
            .attribute("storage_order", 0)
            .complete(complete);
    vec![max_pool]
}

fn complete(op: &mut Op) -> Result<()> {
    let rank = op.ints("kernel_shape").map_or(0, <[_]>::len);
    for (name, length, least) in [
        ("kernel_shape", rank.max(1), 1),
        ("strides", rank, 1),
        ("dilations", rank, 1),
        ("pads", 2 * rank, 0),
    ] {
        match op.ints(name) {
            None => op.set(name, vec![least; length]),
            Some(values)
                if values.len() == length
                    && values.iter().all(|value| (least..LIMIT).contains(value)) => {}
            Some(values) => {
                return Err(Error::invalid(format!(
                    "{name} must have {length} values, from {least} to 2^31, but is {values:?}"
                )));
            }
        }
    }
    op.choice("auto_pad", PADDINGS).map(drop)
}

/// The output's shape, and the pads with `auto_pad` resolved.
fn windows(site: &Site<'_>) -> Result<(Dims, Dims)> {
    let (op, mut sizes) = (site.op, Dims::from_slice(site.input(0).shape));
    let [kernel, strides, dilations, pads] =
        ["kernel_shape", "strides", "dilations", "pads"].map(|name| op.ints(name).unwrap_or(&[]));
    let (rank, padding, mut pads) =
        (kernel.len(), op.choice("auto_pad", PADDINGS)?, Dims::from_slice(pads));
    if sizes.len() != rank + 2 {
        return Err(Error::invalid(format!(
            "a window of {kernel:?} needs an input of rank {}, not {}",
            rank + 2,
            Shown(&sizes)
        )));
    }
    for (axis, size) in sizes[2..].iter_mut().enumerate() {
        let (stride, reach) = (strides[axis], (kernel[axis] - 1) * dilations[axis] + 1);
        if padding != "NOTSET" {
            let total = match *size {
                UNKNOWN => 2 * UNKNOWN,
                _ if padding == "VALID" => 0,
                size => (reach - 1 - (size - 1).rem_euclid(stride)).max(0),
            };
            pads[axis] = if padding == "SAME_LOWER" { total - total / 2 } else { total / 2 };
            pads[rank + axis] = total - pads[axis];
        }
        if *size == UNKNOWN {
            continue;
        }
        let before_end = size.saturating_add(pads[axis]);
        let room = before_end.saturating_add(pads[rank + axis]) - reach;
        let overhangs = op.int("ceil_mode") != 0 && room.rem_euclid(stride) != 0;
        let last = room.div_euclid(stride);
        // A window that would start in the trailing pad does not count.
        let count =
            last + 1 + i64::from(overhangs && (last + 1).saturating_mul(stride) < before_end);
        if count < 0 || (count == 0 && *size != 0) {
            return Err(Error::invalid(format!(
                "a window of {reach} does not fit in a padded axis of {}",
                room + reach
            )));
        }
        *size = count;
    }
    Ok((sizes, pads))
}
