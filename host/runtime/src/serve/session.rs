//! One session: what it holds, and where each of its requests goes.

use std::mem;
use std::sync::{Arc, Weak, mpsc};
use std::thread;

use bytes::Bytes;

use super::backlog::Backlog;
use super::buffers::Buffers;
use super::files::{FileService, answer, reply_to};
use super::payload::Pieces;
use super::plans::Plans;
use super::plugin_files::PluginFiles;
use super::protocol::{self, Body, Description, Reply, Request};
use super::shares::{SharedFiles, Shares};
use super::{Calls, Replier, Role, Server, describe, ops};
use crate::device::{Quota, Quotas};
use crate::devices::Devices;
use crate::eager::Settings;
use crate::plugin::{Offer, OpenUri};
use crate::{Code, Device, Error, Result};

/// How many calls about files a client may have running. A child's are not limited, since one may
/// be waiting for another.
const MOST_FILE_CALLS: usize = 16;
/// A session may have a buffer for each so many bytes of its memory, up to [`MOST_BUFFERS`].
const BYTES_PER_BUFFER: u64 = 1024;
const MOST_BUFFERS: u64 = 1 << 20;
/// And these more, for results that are yet to take a buffer's place, and frees that are on their way.
const SPARE_BUFFERS: u64 = 4096;
/// As much as a program's main thread has, since a plugin may count on that.
pub const STACK: usize = 8 << 20;

/// The fields are dropped in this order, so the device goes after what it holds.
pub(super) struct Session<'a> {
    server: &'a Server,
    quota: Arc<Quota>,
    pieces: Pieces,
    buffers: Buffers,
    plans: Plans,
    backlog: Backlog,
    files: Option<Arc<dyn FileService>>,
    uris: Option<Weak<dyn OpenUri>>,
    device: Option<Device>,
    devices: Devices,
}

fn opened(device: &Option<Device>) -> Result<&Device> {
    let closed = || Error::new(Code::FailedPrecondition, "the session has not opened a device");
    device.as_ref().ok_or_else(closed)
}

/// What a client is told that it may allocate, or 0 for any number.
fn most_buffers(server: &Server) -> u64 {
    match server.role {
        Role::Network { most_memory, .. } => (most_memory.0 / BYTES_PER_BUFFER).min(MOST_BUFFERS),
        Role::Child(_) => 0,
    }
}

impl<'a> Session<'a> {
    pub(super) fn new(server: &'a Server, uris: Option<Weak<dyn OpenUri>>) -> Self {
        let ((host, most_of_a_device), buffers) = match server.role {
            Role::Network { most_memory, .. } => {
                let most = most_buffers(server) + SPARE_BUFFERS;
                (most_memory, Buffers::new(most as usize, false))
            }
            Role::Child(_) => ((u64::MAX, u64::MAX), Buffers::new(usize::MAX, true)),
        };
        let quota = Quota::new(host);
        let quotas = Quotas { host: Arc::clone(&quota), most_of_a_device };
        let devices = Devices::new(Arc::clone(&server.registry), Settings::default(), Some(quotas));
        let (pieces, plans, backlog, files, device) = Default::default();
        Self { server, quota, pieces, buffers, plans, backlog, files, uris, device, devices }
    }

