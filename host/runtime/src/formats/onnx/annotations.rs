//! Carries from a load to a save what the IR has no use for.
//!
//! An annotation is the encoded message of its subject, less the fields that the IR holds. A save
//! decodes it, and fills those in again.

use prost::Message;

use crate::ir::{Annotations, Subject};

/// The message of `subject`, with only what its annotation has.
pub(super) fn restored<M: Message + Default>(annotations: &Annotations, subject: Subject) -> M {
    M::decode(annotations.of(&subject)).expect("it was decoded when it was loaded")
}
