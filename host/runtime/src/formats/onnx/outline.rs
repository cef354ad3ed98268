//! Skims the top-level fields of a protobuf message. The format has no signature, so they are how
//! a model is told from a tensor, and a whole file from one that was cut off.

use prost::encoding::{WireType, decode_key, decode_varint};

/// What a message's fields suggest that it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::formats) enum Message {
    Model,
    Tensor,
    TensorFlow,
}

pub(in crate::formats) struct Outline {
    pub message: Option<Message>,
    /// Whether the last field ends where the bytes do.
    pub whole: bool,
    /// If a field runs past the end, the least size that would hold it.
    pub needs: Option<u64>,
}

impl Outline {
    pub(in crate::formats) fn of(bytes: &[u8]) -> Self {
        // One bit for each field number under 64 that was seen, by how it is encoded.
        let (mut numbers, mut delimited) = (0_u64, 0_u64);
        let (mut rest, mut whole, mut needs) = (bytes, true, None);
        while whole && !rest.is_empty() {
            let length = decode_key(&mut rest).ok().and_then(|(field, wire_type)| {
                let bit = 1_u64.checked_shl(field).unwrap_or(0);
                match wire_type {
                    WireType::Varint => {
                        numbers |= bit;
                        decode_varint(&mut rest).ok().map(|_| 0)
                    }
                    WireType::LengthDelimited => {
                        delimited |= bit;
                        decode_varint(&mut rest).ok()
                    }
                    WireType::ThirtyTwoBit => Some(4),
                    WireType::SixtyFourBit => Some(8),
                    WireType::StartGroup | WireType::EndGroup => None,
                }
            });
            match length {
                Some(length) if length <= rest.len() as u64 => rest = &rest[length as usize..],
                Some(length) => {
                    (whole, needs) = (false, length.checked_add((bytes.len() - rest.len()) as u64));
                }
                None => (whole, needs) = (false, rest.is_empty().then(|| bytes.len() as u64 + 1)),
            }
        }
        let has = |fields: u64, field: u32| fields & 1 << field != 0;
        let message = match bytes {
            // Field 2 is a tensor's element type, and a model's producer.
            [0x08 | 0x0a | 0x10, ..] if has(numbers, 2) => Some(Message::Tensor),
            _ if whole && has(numbers, 2) => Some(Message::Tensor),
            // A SavedModel is version 1 and its graphs; a GraphDef is its nodes.
            [0x08, 1, 0x12, ..] if whole && delimited == 1 << 2 => Some(Message::TensorFlow),
            [0x0a, ..] if whole && numbers == 0 => Some(Message::TensorFlow),
            [0x08, ..] if has(delimited, 2) || has(delimited, 7) => Some(Message::Model),
            _ => None,
        };
        Self { message, whole, needs }
    }
}