    fn plugin(&self) -> Result<&'a Offer> {
        match &self.server.role {
            Role::Child(offer) => Ok(offer),
            Role::Network { .. } => Err(Error::unimplemented("only a child process answers that")),
        }
    }

    pub(super) fn run(
        mut self,
        calls: &Calls,
        requests: impl Iterator<Item = Request>,
        reply: Replier<'_>,
    ) -> Result<()> {
        let is_limited = self.plugin().is_err();
        let (taken, seats) = mpsc::sync_channel(MOST_FILE_CALLS);
        let seats = parking_lot::Mutex::new(seats);
        thread::scope(|scope| {
            // A call that is still running must not outlast a session that has failed.
            let _end = scopeguard::guard_on_unwind((), |()| calls.end());
            for mut request in requests.take_while(|_| calls.check().is_ok()) {
                let Some(data) = self.prepare(&mut request).inspect_err(|_| calls.end())? else {
                    continue;
                };
                let (call, files) = (request.call, self.files.clone());
                match (request.body, files) {
                    (Some(Body::File(file)), Some(files)) if call != 0 => {
                        let seat = is_limited.then(|| taken.send(()));
                        let seats = &seats;
                        thread::Builder::new().stack_size(STACK).spawn_scoped(
                            scope,
                            move || {
                                answer((calls, call), reply, |stop| files.call(stop, file, data?));
                                seat.inspect(|_| _ = seats.lock().recv());
                            },
                        )?;
                    }
                    (body, _) => {
                        let work = || self.handle(body, data, call != 0);
                        let outcome = calls.during(call, |stop| stop.scope(work));
                        let outcome = outcome.map_err(|error| self.unattributed(error));
                        match call {
                            0 => outcome.map(drop).inspect_err(|_| calls.end())?,
                            _ => reply(reply_to(call, outcome)),
                        }
                    }
                }
            }
            Ok(())
        })
    }

    /// The parent's host puts the plugin's name before each of its errors.
    fn unattributed(&self, error: Error) -> Error {
        let Ok(offer) = self.plugin() else { return error };
        let message = error.message().replace(&format!("plugin {}: ", offer.plugin.name), "");
        error.with_message(message)
    }

    /// Does all but a request's body, and gives its data; or `None` if it is only a piece of that.
    fn prepare(&mut self, request: &mut Request) -> Result<Option<Result<Bytes>>> {
        let data = mem::take(&mut request.data);
        if request.more > 0 {
            self.pieces.add(&self.quota, &data, request.more);
            return Ok(None);
        }
        request.allocate.iter().try_for_each(|it| self.buffers.allocate(it.id, it.size))?;
        for &id in &request.free {
            self.buffers.free(id);
            self.plans.free(id);
        }
        let is_model = matches!(request.body, Some(Body::Weight(_) | Body::Plan(_)));
        Ok(Some(self.pieces.finish(&self.quota, data, is_model && self.plugin().is_err())))
    }

    /// Unless the request `is_call`, a failure is left on what it was to write, if it can be.
    fn handle(&mut self, body: Option<Body>, data: Result<Bytes>, is_call: bool) -> Result<Reply> {
        let (mut reply, device) = (Reply::default(), opened(&self.device));
        if let (Some(work @ (Body::RunOp(_) | Body::Run(_))), Ok(device)) = (&body, &device) {
            self.backlog.make_way(device, matches!(work, Body::Run(_)));
        }
        match body {
            None => data.map(drop)?,
            Some(Body::OpenDevice(name)) => reply.description = Some(self.open_device(&name)?),
            Some(Body::Write(span)) => {
                let written =
                    data.and_then(|it| self.buffers.write(&device?.context(), &span, &it));
                self.settle(written, [span.buffer], is_call)?;
            }
            Some(Body::Read(span)) => reply.data = self.buffers.read(&device?.context(), &span)?,
            Some(Body::RunOp(op)) => {
                let ran = data.and_then(|data| ops::run(device?, &mut self.buffers, &op, data));
                let outputs = op.outputs.iter().map(|output| output.buffer);
                self.settle(ran.map(|defined| reply.tensors = defined), outputs, is_call)?;
            }
            Some(Body::Supports(op)) => ops::supports(device?.target(), &op, data?)?,
            Some(Body::Infer(op)) => {
                let registry = device.map_or(&self.server.registry, Device::registry);
                reply.tensors = ops::infer(registry, &op, data?)?;
            }
            Some(Body::Weight(weight)) => self.plans.add_weight(&self.quota, weight, data)?,
            Some(Body::Plan(plan)) => self.plans.plan((device?, &self.quota), plan, data)?,
            Some(Body::Report(id)) => reply.data = self.plans.report(id)?,
            Some(Body::Run(run)) => reply = self.plans.run(device?, &mut self.buffers, &run)?,
            Some(Body::Synchronize(_)) => device?.synchronize()?,
            Some(Body::FreeMemory(_)) => reply.number = free_memory(device?)?,
            Some(Body::OpenFilesystem(request)) => reply.number = self.open_filesystem(request)?,
            Some(Body::File(_)) => {
                let message = "a call about a file needs a number, and open_filesystem before it";
                return Err(Error::new(Code::FailedPrecondition, message));
            }
            Some(Body::Describe(_)) => reply.description = Some(describe::plugin(self.plugin()?)),
            Some(Body::ListDevices(name)) => {
                let kind = self.plugin()?.kinds.iter().find(|kind| kind.name == name);
                let kind = kind.ok_or_else(|| Error::new(Code::NotFound, "it has no such kind"))?;
                let devices = crate::device::list(kind)?.iter().map(describe::info).collect();
                reply.description = Some(Description { devices, ..Description::default() });
            }
        }
        Ok(reply)
    }

    /// Leaves an error on the buffers that were to be written. It is passed on if a caller waits for
    /// it, or if there is no such buffer.
    fn settle(
        &mut self,
        outcome: Result<()>,
        buffers: impl IntoIterator<Item = u64>,
        is_call: bool,
    ) -> Result<()> {
        let Err(error) = outcome else { return Ok(()) };
        let spoilt = buffers.into_iter().filter(|&id| self.buffers.spoil(id, &error)).count();
        if is_call || spoilt == 0 { Err(error) } else { Ok(()) }
    }

    fn open_device(&mut self, name: &str) -> Result<Description> {
        if self.device.is_some() {
            return Err(Error::new(Code::AlreadyExists, "the session has a device; start another"));
        } else if name.contains("://") && self.plugin().is_err() {
            let message = "a server offers only its own devices, and connects to no address";
            return Err(Error::new(Code::PermissionDenied, message));
        }
        let mut description = describe::device(self.device.insert(self.devices.get(name)?));
        description.devices[0].most_buffers = most_buffers(self.server);
        Ok(description)
    }

    fn open_filesystem(&mut self, request: protocol::Filesystem) -> Result<u64> {
        if self.files.is_some() {
            return Err(Error::new(Code::AlreadyExists, "the session has a filesystem"));
        }
        let (files, capabilities): (Arc<dyn FileService>, _) = match &self.server.role {
            Role::Network { shares, .. } => {
                (Arc::new(SharedFiles::new(shares)), Shares::CAPABILITIES.bits())
            }
            Role::Child(offer) => {
                let scheme = offer.schemes.iter().find(|scheme| scheme.name == request.scheme);
                let scheme =
                    scheme.ok_or_else(|| Error::new(Code::NotFound, "it has no such scheme"))?;
                let (files, capabilities) = PluginFiles::open(scheme, request, self.uris.clone())?;
                (Arc::new(files), capabilities)
            }
        };
        self.files = Some(files);
        Ok(capabilities)
    }
}

/// What the session could still have, if the device says what is free.
fn free_memory(device: &Device) -> Result<u64> {
    let memory = device.memory()?;
    let free = memory.free.ok_or_else(|| Error::unimplemented("the device does not say"))?;
    let limit = device.queue().instance.quota.as_ref().map_or(u64::MAX, |quota| quota.limit);
    Ok(free.saturating_add(memory.cached).min(limit.saturating_sub(memory.in_use)))
}
