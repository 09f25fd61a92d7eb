//! Passing a buffer's descriptors over a socket in Linux's abstract namespace, which has no file.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use super::handle::Name;
use crate::memory::os_error;
use crate::threads::wait;
use crate::{Deadline, fail, require};

/// How long to wait for a holder. Its answering thread needs no GIL, so only a holder that is
/// stopped takes this long.
const PATIENCE: Duration = Duration::from_secs(20);
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(2));

/// What a holder sends to a process that opens its buffer.
#[derive(Clone)]
pub(super) struct Parcel {
    pub memory: Arc<OwnedFd>,
    /// The one socket of the buffer's name. All holders share it, so it lasts as long as any does.
    pub listener: Arc<UnixListener>,
    pub description: Vec<u8>,
}

fn address(name: Name) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("hostline-buffer-{name:032x}"))
}

pub(super) fn listen() -> Result<(Name, Arc<UnixListener>)> {
    let bind = || {
        let mut random = [0; size_of::<Name>()];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let name = Name::from_le_bytes(random);
        let listener = UnixListener::bind_addr(&address(name)?)?;
        listener.set_nonblocking(true)?;
        io::Result::Ok((name, Arc::new(listener)))
    };
    bind().map_err(os_error)
}

fn is_same_user(peer: &UnixStream) -> io::Result<bool> {
    Ok(rustix::net::sockopt::socket_peercred(peer)?.uid == rustix::process::geteuid())
}

/// Gives the parcel to one caller, if it is the same user's. It never blocks.
pub(super) fn answer(listener: &UnixListener, parcel: &Parcel) -> io::Result<()> {
    let (caller, _) = listener.accept()?;
    if !is_same_user(&caller)? {
        return Err(ErrorKind::PermissionDenied.into());
    }
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let files = [parcel.memory.as_fd(), parcel.listener.as_fd()];
    control.push(SendAncillaryMessage::ScmRights(&files));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::sendmsg(&caller, &[IoSlice::new(&parcel.description)], &mut control, flags)?;
    Ok(())
}

/// Asks the holders of a name for their parcel. `None` if there are none.
pub(super) fn fetch(name: Name) -> Result<Option<Parcel>> {
    let deadline = Deadline::after(PATIENCE);
    // A holder can go before it has answered, and another may remain.
    for _attempt in 0..8 {
        let holder = match address(name).and_then(|address| UnixStream::connect_addr(&address)) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Ok(None),
            connected => connected.map_err(os_error)?,
        };
        require!(
            is_same_user(&holder).map_err(os_error)?,
            Value,
            "the handle belongs to another user; run both processes as the same one"
        );
        if let Some(parcel) = receive(&holder, deadline)? {
            return Ok(Some(parcel));
        }
    }
    fail!(
        Value,
        "the processes that hold the handle refuse this one; run them all as the same user"
    )
}

/// `None` if the holder has hung up.
fn receive(holder: &UnixStream, deadline: Deadline) -> Result<Option<Parcel>> {
    let (mut space, mut text) = ([MaybeUninit::uninit(); CONTROL_BYTES], [0; 256]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let (mut length, flags) = (0, RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
    let answered = wait::poll(deadline, || {
        match rustix::net::recvmsg(holder, &mut [IoSliceMut::new(&mut text)], &mut control, flags) {
            Ok(message) => length = message.bytes,
            Err(rustix::io::Errno::CONNRESET) => {}
            Err(rustix::io::Errno::AGAIN) => return Ok(false),
            Err(error) => return Err(os_error(error)),
        }
        Ok(true)
    })?;
    require!(
        answered,
        Timeout,
        "no process that holds the handle has answered in {} s; check whether they are stopped, \
         or have too many open files",
        PATIENCE.as_secs()
    );
    if length == 0 {
        return Ok(None);
    }
    // The kernel drops the descriptors that this process has no room for.
    if let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next()
        && let (Some(memory), Some(listener)) = (files.next(), files.next())
    {
        let (memory, listener) = (Arc::new(memory), Arc::new(listener.into()));
        return Ok(Some(Parcel { memory, listener, description: text[..length].to_vec() }));
    }
    Err(os_error(rustix::io::Errno::MFILE))
}
