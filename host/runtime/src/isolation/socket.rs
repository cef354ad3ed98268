//! Messages between a parent and its child, over a Unix socket. Large data goes in shared memory.
//!
//! A frame is the lengths of a message and of its data, then the message, then the data. A
//! descriptor may come with it. If that is the data, no bytes of the data follow.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use bytes::Bytes;
use memmap2::MmapOptions;
use plugbay_proxy::protocol::{Reply, Request};
use prost::Message;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::{Resource, getrlimit};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Less than this fits in the socket's buffer, and costs less there than a mapping does.
const LEAST_SHARED: usize = 256 << 10;
/// With these, the sender can do nothing more to the memory, even if it goes wild.
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::WRITE);

/// An empty file in memory, which may grow to `size`. Past the limit on files, that would be a signal.
pub(super) fn new_memory(size: usize) -> io::Result<File> {
    if getrlimit(Resource::Fsize).current.is_some_and(|most| most < size as u64) {
        return Err(io::Error::other("`ulimit -f` is too low for shared memory; raise it"));
    }
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    Ok(rustix::fs::memfd_create("plugbay", flags)?.into())
}

fn shared(data: &[u8]) -> io::Result<File> {
    let mut file = new_memory(data.len())?;
    file.write_all(data)?;
    rustix::fs::fcntl_add_seals(&file, SEALS)?;
    Ok(file)
}

fn mapped(memory: OwnedFd, length: u64) -> io::Result<Bytes> {
    let file = File::from(memory);
    if !rustix::fs::fcntl_get_seals(&file)?.contains(SEALS) || file.metadata()?.len() != length {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "shared memory is not sealed"));
    }
    // SAFETY: the seals keep the file from changing.
    Ok(Bytes::from_owner(unsafe { MmapOptions::new().populate().map_copy_read_only(&file)? }))
}

/// One frame is sent on a socket at a time. It raises no SIGPIPE.
fn send_frame(
    socket: &UnixStream,
    [message, data]: [&[u8]; 2],
    descriptor: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let header = [message.len(), data.len()].map(|length| length as u64);
    let inline = if descriptor.is_some() { &[] } else { data };
    let mut parts = [bytemuck::bytes_of(&header), message, inline].map(IoSlice::new);
    let (mut unsent, mut space) =
        (&mut parts[..], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    while !unsent.is_empty() {
        let send = || rustix::net::sendmsg(socket, unsent, &mut control, SendFlags::NOSIGNAL);
        let count = rustix::io::retry_on_intr(send)?;
        IoSlice::advance_slices(&mut unsent, count);
        control.clear();
    }
    Ok(())
}

/// A message, the length of its data, and its descriptor. The end of the stream is an error too.
fn receive_head(mut socket: &UnixStream) -> io::Result<(Bytes, u64, Option<OwnedFd>)> {
    let (mut header, mut space) =
        ([0_u64; 2], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let (bytes, mut control) =
        (bytemuck::bytes_of_mut(&mut header), RecvAncillaryBuffer::new(&mut space));
    let received = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(
            socket,
            &mut [IoSliceMut::new(bytes)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    if received.flags.contains(rustix::net::ReturnFlags::CTRUNC) {
        return Err(io::Error::other("a descriptor was lost, since too many files are open"));
    }
    socket.read_exact(&mut bytes[received.bytes..])?;
    Ok((read_bytes(socket, header[0])?, header[1], descriptor))
}

fn read_bytes(mut socket: &UnixStream, length: u64) -> io::Result<Bytes> {
    let zeros = bytemuck::allocation::try_zeroed_vec::<u8>(length as usize);
    let mut bytes = zeros.map_err(|()| io::Error::from(io::ErrorKind::OutOfMemory))?;
    socket.read_exact(&mut bytes).map(|()| bytes.into())
}

/// Sends a request or a reply, with this as its `data`.
pub(crate) fn send(socket: &UnixStream, message: &impl Message, data: &[u8]) -> io::Result<()> {
    // With no memory or descriptor to spare, the socket carries it.
    let memory = (data.len() >= LEAST_SHARED).then(|| shared(data).ok()).flatten();
    send_frame(socket, [&message.encode_to_vec(), data], memory.as_ref().map(File::as_fd))
}

fn receive<M: Message + Default>(socket: &UnixStream) -> io::Result<(M, Bytes)> {
    let (message, length, memory) = receive_head(socket)?;
    let data = memory.map_or_else(|| read_bytes(socket, length), |it| mapped(it, length))?;
    Ok((M::decode(message)?, data))
}

pub(crate) fn receive_request(socket: &UnixStream) -> io::Result<Request> {
    receive(socket).map(|(request, data)| Request { data, ..request })
}

pub(crate) fn receive_reply(socket: &UnixStream) -> io::Result<Reply> {
    receive(socket).map(|(reply, data)| Reply { data, ..reply })
}

/// Makes what sends replies, from any thread. If the other side is gone, there is nobody to tell.
pub(crate) fn replier(socket: &UnixStream) -> impl Fn(Reply) + Sync {
    let turn = parking_lot::Mutex::new(());
    move |mut reply: Reply| {
        let (data, _turn) = (std::mem::take(&mut reply.data), turn.lock());
        _ = send(socket, &reply, &data);
    }
}

/// Sends one of the messages that are only between a parent and its child.
pub(crate) fn send_json(
    socket: &UnixStream,
    message: &impl Serialize,
    descriptor: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    send_frame(socket, [&serde_json::to_vec(message)?, &[]], descriptor)
}

pub(crate) fn receive_json<T: DeserializeOwned>(
    socket: &UnixStream,
) -> io::Result<(T, Option<OwnedFd>)> {
    let (message, _, descriptor) = receive_head(socket)?;
    Ok((serde_json::from_slice(&message)?, descriptor))
}
