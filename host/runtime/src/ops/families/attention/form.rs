//! `plugbay.Attention`, the one form of attention that kernels take.
//!
//! Tokens come before heads. That is how a projection leaves them and how the next one reads them,
//! and it is the order of a growing cache, so the transposes around attention cancel.

use super::super::heads::{expect_rank, per_head};
use super::decomposition::decompose;
use super::*;

pub(crate) const NAME: &str = "plugbay.Attention";

pub(crate) const BIAS: usize = 3;
pub(crate) const MASK: usize = 4;
pub(super) const LENGTHS: usize = 5;
pub(super) const PAST: usize = 6;
pub(super) const SINKS: usize = 7;

pub(super) const GUARDS: &[&str] = &["none", "empty", "nan"];

/// Exchanges the axes of tokens and heads.
pub(crate) const SWAP: [usize; 4] = [0, 2, 1, 3];

const TEXT: &str = "\
    Q [batch, queries, heads, width], K [batch, keys, kv_heads, width], V [batch, keys, kv_heads, v_width]; optional \
    bias, and optional mask fixed as bool, each [batch or 1, heads or 1, queries or 1, keys]; optional lengths [batch], \
    fixed as int64, where one that is not from 0 to keys is an error or a fault; \
    optional past [1], host-valued int64, not negative; optional sinks [heads] → \
    Y [batch, queries, heads, v_width]. Head h reads head h / (heads / kv_heads) of K and V. A score is q·k × `scale`, \
    where 0 stands for 1/√width; then `softcap` × tanh(score / `softcap`), unless that is 0; then `mask_value` instead, \
    if the mask is false; then plus the bias, in at least float32. A key from its sequence's length on scores −∞ and \
    has a value of 0, whatever the inputs hold. Query i stands at p = i + past, or without past at i + length − queries, and key j scores −∞ \
    if j < p − `left_window_size` or j > p + `right_window_size`, where −1 is no limit. Y is the sum of V under the \
    softmax of the scores, in which a head's sink is one more score, with a value of 0. A row whose scores are all −∞ \
    is NaN if `guard` is `none`, and 0 if it is `empty` or `nan`. A row with a score of NaN or +∞ is NaN, or 0 with `nan`. \
    A NaN or an infinity may or may not count if it is in the value of a key of weight 0, or in the score of one that \
    the window or a bias of −∞ hides. An infinity in Q or K may act as NaN. If keys is 0, Y is 0. The width may be 0.";

pub(super) fn definition() -> Definition {
    let inputs = [
        data("Q"),
        data("K"),
        data("V"),
        data("bias").meaning(Meaning::Mask).optional(),
        fixed("mask").optional(),
        fixed("lengths").optional(),
        host("past").optional(),
        data("sinks").optional(),
    ];
    Definition::new(NAME, 1, inputs, infer, Action::Kernel(Arrange::With(arrange), TEXT))
        .numerics(|_| Numerics::Multiplies)
        .decompose(decompose)
        .attribute("scale", 0.0)
        .shown()
        .attribute("softcap", 0.0)
        .shown()
        .attribute("mask_value", f64::NEG_INFINITY)
        .shown()
        .attribute("left_window_size", -1)
        .shown()
        .attribute("right_window_size", -1)
        .shown()
        .attribute("guard", "empty")
        .shown()
        .complete(|op| {
            for name in ["scale", "softcap"] {
                if op.float(name) != 0.0 && !is_factor(op.float(name)) {
                    let value = op.float(name);
                    return Err(Error::invalid(format!("the attribute {name} cannot be {value}")));
                }
            }
            check_windows(op)?;
            op.choice("guard", GUARDS).map(drop)
        })
}

/// Whether a number can be the form's `scale` or `softcap`, which kernels hold in `float32`.
pub(crate) fn is_factor(number: f64) -> bool {
    number > 0.0 && (number as f32).is_normal()
}

