//! Counts a file's parts before they are decoded. One takes two bytes in the file and up to three
//! hundred in memory, so a small file could otherwise exhaust that.

use std::mem;

use crate::{Error, Result};

const MOST_PARTS: usize = 1 << 21;
const MOST_NAMES: usize = 1 << 23;
/// Deeper than the messages of any graph that is decoded.
const DEEPEST: usize = 256;

/// The messages of `proto` that hold others, and what they hold.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    SparseTensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
    /// A message that holds no other.
    Plain,
    Name,
}

impl Part {
    fn field(self, number: u64) -> Option<Self> {
        use Part::*;
        Some(match (self, number) {
            (Model, 7) | (Attribute, 6) => Graph,
            (Model, 25) => Function,
            (Function, 7) | (Graph, 1) => Node,
            (Function, 11) | (Node, 5) => Attribute,
            (Graph, 5) | (Attribute, 5) | (SparseTensor, 1 | 2) => Tensor,
            (Graph, 15) | (Attribute, 22) => SparseTensor,
            (Graph, 11 | 12) => ValueInfo,
            (ValueInfo, 2) => Type,
            (Type, 1) => TensorType,
            (TensorType, 2) => Shape,
            (Model, 8 | 14) | (Function, 9) | (Tensor, 13) | (Shape, 1) => Plain,
            (Function, 4..=6) | (Node, 1 | 2) | (Attribute, 9) => Name,
            _ => return None,
        })
    }
}

/// Takes a file in pieces, so that a download can be counted as it arrives. It passes over damage,
/// which is for the decoder to report.
pub(super) struct Census {
    /// The messages that the position is in, each with where it ends.
    open: Vec<(Part, u64)>,
    position: u64,
    /// The bits of the varint that is being read, and how many there are.
    varint: (u64, u32),
    /// The key of the field whose value or length that is.
    key: Option<u64>,
    parts: usize,
    names: usize,
}

impl Census {
    pub(super) fn new(whole: Part) -> Self {
        let open = vec![(whole, u64::MAX)];
        Self { open, position: 0, varint: (0, 0), key: None, parts: 0, names: 0 }
    }

    /// Counts the next piece, which lies at `start`.
    pub(super) fn count(&mut self, start: u64, piece: &[u8]) -> Result<()> {
        while let Some(&byte) = piece.get((self.position - start) as usize) {
            let &(part, end) = self.open.last().expect("the whole has no end");
            if self.position == end {
                self.open.pop();
                (self.varint, self.key) = ((0, 0), None);
                continue;
            }
            self.position += 1;
            let (bits, width) = mem::take(&mut self.varint);
            let value = bits | u64::from(byte & 0x7f).unbounded_shl(width);
            let after = |length: u64| self.position.saturating_add(length).min(end);
            if byte >= 0x80 {
                self.varint = (value, width.saturating_add(7));
                continue;
            }
            // A key's low bits are its wire type.
            match (self.key.take(), value & 7) {
                (None, 0 | 2) => self.key = Some(value),
                (None, 1) => self.position = after(8),
                (None, 5) => self.position = after(4),
                (Some(key), _) if key & 7 == 2 => self.enter(part.field(key >> 3), after(value))?,
                _ => {}
            }
        }
        Ok(())
    }

    fn enter(&mut self, part: Option<Part>, end: u64) -> Result<()> {
        match part {
            Some(Part::Name) => self.names += 1,
            None | Some(Part::Type | Part::TensorType | Part::Shape) => {}
            Some(_) => self.parts += 1,
        }
        match part.filter(|&part| part != Part::Name && self.open.len() < DEEPEST) {
            Some(part) => self.open.push((part, end)),
            None => self.position = end,
        }
        let what = match (self.parts > MOST_PARTS, self.names > MOST_NAMES) {
            (true, _) => format!("{MOST_PARTS} nodes, attributes, weights and other parts"),
            (_, true) => format!("{MOST_NAMES} names of inputs and outputs"),
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("has more than {what}; use a Loop for what repeats")))
    }
}
