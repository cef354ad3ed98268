//! Temporary objects that go up in parallel, are composed, and are deleted whatever happens.

use std::collections::HashSet;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use futures_util::future::{Shared, join, join_all, try_join_all};
use futures_util::{FutureExt, StreamExt, stream};
use plugbay_api::{Code, Context, Error, Level, Result};
use plugbay_remote::{Crc32c, Task};
use reqwest::Method;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::Block;
use crate::bucket::Bucket;
use crate::object::{Object, unique};
use crate::publish::{Draft, Outcome, overtaken};

/// The most objects that one compose request takes.
pub const MOST_SOURCES: usize = 32;
/// How long an abort waits for requests in flight, which could otherwise land after the deletes.
const GRACE: Duration = Duration::from_secs(5);

/// Whether large files go to this bucket in parts. Unless the option says, they do where parts can
/// be read and deleted again, and a failed upload costs no fee for deleting them early.
pub async fn suit(bucket: &Bucket) -> bool {
    const NEEDED: [&str; 2] = ["storage.objects.get", "storage.objects.delete"];
    let client = &bucket.client;
    if let Some(chosen) = client.settings.parallel_uploads {
        return chosen;
    }
    let mut known = client.suits_parts.lock().await;
    if let Some(&suits) = known.get(&*bucket.name) {
        return suits;
    }
    let rights = bucket.about("/iam/testPermissions");
    let rights = NEEDED.iter().fold(rights, |request, it| request.query("permissions", it));
    let (about, rights) =
        join(client.ask::<Value>(&bucket.about("")), client.ask::<Value>(&rights)).await;
    // Many who may write objects may not read their bucket's settings.
    let about = about.unwrap_or_default();
    let is_standard = matches!(
        about["storageClass"].as_str(),
        None | Some("STANDARD" | "REGIONAL" | "MULTI_REGIONAL")
    );
    let retains = about["retentionPolicy"].is_object() || about["defaultEventBasedHold"] == true;
    let may_tidy = rights.map_or(true, |rights| {
        let granted = rights["permissions"].as_array().map_or(&[][..], Vec::as_slice);
        NEEDED.iter().all(|needed| granted.iter().any(|right| right == needed))
    });
    *known.entry(bucket.name.to_string()).or_insert(is_standard && !retains && may_tidy)
}

type Piece = Shared<Task<Object>>;

pub struct Parts {
    staging: Arc<Staging>,
    /// A piece at each level stands for 32 at the level below, and comes before all that are there.
    levels: Vec<Vec<Piece>>,
    /// Keeps the work going until an abort has waited for it.
    running: Vec<Piece>,
    turns: Arc<Semaphore>,
}

/// What the tasks of one upload share.
struct Staging {
    bucket: Bucket,
    /// Objects can be composed only with others of their class.
    storage_class: Option<Value>,
    /// Every temporary object that may exist.
    names: Mutex<HashSet<String>>,
    failure: OnceLock<Error>,
}

impl Parts {
    /// `onto` is the object that the parts will be appended to.
    pub fn new(bucket: &Bucket, onto: Option<&Object>) -> Self {
        let staging = Staging {
            bucket: bucket.clone(),
            storage_class: onto.and_then(|object| object.fields.get("storageClass")).cloned(),
            names: Mutex::default(),
            failure: OnceLock::new(),
        };
        let turns = Arc::new(Semaphore::new(bucket.client.engine.connections()));
        Self { staging: Arc::new(staging), levels: Vec::new(), running: Vec::new(), turns }
    }

    /// Starts uploading each block, as soon as there is a connection and memory for it.
    pub async fn push(&mut self, blocks: Vec<Block>) -> Result<()> {
        for block in blocks {
            let turn = Arc::clone(&self.turns).acquire_owned().await;
            let memory = self.staging.bucket.client.engine.reserve(block.bytes.len()).await;
            self.staging.check()?;
            let staging = Arc::clone(&self.staging);
            let mut piece = self.spawn(async move {
                let _held = (turn, memory);
                staging.upload(block).await
            });
            for level in 0.. {
                self.levels.resize_with(self.levels.len().max(level + 1), Vec::new);
                if self.levels[level].len() < MOST_SOURCES {
                    self.levels[level].push(piece);
                    break;
                }
                let full = mem::replace(&mut self.levels[level], vec![piece]);
                piece = self.merge(full);
            }
        }
        Ok(())
    }

