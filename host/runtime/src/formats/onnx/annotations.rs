//! Carries from a load to a save what the IR has no use for.
//!
//! An annotation is the encoded message of its subject, less the fields that the IR holds. A save
//! decodes it, and fills those in again.

use bytes::{Buf, BufMut};
use prost::encoding::{self, DecodeContext, WireType};
use prost::{DecodeError, Message};

use crate::ir::{Annotations, Subject};

/// The fields of a message that are kept as they were encoded, and never looked into.
///
/// prost has no place for unknown fields, so this is declared as a `oneof` of their numbers, and has
/// the methods that the derived code calls on one.
#[derive(Clone, Debug, Default)]
pub(super) struct Rest(Vec<u8>);

impl Rest {
    pub(super) fn merge(
        rest: &mut Option<Self>,
        tag: u32,
        wire_type: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        let Self(kept) = rest.get_or_insert_default();
        match wire_type {
            WireType::Varint => {
                encoding::uint64::encode(tag, &encoding::decode_varint(buffer)?, kept);
            }
            WireType::LengthDelimited => {
                let mut value = Vec::new();
                encoding::bytes::merge(wire_type, &mut value, buffer, context)?;
                encoding::bytes::encode(tag, &value, kept);
            }
            // None of the fields has another type.
            _ => encoding::skip_field(wire_type, tag, buffer, context)?,
        }
        Ok(())
    }

    pub(super) fn encode(&self, buffer: &mut impl BufMut) {
        buffer.put_slice(&self.0);
    }

    pub(super) fn encoded_len(&self) -> usize {
        self.0.len()
    }
}

/// The message of `subject`, with only what its annotation has.
pub(super) fn restored<M: Message + Default>(annotations: &Annotations, subject: Subject) -> M {
    M::decode(annotations.of(&subject)).expect("it was decoded when it was loaded")
}
