//! The thread that passes other processes' signals on to this one's queues and event loops. It
//! also stands for its process: when it ends, the kernel marks the semaphores that are still held.

use std::collections::HashMap;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Arc, Mutex, OnceLock, mpsc};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::rand::{GetRandomFlags, getrandom};

use super::presence::List;
use crate::memory::os_error;
use crate::threads::process::PerProcess;
use crate::threads::wait::INTERRUPT_PERIOD;
use crate::threads::{lock, pool};
use crate::timeline::semaphore::{Semaphore, WeakSemaphore};

pub(super) struct Watcher {
    pub address: u64,
    pub presences: Mutex<List>,
    /// Its datagrams are empty, and say only that there is something to look at.
    socket: UnixDatagram,
    awaited: Mutex<Awaited>,
}

#[derive(Default)]
struct Awaited {
    semaphores: HashMap<u64, WeakSemaphore>,
    /// Whether the thread looks again by itself, as it must to find a holder that has ended.
    has_timeout: bool,
}

static WATCHER: PerProcess<(OnceLock<Arc<Watcher>>, Mutex<()>)> = PerProcess::new();

pub(super) fn random() -> Result<u64> {
    let mut bytes = [0; size_of::<u64>()];
    getrandom(&mut bytes, GetRandomFlags::empty()).map_err(os_error)?;
    Ok(u64::from_ne_bytes(bytes))
}

fn socket_address(address: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("hostline-watcher-{address:016x}"))
}

pub(super) extern "C" fn at_exit() {
    Watcher::existing().inspect(|watcher| lock(&watcher.presences).stop_holding());
}

impl Watcher {
    pub fn existing() -> Option<&'static Watcher> {
        WATCHER.existing()?.0.get().map(|watcher| &**watcher)
    }

    pub fn get() -> Result<&'static Watcher> {
        let (watcher, starting) = WATCHER.get();
        let _starting = lock(starting);
        match watcher.get() {
            Some(watcher) => Ok(watcher),
            None => Watcher::start().map(|started| &**watcher.get_or_init(|| started)),
        }
    }

    fn start() -> Result<Arc<Watcher>> {
        let address = random()?;
        let socket = socket_address(address).and_then(|name| UnixDatagram::bind_addr(&name));
        let socket =
            socket.and_then(|it| it.set_nonblocking(true).map(|()| it)).map_err(os_error)?;
        let (sender, started) = mpsc::channel();
        pool::start_thread("hostline-signal", move || match List::of_this_thread() {
            Ok(list) => {
                let (presences, awaited) = (list.into(), Mutex::default());
                let watcher = Arc::new(Watcher { address, presences, socket, awaited });
                _ = sender.send(Ok(watcher.clone()));
                watcher.run();
            }
            Err(error) => _ = sender.send(Err(error)),
        })?;
        // SAFETY: the C library runs the handler at the exit, or before this code is unloaded.
        unsafe { libc::atexit(at_exit) };
        started.recv().ok().context("the thread that shares semaphores has ended")?
    }

    /// Wakes a watcher of any process. It never blocks: one whose queue is full is awake already.
    pub fn wake(&self, address: u64) {
        _ = socket_address(address).and_then(|name| self.socket.send_to_addr(&[], &name));
    }

    /// Follows a semaphore for as long as it has waiters.
    pub fn watch(&self, semaphore: &Semaphore) {
        let mut awaited = lock(&self.awaited);
        awaited.semaphores.entry(semaphore.id()).or_insert_with(|| semaphore.downgrade());
        if !std::mem::replace(&mut awaited.has_timeout, true) {
            self.wake(self.address);
        }
    }

    fn run(&self) {
        let period = INTERRUPT_PERIOD.try_into().expect("it is short");
        let mut has_timeout = false;
        loop {
            let sockets = &mut [PollFd::new(&self.socket, PollFlags::IN)];
            let is_quiet = poll(sockets, has_timeout.then_some(&period)) == Ok(0);
            while self.socket.recv(&mut []).is_ok() {}
            let mut semaphores = std::mem::take(&mut lock(&self.awaited).semaphores);
            semaphores.retain(|_, semaphore| semaphore.upgrade().is_some_and(|it| it.follow()));
            let mut awaited = lock(&self.awaited);
            awaited.semaphores.extend(semaphores);
            // The thread polls for one more period, so a run of waits needs no datagram for each.
            has_timeout = !is_quiet || !awaited.semaphores.is_empty();
            awaited.has_timeout = has_timeout;
        }
    }
}
