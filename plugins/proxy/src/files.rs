//! A filesystem that passes each call on to another host.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::{env, process};

use parking_lot::Mutex;
use plugbay_api::fs::*;
use plugbay_api::raw::{PLUGBAY_LIST_NAMES_ONLY, PLUGBAY_LIST_RECURSIVE, PLUGBAY_WRITE_MOVE};
use plugbay_api::{Code, Context, Error, Host, Result};

use crate::connection::{unexpected, without_loss};
use crate::protocol::{self, Body, FileCall, InstanceOption, MOST_FILE_BYTES, Range, Reply, Slot};
use crate::{Connection, Peer};

type Connect = Box<dyn Fn(&[u8]) -> Result<Connection> + Send + Sync>;

/// One instance of a scheme. If a session ends, its open files fail, and the next call starts another.
pub struct ProxyFilesystem {
    connect: Connect,
    opening: protocol::Filesystem,
    /// A location's authority names the host, and is not sent to it.
    has_servers: bool,
    sessions: Mutex<HashMap<Vec<u8>, Arc<Connection>>>,
    capabilities: Mutex<u64>,
}

impl ProxyFilesystem {
    /// For the files that servers share. `connect` gets an authority.
    pub fn of_servers(
        connect: impl Fn(&[u8]) -> Result<Connection> + Send + Sync + 'static,
    ) -> Self {
        let (opening, sessions, capabilities) =
            (Default::default(), Mutex::default(), u64::MAX.into());
        Self { connect: Box::new(connect), opening, has_servers: true, sessions, capabilities }
    }

    /// For a scheme of a child's plugin, which has the options `keys`.
    pub(crate) fn of_plugin(
        peer: &Arc<dyn Peer>,
        host: &Host,
        scheme: &str,
        keys: &[String],
    ) -> Result<Self> {
        let mut options = Vec::new();
        for key in keys {
            if let Some((depth, value)) =
                host.option(&format!("{key}#depth"))?.zip(host.option(key)?)
            {
                options.push(InstanceOption { key: key.clone(), value, depth });
            }
        }
        let (peer, host) = (Arc::clone(peer), host.clone());
        let this = Self {
            opening: protocol::Filesystem { scheme: scheme.into(), options },
            has_servers: false,
            ..Self::of_servers(move |_| peer.connect(&host))
        };
        this.session(Context::default(), b"").map(|_| this)
    }

    fn session(&self, context: Context<'_>, authority: &[u8]) -> Result<Arc<Connection>> {
        let server = if self.has_servers { authority } else { b"" };
        if let Some(known) = self.sessions.lock().get(server).filter(|it| it.status().is_ok()) {
            return Ok(Arc::clone(known));
        }
        let fresh = Arc::new((self.connect)(server).map_err(without_loss)?);
        let opened = fresh.call(context, Body::OpenFilesystem(self.opening.clone()), &[]);
        *self.capabilities.lock() = opened.map_err(without_loss)?.number;
        // Of two threads that got here together, both must use one session: an instance may keep
        // its files in memory.
        let mut sessions = self.sessions.lock();
        if let Some(winner) = sessions.get(server).filter(|it| it.status().is_ok()).cloned() {
            drop(sessions);
            return Ok(winner);
        }
        let ended = sessions.insert(server.into(), Arc::clone(&fresh));
        drop((sessions, ended));
        Ok(fresh)
    }

    fn locate(&self, Location { authority, path, .. }: Location<'_>) -> Result<protocol::Location> {
        let authority = if self.has_servers { Vec::new() } else { authority.into() };
        let path = if self.opening.scheme == "file" { from_elsewhere(path)? } else { path.into() };
        Ok(protocol::Location { authority, path })
    }

    /// Makes a call about some locations, of which there is at least one.
    fn call_on(
        &self,
        context: Context<'_>,
        at: &[Location<'_>],
        call: FileCall,
    ) -> Result<(Arc<Connection>, Reply)> {
        let session = self.session(context, at[0].authority)?;
        let locations = at.iter().map(|&it| self.locate(it)).collect::<Result<_>>()?;
        let opens = matches!(call.slot(), Slot::OpenReader | Slot::OpenWriter);
        let file = if opens { session.new_id() } else { 0 };
        let reply = send(&session, context, FileCall { locations, file, ..call }, &[])?;
        Ok((session, Reply { number: file, ..reply }))
    }

    fn call(&self, context: Context<'_>, at: &[Location<'_>], call: FileCall) -> Result<Reply> {
        self.call_on(context, at, call).map(|(_, reply)| reply)
    }
}

/// A local path that means in another process what it means in this one.
fn from_elsewhere(path: &[u8]) -> Result<Vec<u8>> {
    let own = format!("/proc/{}/", process::id());
    let aliases = [
        ("/dev/stdin", "fd/0"),
        ("/dev/stdout", "fd/1"),
        ("/dev/stderr", "fd/2"),
        ("/dev/fd/", "fd/"),
        ("/proc/self/", ""),
    ];
    for (alias, meaning) in aliases {
        let rest = path.strip_prefix(alias.as_bytes());
        if let Some(rest) = rest.filter(|rest| rest.is_empty() || alias.ends_with('/')) {
            return Ok([own.as_bytes(), meaning.as_bytes(), rest].concat());
        }
    }
    if path.is_empty() || path.starts_with(b"/") {
        return Ok(path.into());
    }
    Ok([env::current_dir()?.as_os_str().as_bytes(), b"/", path].concat())
}

