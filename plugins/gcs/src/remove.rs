//! Deleting objects, so that a repeated request never takes one that was written since.

use futures_util::{TryStreamExt, stream};
use plugbay_api::{Code, Result};
use reqwest::Method;

use crate::bucket::{Bucket, unless};
use crate::object::{check_name, unique};

/// The most calls that the service takes in one batch.
const BATCH: usize = 100;
const BATCHES_AT_ONCE: usize = 4;

impl Bucket {
    /// Deletes an object, if it still has this generation. `Aborted` if it has been replaced.
    pub async fn delete_generation(&self, name: &str, generation: u64) -> Result<()> {
        let request = self.request(Method::DELETE, name, "").query("ifGenerationMatch", generation);
        match self.client.call(&request).await {
            Err(failure) if failure.error.code() != Code::NotFound => Err(failure.error),
            _ => Ok(()),
        }
    }

    /// Deletes the object that has this name now, and says whether there was one.
    pub async fn delete_live(&self, name: &str) -> Result<bool> {
        let Some(object) = self.object(name).await? else { return Ok(false) };
        // If it has been replaced, it is as gone as if the delete had come first.
        unless(Code::Aborted, self.delete_generation(name, object.generation()).await)?;
        Ok(true)
    }

    /// Deletes objects in batches. A batch has no preconditions, so it is never repeated: after any
    /// trouble its objects are deleted one by one.
    pub async fn delete_all(&self, names: &[&str]) -> Result<()> {
        let delete_batch = |batch| async move {
            if self.batch_succeeds(batch).await.unwrap_or(false) {
                return Ok(());
            }
            let at_once = self.client.engine.connections().div_ceil(BATCHES_AT_ONCE);
            stream::iter(batch.iter().map(Ok))
                .try_for_each_concurrent(at_once, |name| async {
                    self.delete_live(name).await.map(drop)
                })
                .await
        };
        stream::iter(names.chunks(BATCH).map(Ok))
            .try_for_each_concurrent(BATCHES_AT_ONCE, delete_batch)
            .await
    }

    async fn batch_succeeds(&self, names: &[&str]) -> Result<bool> {
        let (client, boundary) = (&self.client, unique()?);
        let endpoint = client.settings.endpoint.origin().ascii_serialization();
        let mut body = String::new();
        for (index, name) in names.iter().enumerate() {
            check_name(name)?;
            let call = self.request(Method::DELETE, name, "");
            let path = call.url().trim_start_matches(&endpoint);
            body += &format!(
                "--{boundary}\r\nContent-Type: application/http\r\nContent-ID: <{index}>\r\n\r\n\
                 DELETE {path} HTTP/1.1\r\n\r\n\r\n"
            );
        }
        let request = (client.request(Method::POST, "/batch/storage/v1"))
            .header("content-type", format!("multipart/mixed; boundary={boundary}"))
            .body([format!("{body}--{boundary}--\r\n").into()]);
        let reply = client.engine.receive(client.send(&request).await?).await?;
        let lines = reply.split(|&byte| byte == b'\n');
        Ok(lines.filter(|line| line.starts_with(b"HTTP/1.1 2")).count() == names.len())
    }
}