pub(super) fn check_windows(op: &Op) -> Result<()> {
    match ["left_window_size", "right_window_size"].into_iter().find(|name| op.int(name) < -1) {
        Some(name) => {
            Err(Error::invalid(format!("the attribute {name} cannot be {}", op.int(name))))
        }
        None => Ok(()),
    }
}

struct Sizes {
    batch: i64,
    heads: i64,
    queries: i64,
    keys: i64,
    kv_heads: i64,
    width: i64,
    v_width: i64,
}

impl Sizes {
    /// A node's inputs broadcast as those of the products and the sum that it may stand for, so that
    /// fusing those is right whatever the sizes turn out to be.
    fn of(site: &Site<'_>) -> Result<Self> {
        expect_rank(site, &[0, 1, 2, BIAS, MASK], 4)?;
        let [q, k, v] = [0, 1, 2].map(|index| site.input(index).shape);
        let mismatch = || {
            let (q, k, v) = (Shown(q), Shown(k), Shown(v));
            Error::invalid(format!("Q {q}, K {k} and V {v} do not fit together"))
        };
        let shared = shape::broadcast(&[k[0], k[2]], &[v[0], v[2]]).map_err(|_| mismatch())?;
        let mut scores = shape::broadcast(&[q[0], q[2], q[1], 1], &[shared[0], 1, 1, k[1]])
            .map_err(|_| mismatch())?;
        for term in [BIAS, MASK].into_iter().filter_map(|index| site.optional(index)) {
            scores = shape::broadcast(&scores, term.shape)?;
        }
        let (kv_heads, heads) = (shared[1], if scores[1] == 1 { shared[1] } else { scores[1] });
        if heads != kv_heads {
            per_head(heads, kv_heads)?;
        }
        Ok(Self {
            batch: scores[0],
            heads,
            queries: scores[2],
            keys: shape::unify(scores[3], v[1]).ok_or_else(mismatch)?,
            kv_heads,
            width: shape::unify(q[3], k[3]).ok_or_else(mismatch)?,
            v_width: v[3],
        })
    }
}

fn infer(site: &Site<'_>) -> Result<Types> {
    let (dtype, sizes) = (site.dtype(Takes::Floats)?, Sizes::of(site)?);
    for (index, wanted) in [(MASK, DType::BOOL), (LENGTHS, DType::I64), (PAST, DType::I64)] {
        if let Some(input) = site.optional(index).filter(|input| input.dtype != wanted) {
            let name = &site.op.definition.inputs[index].name;
            return Err(Error::invalid(format!("{name} must be {wanted}, not {}", input.dtype)));
        }
    }
    site.expect_shape(LENGTHS, &[sizes.batch])?;
    site.expect_shape(PAST, &[1])?;
    site.expect_shape(SINKS, &[sizes.heads])?;
    if let Some(past @ ..0) = site.integer(PAST)? {
        return Err(Error::invalid(format!("past counts keys, so it cannot be {past}")));
    }
    Type::one(dtype, &[sizes.batch, sizes.queries, sizes.heads, sizes.v_width][..])
}

fn arrange(site: &Site<'_>, output: &[i64]) -> Result<Arrangement> {
    let Sizes { batch, heads, queries, keys, kv_heads, width, v_width } = Sizes::of(site)?;
    let stretched = |sizes: [i64; 4]| Feed::broadcast(sizes[..].into(), &sizes);
    // A kernel that does not follow strides must not be given a copy as large as the scores.
    let term = |index| match site.optional(index) {
        Some(term) => stretched([term.shape[0], term.shape[1], term.shape[2], keys]),
        None => Feed::reshape(&[]),
    };
    let feeds = [
        stretched([batch, queries, heads, width]),
        stretched([batch, keys, kv_heads, width]),
        stretched([batch, keys, kv_heads, v_width]),
        term(BIAS),
        term(MASK),
        Feed::reshape(&[batch]),
        Feed::reshape(&[1]),
        Feed::reshape(&[heads]),
    ];
    arrangement(feeds, output)
}
