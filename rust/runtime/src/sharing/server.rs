//! The thread that answers for the shareable buffers that this process has exported or opened.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use rustix::event::epoll;

use super::handle::Name;
use super::socket::{self, Parcel};
use crate::Deadline;
use crate::memory::os_error;
use crate::threads::{lock, pool, wait, watch_forks};

/// How long to pause after failing to accept a caller, as when no file descriptor is free.
const RETRY: Duration = Duration::from_millis(10);

struct Server {
    poller: Option<OwnedFd>,
    offers: BTreeMap<u64, Offer>,
    last_key: u64,
}

/// A socket that this process answers, and what it sends to callers.
struct Offer {
    listener: Arc<UnixListener>,
    parcel: Parcel,
    /// Whether it is a courier, which answers only once.
    once: bool,
}

static SERVER: Mutex<Server> =
    Mutex::new(Server { poller: None, offers: BTreeMap::new(), last_key: 0 });

/// While this lives, the process answers the socket of a buffer's name.
pub(super) struct Publication {
    pub name: Name,
    key: u64,
}

impl Publication {
    pub fn new(name: Name, parcel: Parcel) -> Result<Publication> {
        let offer = Offer { listener: parcel.listener.clone(), parcel, once: false };
        Ok(Publication { name, key: server().add(offer)? })
    }

    /// Starts a courier for this buffer, and returns its name.
    pub fn send_courier(&self) -> Result<Name> {
        let mut server = server();
        let (name, listener) = socket::listen()?;
        let parcel = server.offers[&self.key].parcel.clone();
        server.add(Offer { listener, parcel, once: true }).map(|_| name)
    }
}

impl Drop for Publication {
    fn drop(&mut self) {
        server().remove(self.key);
    }
}

/// Waits until every handle that this process has in transit has been opened, or until `deadline`.
/// Call it before exiting, since couriers end with their process.
pub fn wait_for_couriers(deadline: Deadline) -> Result<()> {
    wait::poll(deadline, || Ok(!server().offers.values().any(|offer| offer.once))).map(drop)
}

/// Locks the server.
///
/// A forked child has no thread to answer with, so it closes the sockets that it inherits. If it
/// kept them, callers could connect to a socket that nobody answers.
fn server() -> MutexGuard<'static, Server> {
    thread_local!(static HELD: RefCell<Option<MutexGuard<'static, Server>>> = const { RefCell::new(None) });
    extern "C" fn before_fork() {
        HELD.set(HELD.take().or_else(|| Some(lock(&SERVER))));
    }
    extern "C" fn in_parent() {
        HELD.take();
    }
    extern "C" fn in_child() {
        if let Some(mut server) = HELD.take() {
            server.poller = None;
            server.offers.clear();
        }
    }
    // SAFETY: the handlers take a lock that nobody holds across a fork, and close descriptors.
    unsafe { watch_forks!(Some(before_fork), Some(in_parent), Some(in_child)) };
    lock(&SERVER)
}

impl Server {
    fn add(&mut self, offer: Offer) -> Result<u64> {
        let poller = match self.poller.take() {
            Some(poller) => poller,
            None => start()?,
        };
        self.last_key += 1;
        let key = epoll::EventData::new_u64(self.last_key);
        epoll::add(self.poller.insert(poller), &offer.listener, key, epoll::EventFlags::IN)
            .map_err(os_error)?;
        self.offers.insert(self.last_key, offer);
        Ok(self.last_key)
    }

    fn remove(&mut self, key: u64) {
        if let (Some(offer), Some(poller)) = (self.offers.remove(&key), &self.poller) {
            // Closing is not enough while other processes have the socket.
            _ = epoll::delete(poller, &offer.listener);
        }
    }

    /// Answers one caller. Returns true if that failed, so that the next try should wait.
    fn answer(&mut self, key: u64) -> bool {
        let Some(offer) = self.offers.get(&key) else { return false };
        let outcome = socket::answer(&offer.listener, &offer.parcel);
        if outcome.is_ok() && offer.once {
            self.remove(key);
        }
        // Another holder may have taken the caller.
        outcome.is_err_and(|error| error.kind() != ErrorKind::WouldBlock)
    }
}

fn start() -> Result<OwnedFd> {
    let poller = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(os_error)?;
    let watched = poller.try_clone().map_err(os_error)?;
    let started = pool::start_thread("hostline-share", move || {
        let mut events = Vec::with_capacity(16);
        loop {
            _ = epoll::wait(&watched, rustix::buffer::spare_capacity(&mut events), None);
            if events.drain(..).filter(|event| server().answer(event.data.u64())).count() > 0 {
                std::thread::sleep(RETRY);
            }
        }
    });
    started.map(|()| poller)
}
