//! Sharded checkpoints: a JSON index, such as `model.safetensors.index.json`, whose `weight_map`
//! names the `.safetensors` file that holds each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;

use super::content::Content;
use super::onnx::{Confinement, location_names};
use super::source::Source;
use super::{Sink, about, damaged, safetensors, select};
use crate::fs::Files;
use crate::{Code, Error, Result};

const FORMAT: &str = ".safetensors index";
const WANTED: &str = "a .safetensors shard";

/// As for a `.safetensors` header, which says more of each tensor.
const MAX_INDEX: usize = 100_000_000;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// Whether JSON whose start does not say so is an index.
pub(super) fn is_index(json: &mut Source) -> Result<bool> {
    const KEY: &[u8] = b"\"weight_map\"";
    Ok(json.size() <= MAX_INDEX && json.all()?.windows(KEY.len()).any(|window| window == KEY))
}

/// Reads the tensors that an index lists, a shard at a time. Shards are confined to its
/// folder as a model's weights are, and one that holds no wanted tensor is not opened.
pub(super) fn read(
    files: &Files,
    index: &mut Source,
    only: Option<&str>,
    sink: &mut Sink,
) -> Result<()> {
    if index.size() > MAX_INDEX {
        return Err(damaged(FORMAT, format!("it takes over {MAX_INDEX} bytes")));
    }
    let bytes = index.all()?;
    let json = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
    let Index { weight_map } = serde_json::from_slice(json).map_err(|it| damaged(FORMAT, it))?;
    let mut shards: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for (name, shard) in select(Vec::from_iter(weight_map), only)? {
        let location = location_names(shard.as_bytes())
            .map_err(|error| error.context(format_args!("tensor {name:?}")))?;
        shards.entry(location.join(&b'/')).or_default().insert(name);
    }
    let home = Confinement::new(files, index.file.uri(), &index.file.entry().identity);
    shards.into_iter().try_for_each(|(location, names)| {
        let opened = home.open(&location, |uri| super::open(files, uri, WANTED));
        let file = opened.map_err(|error| match error.code() {
            Code::NotFound => {
                Error::new(Code::NotFound, format!("{error}; keep every shard beside the index"))
            }
            _ => error,
        })?;
        let mut shard = Source::new(Arc::new(file), WANTED)?;
        let outcome = read_shard(&mut shard, names, sink);
        shard.file.check_unchanged()?;
        outcome.map_err(|error| about(shard.file.uri(), error))
    })
}

fn read_shard(shard: &mut Source, mut names: BTreeSet<String>, sink: &mut Sink) -> Result<()> {
    let content = match shard.content() {
        Some(content) => content,
        None => Content::of(shard.all()?),
    };
    if content != Content::Safetensors {
        return Err(content.in_place_of(WANTED));
    }
    let lacks = |name| {
        let message = format!(
            "lacks the tensor {name:?}, which the index puts there; \
             download the index and its shards again, from one version"
        );
        Error::new(Code::DataLoss, message)
    };
    safetensors::read_some(
        shard,
        &mut |mut held| {
            held.retain(|(name, _)| names.remove(*name));
            names.pop_first().map_or(Ok(held), |name| Err(lacks(name)))
        },
        sink,
    )
}