fn send(session: &Connection, context: Context<'_>, call: FileCall, data: &[u8]) -> Result<Reply> {
    session.call_to_its_end(context, Body::File(call), data).map_err(without_loss)
}

fn slot(slot: Slot) -> FileCall {
    FileCall { slot: slot.into(), ..FileCall::default() }
}

fn writing(which: Slot, request: WriteRequest, properties: &[Property]) -> FileCall {
    FileCall {
        mode: request.mode as u32,
        size_hint: request.size_hint.unwrap_or(0),
        flags: if request.is_move { PLUGBAY_WRITE_MOVE.into() } else { 0 },
        properties: properties.iter().map(Into::into).collect(),
        ..slot(which)
    }
}

fn entry_if_any(reply: Reply) -> Result<Option<Entry>> {
    let (count, entry) = (reply.entries.len(), reply.entries.into_iter().next());
    if count > 1 { Err(not_one(count)) } else { Ok(entry.map(Into::into)) }
}

fn entry(reply: Reply) -> Result<Entry> {
    entry_if_any(reply)?.ok_or_else(|| not_one(0))
}

fn not_one(count: usize) -> Error {
    let message =
        format!("gave {count} entries instead of one; report this to the plugin's author");
    Error::new(Code::Internal, message)
}

impl Filesystem for ProxyFilesystem {
    fn stat(&self, context: Context<'_>, at: Location<'_>) -> Result<Entry> {
        entry(self.call(context, &[at], slot(Slot::Stat))?)
    }

    fn open_reader(
        &self,
        context: Context<'_>,
        at: Location<'_>,
    ) -> Result<(Box<dyn Reader>, Entry)> {
        let (session, reply) = self.call_on(context, &[at], slot(Slot::OpenReader))?;
        Ok((Box::new(ProxyFile { session, id: reply.number }), entry(reply)?))
    }

    fn lacks(&self) -> Capabilities {
        Capabilities::from_bits(!*self.capabilities.lock())
    }

    fn list(
        &self,
        context: Context<'_>,
        at: Location<'_>,
        request: ListRequest<'_>,
    ) -> Result<Page> {
        let call = FileCall {
            flags: if request.recursive { PLUGBAY_LIST_RECURSIVE } else { 0 }
                | if request.names_only { PLUGBAY_LIST_NAMES_ONLY } else { 0 },
            prefix: request.prefix.into(),
            page_token: request.page_token.into(),
            token: request.identity.into(),
            ..slot(Slot::List)
        };
        let Reply { entries, page_token, .. } = self.call(context, &[at], call)?;
        Ok(Page { entries: entries.into_iter().map(Into::into).collect(), next: page_token })
    }

    fn open_writer(
        &self,
        context: Context<'_>,
        at: Location<'_>,
        request: WriteRequest,
    ) -> Result<Box<dyn Writer>> {
        self.open_writer_with(context, at, request, &[])
    }

    fn open_writer_with(
        &self,
        context: Context<'_>,
        at: Location<'_>,
        request: WriteRequest,
        properties: &[Property],
    ) -> Result<Box<dyn Writer>> {
        let call = writing(Slot::OpenWriter, request, properties);
        let (session, reply) = self.call_on(context, &[at], call)?;
        Ok(Box::new(ProxyFile { session, id: reply.number }))
    }

    fn remove(&self, context: Context<'_>, at: Location<'_>) -> Result<()> {
        self.call(context, &[at], slot(Slot::Remove)).map(drop)
    }

