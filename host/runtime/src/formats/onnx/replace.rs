//! Replaces a model that has a file of weights, so that a stop at any point leaves a graph with its
//! own weights. The new weights take a name that nothing refers to, the graph's replacement is the
//! one step that changes the model, and only then do the old weights go.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};

use prost::Message;

use super::census::{Census, Part};
use super::{external, proto};
use crate::fs::{Capabilities, FileWriter, Files, Uri, WriteMode};
use crate::{Code, Result};

const EXTENSION: &[u8] = b".data";
/// The hexadecimal digits that tell one save's weights from another's.
const DIGITS: usize = 16;

/// The file of weights of one save.
pub(super) struct WeightsFile<'a> {
    files: &'a Files,
    model: &'a Uri,
    pub name: Vec<u8>,
    mode: WriteMode,
    /// Those of the model that is being replaced.
    old: BTreeSet<Vec<u8>>,
}

impl<'a> WeightsFile<'a> {
    /// Chooses `NAME.data` for a new model, and `NAME.DIGITS.data` in any other case.
    pub(super) fn choose(files: &'a Files, model: &'a Uri) -> Result<Self> {
        let plain = [model.file_name(), EXTENSION].concat();
        let is_free = |uri: &Uri| files.stat(uri).is_err_and(|it| it.code() == Code::NotFound);
        let can_claim = files.capabilities(model)?.contains(Capabilities::CREATE_NEW);
        let (name, mode) = if can_claim && is_free(model) && is_free(&model.sibling(&plain)) {
            (plain, WriteMode::CreateNew)
        } else {
            let digits = format!(".{:0DIGITS$x}", RandomState::new().hash_one(model));
            ([model.file_name(), digits.as_bytes(), EXTENSION].concat(), WriteMode::Replace)
        };
        Ok(Self { files, model, name, mode, old: own_weights(files, model).unwrap_or_default() })
    }

    /// Starts the file, no more open than the one that held the old weights.
    pub(super) fn create(&self) -> Result<FileWriter> {
        let old = self.old.first().map_or_else(|| self.model.clone(), |it| self.model.sibling(it));
        self.files.create_successor(&self.model.sibling(&self.name), self.mode, &old)
    }

    /// To be called once the new graph is in place. The save is done, so a failure only wastes room.
    pub(super) fn remove_the_old(self) {
        for name in self.old.iter().filter(|&name| *name != self.name) {
            match self.files.remove(self.model.sibling(name)) {
                Err(error) if error.code() != Code::NotFound => {
                    tracing::warn!("the weights of the model that was replaced remain: {error}");
                }
                _ => {}
            }
        }
    }
}

/// The files that the model at `uri` uses and that are named for it. Any other may be shared.
fn own_weights(files: &Files, uri: &Uri) -> Option<BTreeSet<Vec<u8>>> {
    // A pipe or a device is no earlier model, and reading it would take what is meant for another.
    files.stat(uri).ok()?.size?;
    let bytes = bytes::Bytes::from(files.read(uri).ok()?);
    Census::new(Part::Model).count(0, &bytes).ok()?;
    let tensors = proto::Model::decode(bytes).ok()?.graph?.initializer;
    let is_own = |name: &Vec<u8>| match name
        .strip_prefix(uri.file_name())
        .and_then(|rest| rest.strip_suffix(EXTENSION))
    {
        Some([b'.', digits @ ..]) => {
            digits.len() == DIGITS && digits.iter().all(u8::is_ascii_hexdigit)
        }
        rest => rest.is_some_and(<[u8]>::is_empty),
    };
    let external = tensors.iter().filter(|it| it.fields.data_location == proto::EXTERNAL);
    Some(external.flat_map(|it| external::locate(&it.fields)).filter(is_own).collect())
}
