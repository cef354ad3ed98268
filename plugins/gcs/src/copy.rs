//! Copying and moving inside the service, by rewriting.

use futures_util::future::try_join;
use plugbay_api::{Code, Context, Error, Result};
use plugbay_remote::directories::{self, Key};
use reqwest::Method;
use serde::Deserialize;

use crate::bucket::{Bucket, unless};
use crate::client::Failure;
use crate::object::{Object, check_name, integer};
use crate::publish::Draft;

/// Between locations or storage classes the bytes really move. This much ends within the timeout.
const BYTES_PER_CALL: u64 = 128 << 20;
const MOST_IDLE_CALLS: usize = 100;

type Place<'a> = (Bucket, Key<'a>);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rewrite {
    #[serde(deserialize_with = "integer")]
    total_bytes_rewritten: u64,
    rewrite_token: Option<String>,
    resource: Option<Object>,
}

/// Copies a file with its metadata, and gives the source as it was copied. Nothing, if the two are
/// the same.
pub async fn copy(
    context: Context<'_>,
    from: &Place<'_>,
    to: &Place<'_>,
) -> Result<Option<Object>> {
    let look = async {
        if let Some(name) = from.1.file()
            && let Some(object) = from.0.object(name).await?
        {
            return Ok(object);
        }
        Err(match directories::not_a_file(&from.0, from.1).await {
            error if error.code() == Code::FailedPrecondition => {
                Error::unimplemented("a directory is copied or moved one file at a time")
            }
            error => error,
        })
    };
    // A directory as the target is refused only once the source has proved to be a file.
    let look_at_target = async {
        match to.1.file() {
            Some(name) => to.0.generation_to_replace(name).await,
            None => Ok(0),
        }
    };
    let (source, seen) = try_join(look, look_at_target).await?;
    let target = to.1.target()?;
    check_name(target)?;
    if (&from.0.name, from.1) == (&to.0.name, to.1) {
        return Ok(None);
    }
    let action = format!("/rewriteTo{}", to.0.path(target));
    let rewrite = async |generation| -> Result<Object, Failure> {
        let (mut last, mut idle_calls) = (Rewrite::default(), 0);
        while idle_calls < MOST_IDLE_CALLS {
            let request = (from.0.request(Method::POST, from.1.as_str(), &action))
                .query("sourceGeneration", source.generation())
                .query("ifGenerationMatch", generation)
                .query("maxBytesRewrittenPerCall", BYTES_PER_CALL)
                .query_if("rewriteToken", last.rewrite_token);
            let next: Rewrite = from.0.client.ask(&request).await?;
            context.report_progress(next.total_bytes_rewritten);
            match next {
                Rewrite { resource: Some(object), rewrite_token: None, .. } => return Ok(object),
                Rewrite { rewrite_token: None, .. } => break,
                _ => {
                    idle_calls +=
                        usize::from(next.total_bytes_rewritten <= last.total_bytes_rewritten)
                }
            }
            last = next;
        }
        Err(Error::new(Code::Unknown, "the service's copy makes no progress").into())
    };
    let draft = Draft { content: source.checksum(), ..Draft::unmeasured(target) };
    to.0.replace(&draft, Some(seen), rewrite).await?;
    Ok(Some(source))
}

/// Copies a file, and then deletes the generation that was copied.
pub async fn rename(context: Context<'_>, from: Place<'_>, to: Place<'_>) -> Result<()> {
    let Some(source) = copy(context, &from, &to).await? else { return Ok(()) };
    let deleted = from.0.delete_generation(from.1.as_str(), source.generation()).await;
    let deleted =
        unless(Code::Aborted, deleted).map_err(|it| it.context("copied, but not removed"))?;
    deleted.ok_or_else(|| {
        Error::new(Code::Aborted, "changed while it was being copied, so it was not removed")
    })
}
