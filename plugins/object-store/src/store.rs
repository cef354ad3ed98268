//! A filesystem over a store of objects.

use std::sync::Arc;

use bytes::Bytes;
use plugbay_api::fs::{
    Entry, Filesystem, ListRequest, Location, Page, Reader, WriteRequest, Writer,
};
use plugbay_api::{Context, Error, Host, Result};
use plugbay_remote::directories::{self, Bucket, Key, Keys, Query};
use plugbay_remote::{Engine, Runtime};

use crate::call::Name;
use crate::objects;
use crate::service::Service;
use crate::upload::Upload;

pub struct Store<S> {
    service: Arc<S>,
    host: Host,
    runtime: Runtime,
}

impl<S: Service> Store<S> {
    pub fn open(host: &Host, connect: fn(&Host, &Engine) -> Result<S>) -> Result<Self> {
        let runtime = Runtime::start(host)?;
        let service = runtime.block(Context::default(), async { connect(host, &runtime) })?;
        Ok(Self { service: Arc::new(service), host: host.clone(), runtime })
    }

    fn locate<'a>(&'a self, location: Location<'a>) -> Result<(InBucket<'a, S>, Key<'a>)> {
        // The name goes into a URL's host or path as it is. `$` starts Azure's own containers.
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._$".contains(&byte);
        let name = str::from_utf8(location.authority).ok();
        let name = name.filter(|it| it.bytes().all(is_plain) && !it.trim_matches('.').is_empty());
        let name = name.ok_or_else(|| {
            Error::invalid("put a bucket's name after ://, of letters, digits, `-`, `.` and `_`")
        })?;
        Ok((InBucket { service: &self.service, name }, Key::of(location)?))
    }

    /// The object that a file written at `location` becomes.
    fn target(&self, location: Location<'_>) -> Result<Name> {
        let (bucket, key) = self.locate(location)?;
        bucket.new_object(key.target()?)
    }
}

struct InBucket<'a, S> {
    service: &'a S,
    name: &'a str,
}

impl<S: Service> InBucket<'_, S> {
    fn object(&self, key: &str) -> Name {
        Name::new(self.name, key)
    }

    fn new_object(&self, key: &str) -> Result<Name> {
        let name = self.object(key);
        name.path()?;
        S::check_new_key(key).map(|()| name)
    }
}

impl<S: Service> Bucket for InBucket<'_, S> {
    async fn head(&self, key: &str) -> Result<Option<Entry>> {
        objects::head(self.service, &self.object(key)).await
    }

    async fn list(&self, query: Query<'_>) -> Result<Keys> {
        self.service.list(self.name, query).await
    }

    async fn put_marker(&self, key: &str) -> Result<()> {
        let call = objects::put::<S>(&self.new_object(key)?, Bytes::new());
        self.service.exchange(&call).await.map(drop)
    }

    async fn delete(&self, key: &str) -> Result<bool> {
        let name = self.object(key);
        if key.ends_with('/') {
            return self.service.delete_marker(&name).await.map(|()| true);
        }
        // The reply to a delete does not tell whether there was a file: S3's never, Azure's not
        // after a retry.
        if self.head(key).await?.is_none() {
            return Ok(false);
        }
        objects::delete(self.service, &name).await.map(|()| true)
    }
}

impl<S: Service> Filesystem for Store<S> {
    fn stat(&self, context: Context<'_>, location: Location<'_>) -> Result<Entry> {
        let (bucket, key) = self.locate(location)?;
        self.runtime.block(context, directories::stat(&bucket, key))
    }

    fn open_reader(
        &self,
        context: Context<'_>,
        location: Location<'_>,
    ) -> Result<(Box<dyn Reader>, Entry)> {
        let (bucket, key) = self.locate(location)?;
        self.runtime.block(context, async {
            if let Some(file) = key.file()
                && let Some(opened) = objects::open(&self.service, bucket.object(file)).await?
            {
                return Ok(opened);
            }
            Err(directories::not_a_file(&bucket, key).await)
        })
    }

    fn list(
        &self,
        context: Context<'_>,
        location: Location<'_>,
        request: ListRequest<'_>,
    ) -> Result<Page> {
        let (bucket, key) = self.locate(location)?;
        self.runtime.block(context, directories::list(&bucket, key, request))
    }

    fn open_writer(
        &self,
        _: Context<'_>,
        location: Location<'_>,
        request: WriteRequest,
    ) -> Result<Box<dyn Writer>> {
        Ok(Box::new(Upload::new(&self.service, &self.host, self.target(location)?, request)?))
    }

    fn remove(&self, context: Context<'_>, location: Location<'_>) -> Result<()> {
        let (bucket, key) = self.locate(location)?;
        self.runtime.block(context, directories::remove(&bucket, key))
    }

    fn remove_many(&self, context: Context<'_>, locations: &[Location<'_>]) -> Result<()> {
        let names = locations.iter().map(|&location| {
            let (bucket, key) = self.locate(location)?;
            Ok(bucket.object(key.target()?))
        });
        self.runtime.block(context, self.service.delete_many(&names.collect::<Result<Vec<_>>>()?))
    }

    fn make_directory(&self, context: Context<'_>, location: Location<'_>) -> Result<()> {
        let (bucket, key) = self.locate(location)?;
        self.runtime.block(context, directories::make_directory(&bucket, key))
    }

    fn copy(&self, context: Context<'_>, source: Location<'_>, target: Location<'_>) -> Result<()> {
        let ((bucket, key), target) = (self.locate(source)?, self.target(target)?);
        self.runtime.block(context, async {
            let Some(file) = key.file() else {
                return Err(directories::not_a_file(&bucket, key).await);
            };
            let source = bucket.object(file);
            match bucket.head(file).await? {
                None => Err(directories::not_a_file(&bucket, key).await),
                Some(_) if source == target => Ok(()),
                Some(entry) => self.service.copy(&source, entry.size.unwrap_or(0), &target).await,
            }
        })
    }
}
