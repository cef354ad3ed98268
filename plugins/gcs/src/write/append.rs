//! Appending: the addition is uploaded on its own, and composed onto the live generation.

use std::mem;

use plugbay_api::{Error, Result};
use plugbay_remote::Crc32c;

use super::parts::{MOST_SOURCES, Parts};
use super::{Block, Route, SMALL, bytes_of};
use crate::bucket::Bucket;
use crate::client::Failure;
use crate::object::{Object, generation_of};
use crate::publish::{Draft, Outcome, overtaken};

const IN_DOUBT: &str = "the addition may or may not be there";

/// What composing would otherwise drop from the object.
const KEPT_FIELDS: [&str; 8] = [
    "cacheControl",
    "contentDisposition",
    "contentEncoding",
    "contentLanguage",
    "contentType",
    "customTime",
    "metadata",
    "storageClass",
];

/// Adds what `route` holds and then `blocks`, which together are `content`. If another writer gets
/// in first, it goes after theirs.
pub(super) async fn append(
    bucket: &Bucket,
    name: &str,
    route: &mut Option<Route>,
    mut blocks: Vec<Block>,
    content: Crc32c,
) -> Result<()> {
    let mut live = bucket.object(name).await?;
    let (mut pieces, mut backoff) = (Vec::new(), bucket.client.engine.backoff());
    loop {
        let outcome = match (&live, &mut *route) {
            (Some(_), _) if content.length == 0 => return Ok(()),
            (None, None) if content.length <= SMALL => {
                let draft = Draft::new(name, content).stamped()?;
                settle(bucket, &draft, 0, bucket.upload(&draft, &bytes_of(&blocks), 0).await)
                    .await?
            }
            (_, Some(Route::Parts(parts))) => {
                if pieces.is_empty() {
                    pieces = parts.finish(mem::take(&mut blocks), MOST_SOURCES - 1).await?;
                }
                compose(bucket, name, live.as_ref(), &pieces).await?
            }
            _ => {
                *route = Some(Route::Parts(Parts::new(bucket, live.as_ref())));
                continue;
            }
        };
        match outcome {
            Outcome::Written(_) => return Ok(()),
            Outcome::Lost { in_doubt: true, .. } => return Err(overtaken().context(IN_DOUBT)),
            Outcome::Lost { .. } => backoff.wait(overtaken().retryable()).await?,
        }
        live = bucket.object(name).await?;
    }
}

async fn compose(
    bucket: &Bucket,
    name: &str,
    live: Option<&Object>,
    pieces: &[Object],
) -> Result<Outcome> {
    let mut draft = Draft::unmeasured(name);
    for field in KEPT_FIELDS {
        if let Some(value) = live.and_then(|live| live.fields.get(field)) {
            draft.fields[field] = value.clone();
        }
    }
    let (draft, generation) = (draft.stamped()?, generation_of(live));
    let sources: Vec<_> = live.into_iter().chain(pieces).collect();
    // The sources are not spent: the first is the user's, and their bucket may keep its versions.
    let written = bucket.compose(&draft, &sources, false, generation).await;
    settle(bucket, &draft, generation, written).await
}

/// As [`Bucket::settle`], but a failure that may have taken effect is not retryable: the same append
/// could add its bytes twice.
async fn settle(
    bucket: &Bucket,
    draft: &Draft<'_>,
    generation: u64,
    written: Result<Object, Failure>,
) -> Result<Outcome> {
    let in_doubt = written.as_ref().is_err_and(|failure| failure.in_doubt);
    match bucket.settle(draft, generation, async move { written }).await {
        Err(error) if in_doubt => Err(Error::new(error.code(), error.message()).context(IN_DOUBT)),
        outcome => outcome,
    }
}