    fn remove_many(&self, context: Context<'_>, all: &[Location<'_>]) -> Result<()> {
        if all.is_empty() {
            Ok(())
        } else {
            self.call(context, all, slot(Slot::RemoveMany)).map(drop)
        }
    }

    fn make_directory(&self, context: Context<'_>, at: Location<'_>) -> Result<()> {
        self.call(context, &[at], slot(Slot::MakeDirectory)).map(drop)
    }

    fn rename(&self, context: Context<'_>, from: Location<'_>, to: Location<'_>) -> Result<()> {
        self.call(context, &[from, to], slot(Slot::Rename)).map(drop)
    }

    fn copy(&self, context: Context<'_>, from: Location<'_>, to: Location<'_>) -> Result<()> {
        self.call(context, &[from, to], slot(Slot::Copy)).map(drop)
    }

    fn remove_version(&self, context: Context<'_>, at: Location<'_>, version: &[u8]) -> Result<()> {
        let call = FileCall { token: version.into(), ..slot(Slot::RemoveVersion) };
        self.call(context, &[at], call).map(drop)
    }

    fn copy_version(
        &self,
        context: Context<'_>,
        from: Location<'_>,
        version: &[u8],
        to: Location<'_>,
        request: WriteRequest,
        properties: &[Property],
    ) -> Result<Option<Entry>> {
        let call =
            FileCall { token: version.into(), ..writing(Slot::CopyVersion, request, properties) };
        entry_if_any(self.call(context, &[from, to], call)?)
    }

    fn read_metadata(&self, context: Context<'_>, at: Location<'_>) -> Result<Entry> {
        entry(self.call(context, &[at], slot(Slot::ReadMetadata))?)
    }

    fn make_directory_with(
        &self,
        context: Context<'_>,
        at: Location<'_>,
        request: WriteRequest,
        properties: &[Property],
    ) -> Result<()> {
        self.call(context, &[at], writing(Slot::MakeDirectoryWith, request, properties)).map(drop)
    }

    fn finish_directory(
        &self,
        context: Context<'_>,
        at: Location<'_>,
        properties: &[Property],
    ) -> Result<()> {
        let call = FileCall {
            mode: WriteMode::CreateNew as u32,
            flags: PLUGBAY_WRITE_MOVE.into(),
            properties: properties.iter().map(Into::into).collect(),
            ..slot(Slot::FinishDirectory)
        };
        self.call(context, &[at], call).map(drop)
    }

    fn remove_tree(&self, context: Context<'_>, at: Location<'_>) -> Result<()> {
        self.call(context, &[at], slot(Slot::RemoveTree)).map(drop)
    }
}

/// A reader or a writer of the other host's.
pub struct ProxyFile {
    session: Arc<Connection>,
    id: u64,
}

impl ProxyFile {
    /// Opens a file for reading, in a session that needs no `open_filesystem`.
    pub fn open(
        session: &Arc<Connection>,
        context: Context<'_>,
        location: protocol::Location,
    ) -> Result<(Self, Entry)> {
        let id = session.new_id();
        let call = FileCall { file: id, locations: vec![location], ..slot(Slot::OpenReader) };
        let reply = send(session, context, call, &[])?;
        Ok((Self { session: Arc::clone(session), id }, entry(reply)?))
    }

    fn call(&self, context: Context<'_>, call: FileCall, data: &[u8]) -> Result<Reply> {
        send(&self.session, context, FileCall { file: self.id, ..call }, data)
    }
}

impl Drop for ProxyFile {
    fn drop(&mut self) {
        // A writer's abort is over when this returns. If the session has ended, so has the file.
        _ = self.call(Context::default(), slot(Slot::Close), &[]);
    }
}

impl Reader for ProxyFile {
    fn read_at(&self, context: Context<'_>, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let ranges = vec![Range { offset, length: buffer.len().min(MOST_FILE_BYTES) as u64 }];
        let data = self.call(context, FileCall { ranges, ..slot(Slot::Read) }, &[])?.data;
        let target =
            buffer.get_mut(..data.len()).ok_or_else(|| unexpected("more than was read"))?;
        target.copy_from_slice(&data);
        Ok(data.len())
    }

    fn read_ranges(&self, context: Context<'_>, ranges: &mut [(u64, &mut [u8])]) -> Result<()> {
        let mut pieces: Vec<_> = (ranges.iter_mut())
            .flat_map(|(start, buffer)| {
                let offsets = (0..).map(|it| start.saturating_add(it * MOST_FILE_BYTES as u64));
                offsets.zip(buffer.chunks_mut(MOST_FILE_BYTES))
            })
            .collect();
        let mut rest = &mut pieces[..];
        while !rest.is_empty() {
            let mut total = 0;
            let fits = |(_, piece): &&(u64, &mut [u8])| {
                total += piece.len();
                total <= 4 * MOST_FILE_BYTES
            };
            let batch;
            let count = rest.iter().take_while(fits).count();
            (batch, rest) = rest.split_at_mut(count);
            let range = |(offset, piece): &(u64, &mut [u8])| Range {
                offset: *offset,
                length: piece.len() as u64,
            };
            let call =
                FileCall { ranges: batch.iter().map(range).collect(), ..slot(Slot::ReadRanges) };
            let data = self.call(context, call, &[])?.data;
            let mut unread = &data[..];
            for (_, piece) in batch {
                let bytes = unread.split_off(..piece.len());
                piece.copy_from_slice(bytes.ok_or_else(|| unexpected("too little of a range"))?);
            }
        }
        Ok(())
    }
}

impl Writer for ProxyFile {
    fn write(&mut self, context: Context<'_>, data: &[u8]) -> Result<usize> {
        let piece = &data[..data.len().min(MOST_FILE_BYTES)];
        self.call(context, slot(Slot::Write), piece).map(|_| piece.len())
    }

    fn flush(&mut self, context: Context<'_>) -> Result<()> {
        self.call(context, slot(Slot::Flush), &[]).map(drop)
    }

    fn commit(self: Box<Self>, context: Context<'_>) -> Result<()> {
        self.call(context, slot(Slot::Commit), &[]).map(drop)
    }

    fn commit_version(self: Box<Self>, context: Context<'_>) -> Result<Option<Entry>> {
        entry_if_any(self.call(context, slot(Slot::CommitVersion), &[])?)
    }
}
