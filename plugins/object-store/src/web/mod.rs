//! Reading files from web servers. Only GET is used: many servers and signed URLs refuse HEAD.

mod replay;
mod resource;
mod visitor;

use std::sync::Arc;

use plugbay_api::fs::{Entry, Filesystem, Location, Reader};
use plugbay_api::{Code, Context, Error, Host, Result};
use plugbay_remote::{FIRST_READ, Runtime, reader};
use reqwest::Url;

use self::resource::Visit;
pub use self::visitor::SETTINGS;
use self::visitor::Visitor;

pub struct Web {
    scheme: &'static str,
    visitor: Arc<Visitor>,
    runtime: Runtime,
}

impl Web {
    pub fn open(host: &Host, scheme: &'static str) -> Result<Self> {
        let runtime = Runtime::start(host)?;
        Ok(Self { scheme, visitor: Arc::new(Visitor::new(host, &runtime)?), runtime })
    }

    fn url(&self, location: Location<'_>) -> Result<Url> {
        let rest = String::from_utf8([location.authority, location.path].concat());
        let rest = rest.map_err(|_| Error::invalid("a URL must be UTF-8, or percent-encoded"))?;
        // The parser would take the first name of the path for the host.
        if location.authority.is_empty() {
            return Err(Error::invalid("the URL has no host"));
        }
        Url::parse(&format!("{}://{rest}", self.scheme))
            .map_err(|error| Error::invalid(format!("not a valid URL: {error}")))
    }
}

impl Filesystem for Web {
    fn stat(&self, context: Context<'_>, location: Location<'_>) -> Result<Entry> {
        let visit = Visit::make(&self.visitor, self.url(location)?, 1);
        Ok(self.runtime.block(context, visit)?.map_or_else(Entry::directory, |it| it.entry()))
    }

    fn open_reader(
        &self,
        context: Context<'_>,
        location: Location<'_>,
    ) -> Result<(Box<dyn Reader>, Entry)> {
        let visit = Visit::make(&self.visitor, self.url(location)?, FIRST_READ);
        let visit = self.runtime.block(context, visit)?;
        let visit = visit.ok_or_else(|| Error::new(Code::FailedPrecondition, "is a directory"))?;
        let mut entry = visit.entry();
        let (resource, opened) = visit.pin(&self.visitor);
        entry.is_sequential = !opened.ranges;
        Ok((reader(&self.runtime, resource, opened), entry))
    }
}
