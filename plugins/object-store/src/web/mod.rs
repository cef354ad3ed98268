//! Reading files from web servers. Only GET is used: many servers and signed URLs refuse HEAD.

mod checksum;
mod grants;
mod replay;
mod resource;
mod shortcut;
mod visitor;

use std::sync::Arc;

use plugbay_api::fs::{Entry, Filesystem, Location, Reader};
use plugbay_api::{Code, Context, Error, Host, Result};
use plugbay_remote::{Access, FIRST_READ, Runtime, reader};
use reqwest::Url;

use self::grants::Grants;
pub use self::grants::SETTINGS;
use self::resource::Visit;
use self::visitor::Visitor;
use crate::call::Link;
use crate::setting::Setting;

pub struct Web {
    scheme: &'static str,
    link: Arc<Link>,
    options: Access,
    runtime: Runtime,
}

impl Web {
    pub fn open(host: &Host, scheme: &'static str) -> Result<Self> {
        let runtime = Runtime::start(host)?;
        let link = Arc::new(Link::new(&runtime, runtime.client())?);
        Ok(Self { scheme, link, options: Setting::options(host, SETTINGS)?, runtime })
    }

    /// The environment is read for each file, so that a token which is set after a refusal counts.
    fn visitor(&self, location: Location<'_>) -> Result<Visitor> {
        let grants = Grants::read(&self.options, &self.runtime)?;
        Ok(Visitor { link: Arc::clone(&self.link), grants, typed: self.url(location)? })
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
        let visit = Visit::make(self.visitor(location)?, 1);
        Ok(self.runtime.block(context, visit)?.map_or_else(Entry::directory, |it| it.entry()))
    }

    fn open_reader(
        &self,
        context: Context<'_>,
        location: Location<'_>,
    ) -> Result<(Box<dyn Reader>, Entry)> {
        let visit = Visit::make(self.visitor(location)?, FIRST_READ);
        let visit = self.runtime.block(context, visit)?;
        let visit = visit.ok_or_else(|| Error::new(Code::FailedPrecondition, "is a directory"))?;
        let mut entry = visit.entry();
        entry.version = visit.version().into();
        let (resource, opened) = visit.pin();
        entry.is_sequential = !opened.ranges;
        Ok((reader(&self.runtime, resource, opened), entry))
    }
}