    /// Uploads the last blocks, and gives at most `most` objects that hold the content in order.
    pub async fn finish(&mut self, blocks: Vec<Block>, most: usize) -> Result<Vec<Object>> {
        self.push(blocks).await?;
        let mut pieces: Vec<_> = self.levels.drain(..).rev().flatten().collect();
        while pieces.len() > most {
            pieces = pieces.chunks(MOST_SOURCES).map(|group| self.merge(group.into())).collect();
        }
        try_join_all(pieces).await
    }

    fn merge(&mut self, pieces: Vec<Piece>) -> Piece {
        let (staging, sources) = (Arc::clone(&self.staging), try_join_all(pieces.clone()));
        let merged = self.spawn(async move { staging.merge(&sources.await?).await });
        // Not every server deletes spent sources. Any that stay are tried again at the end.
        let (staging, done) = (Arc::clone(&self.staging), merged.clone());
        drop(self.spawn(async move {
            let merged = done.await?;
            let names = try_join_all(pieces).await?.into_iter().map(|piece| piece.summary.name);
            let _ = staging.delete(names.collect()).await;
            Ok(merged)
        }));
        merged
    }

    fn spawn(&mut self, work: impl Future<Output = Result<Object>> + Send + 'static) -> Piece {
        let staging = Arc::clone(&self.staging);
        let noted =
            async move { work.await.map_err(|it| staging.failure.get_or_init(|| it).clone()) };
        let piece = self.staging.bucket.client.engine.spawn(noted).shared();
        self.running.retain(|piece| piece.clone().now_or_never().is_none());
        self.running.push(piece.clone());
        piece
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        let (staging, running) = (&self.staging, mem::take(&mut self.running));
        let client = &staging.bucket.client;
        staging.failure.get_or_init(|| Error::new(Code::Cancelled, "cancelled"));
        self.levels.clear();
        let tidied = client.engine.block(Context::default(), async {
            let _ = timeout(GRACE, join_all(running)).await;
            let names = Vec::from_iter(staging.names().iter().cloned());
            client.engine.within(staging.delete(names)).await
        });
        if let Err(error) = tidied {
            let (count, bucket) = (staging.names().len(), &staging.bucket.name);
            let place = format!("gs://{bucket}/{}", client.settings.temporary_prefix);
            let message =
                format!("up to {count} temporary objects may be left in {place}: {error}");
            client.log(Level::Warning, &message);
        }
    }
}

impl Staging {
    fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn names(&self) -> MutexGuard<'_, HashSet<String>> {
        self.names.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A new name, noted before anything can exist under it.
    fn name(&self) -> Result<String> {
        self.check()?;
        let name = self.bucket.client.settings.temporary_prefix.clone() + &unique()?;
        self.names().insert(name.clone());
        Ok(name)
    }

    fn draft<'a>(&self, name: &'a str, content: Crc32c) -> Draft<'a> {
        let mut draft = Draft::new(name, content);
        if let Some(class) = &self.storage_class {
            draft.fields["storageClass"] = class.clone();
        }
        draft
    }

    async fn upload(&self, block: Block) -> Result<Object> {
        let name = self.name()?;
        let (draft, content) = (self.draft(&name, block.checksum), [block.bytes]);
        written(self.bucket.settle(&draft, 0, self.bucket.upload(&draft, &content, 0)).await?)
    }

    async fn merge(&self, pieces: &[Object]) -> Result<Object> {
        let name = self.name()?;
        let whole =
            pieces.iter().try_fold(Crc32c::default(), |sum, it| Some(sum.then(it.checksum()?)));
        let whole = whole.ok_or_else(|| Error::new(Code::Unknown, "the service gave no CRC32C"))?;
        let (draft, sources) = (self.draft(&name, whole), Vec::from_iter(pieces));
        let compose = self.bucket.compose(&draft, &sources, true, 0);
        written(self.bucket.settle(&draft, 0, compose).await?)
    }

    /// Tries every name. No precondition is needed, since nobody else ever writes one.
    async fn delete(&self, names: Vec<String>) -> Result<()> {
        let client = &self.bucket.client;
        let delete = |name: String| async move {
            match client.call(&self.bucket.request(Method::DELETE, &name, "")).await {
                Err(failure) if failure.error.code() != Code::NotFound => return Err(failure.error),
                _ => self.names().remove(&name),
            };
            Ok(())
        };
        let outcomes =
            stream::iter(names).map(delete).buffer_unordered(client.engine.connections());
        outcomes.collect::<Vec<_>>().await.into_iter().collect()
    }
}

fn written(outcome: Outcome) -> Result<Object> {
    match outcome {
        Outcome::Written(object) => Ok(object),
        Outcome::Lost { .. } => Err(overtaken().context("a temporary part")),
    }
}
