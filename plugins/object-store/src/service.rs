//! What differs between S3 and Azure.

use bytes::Bytes;
use plugbay_api::{Error, Result};
use plugbay_remote::Engine;
use plugbay_remote::directories::{Keys, Query};
use reqwest::Response;
use reqwest::header::HeaderMap;

use crate::call::{Call, Name};
use crate::refusal::Refusal;

/// A store's dialect. Every method but `send` does its own retrying.
pub trait Service: Send + Sync + Sized + 'static {
    /// The metadata header that marks an object as the result of one write.
    const STAMP: &str;
    /// The headers of a request that writes a whole object.
    const WHOLE_OBJECT: &[(&str, &str)];

    fn engine(&self) -> &Engine;

    /// Signs and sends a request, once. The reply is a success or a 416.
    fn send(&self, call: &Call) -> impl Future<Output = Result<Response>> + Send;

    fn list(&self, bucket: &str, query: Query<'_>) -> impl Future<Output = Result<Keys>> + Send;

    /// Starts an upload in parts, and gives its id.
    fn begin(&self, name: &Name, stamp: &str) -> impl Future<Output = Result<String>> + Send;

    /// Uploads a part, numbered from 1, and gives its line in the list that ends the upload.
    fn put_part(
        &self,
        name: &Name,
        upload: &str,
        number: usize,
        bytes: Bytes,
    ) -> impl Future<Output = Result<String>> + Send;

    /// The request that makes an object of the parts, and the root of its reply if that has a body.
    fn join(name: &Name, upload: &str, parts: &str) -> (Call, Option<&'static str>);

    /// Frees the parts of an upload.
    fn abort(&self, name: &Name, upload: &str) -> impl Future<Output = Result<()>> + Send;

    /// Fails if the store would change or mishandle this key in a new object.
    fn check_new_key(_key: &str) -> Result<()> {
        Ok(())
    }

    /// Whether the object with these headers stands for a directory.
    fn is_folder(_headers: &HeaderMap) -> bool {
        false
    }

    /// Deletes whatever keeps an empty directory.
    fn delete_marker(&self, marker: &Name) -> impl Future<Output = Result<()>> + Send {
        crate::objects::delete(self, marker)
    }

    fn delete_many(&self, _names: &[Name]) -> impl Future<Output = Result<()>> + Send {
        async { Err(Error::unimplemented("this store has no bulk delete")) }
    }

    fn copy(
        &self,
        _source: &Name,
        _size: u64,
        _target: &Name,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Err(Error::unimplemented("this store has no atomic copy")) }
    }

    /// The headers and the body of the reply to a request that is safe to repeat.
    fn exchange(&self, call: &Call) -> impl Future<Output = Result<(HeaderMap, Vec<u8>)>> + Send {
        self.engine().retry(move || async move {
            let reply = self.send(call).await?;
            let headers = reply.headers().clone();
            let body = self.engine().receive(reply).await?;
            if call.body.is_some() {
                Refusal::within(call, &body)?;
            }
            Ok((headers, body))
        })
    }
}
