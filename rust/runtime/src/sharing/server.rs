//! The thread that answers for the shareable buffers that this process has exported or opened.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use rustix::event::epoll;

use super::handle::Name;
use super::socket::{self, Parcel};
use crate::memory::os_error;
use crate::threads::process::at_least_once;
use crate::threads::{lock, pool};

/// The pause after a failure, such as a want of descriptors, that leaves the caller waiting.
const RETRY: Duration = Duration::from_millis(10);

struct Server {
    poller: Option<OwnedFd>,
    offers: BTreeMap<u64, Offer>,
    last_key: u64,
}

struct Offer {
    listener: Arc<UnixListener>,
    parcel: Parcel,
    once: bool,
}

static SERVER: Mutex<Server> =
    Mutex::new(Server { poller: None, offers: BTreeMap::new(), last_key: 0 });

/// Keeps this process answering for a name.
pub(super) struct Registration {
    pub name: Name,
    key: u64,
}

impl Registration {
    pub fn new(name: Name, parcel: Parcel) -> Result<Registration> {
        let offer = Offer { listener: parcel.listener.clone(), parcel, once: false };
        Ok(Registration { name, key: server().add(offer)? })
    }

    /// A new name that keeps the memory until it has been asked once, or the process ends.
    pub fn send_courier(&self) -> Result<Name> {
        let mut server = server();
        let (name, listener) = socket::listen()?;
        let parcel = server.offers[&self.key].parcel.clone();
        server.add(Offer { listener, parcel, once: true }).map(|_| name)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        server().remove(self.key);
    }
}

/// A forked child has no thread to answer with, so it closes its sockets. If it kept them, a name
/// would outlive the holders that answer it.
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
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    // SAFETY: the handlers take a lock that nobody holds across a fork, and close descriptors.
    at_least_once(&IS_WATCHING, || unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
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

    /// Says whether the socket needs a pause before it is tried again.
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
