//! One child process, and the parent's ends of the channels to it.

use std::io;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use super::arena::Arena;
use super::channel::{Channels, End, MAX_CHANNELS, Side};
use super::wire::{Reply, Request, read_reply};
use crate::threads::process::PerProcess;
use crate::threads::{lock, pool, push_weak, wait};
use crate::{Deadline, Kind};

/// How long a child has to exit by itself before it is killed.
pub(super) const EXIT_GRACE: Duration = Duration::from_secs(2);
pub(super) const CLOSED: &str = "was closed";

static ALL: PerProcess<Mutex<Vec<Weak<Connection>>>> = PerProcess::new();

pub(super) struct Connection {
    pub pid: u32,
    arena: Arc<Arena>,
    /// Calls that are queued or running, which closing waits for.
    pending: AtomicUsize,
    channels: Channels,
    ends: Mutex<Ends>,
    /// How the connection ended, as in "was closed". It is set with `ends` locked.
    ending: OnceLock<String>,
    /// It is `None` once the child is reaped, since another process may then have its id.
    child: Mutex<Option<Child>>,
    /// The command holds a descriptor of the file. Closing any such descriptor releases the file's
    /// lock, and the child would take that for the parent's death.
    _command: Arc<Mutex<Command>>,
}

struct Ends {
    /// The idle channels, by falling index. Calls take the last, so those that do not overlap all
    /// run on the child's main thread.
    free: Vec<End>,
    in_use: usize,
}

/// Counts a call as pending until it is dropped.
pub(super) struct PendingCall(pub Arc<Connection>);

impl PendingCall {
    pub fn new(connection: Arc<Connection>) -> PendingCall {
        connection.pending.fetch_add(1, Ordering::SeqCst);
        PendingCall(connection)
    }
}

impl Drop for PendingCall {
    fn drop(&mut self) {
        self.0.pending.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Ends every child of this process, without waiting for their calls.
pub fn close_all() {
    let all: Vec<_> = lock(ALL.get()).iter().filter_map(Weak::upgrade).collect();
    all.iter().filter(|child| !child.end(CLOSED)).for_each(|child| child.kill());
    let deadline = Deadline::after(EXIT_GRACE);
    all.iter().for_each(|child| _ = child.reap(deadline.remaining()));
}

impl Connection {
    /// Starts a child, and does not wait for it to be ready. No other child may be using the arena.
    pub fn start(
        arena: &Arc<Arena>,
        command: &Arc<Mutex<Command>>,
        spawn: impl FnOnce(&mut Command) -> io::Result<Child>,
    ) -> Result<Arc<Connection>> {
        let channels = Channels::create(arena)?;
        let first = End::new(channels.open().expect("none is open"), Side::Parent)?;
        let spawned = spawn(&mut lock(command));
        let child = spawned.with_context(|| lock(command).get_program().display().to_string())?;
        arena.reopen();
        let connection = Arc::new(Connection {
            pid: child.id(),
            arena: arena.clone(),
            pending: AtomicUsize::new(0),
            channels,
            ends: Mutex::new(Ends { free: vec![first], in_use: 0 }),
            ending: OnceLock::new(),
            child: Mutex::new(Some(child)),
            _command: command.clone(),
        });
        let watched = connection.clone();
        if let Err(error) = pool::start_thread("hostline-child", move || watched.watch()) {
            connection.kill();
            connection.watch();
            return Err(error);
        }
        push_weak(&mut lock(ALL.get()), Arc::downgrade(&connection));
        Ok(connection)
    }

    /// Sleeps until the child has ended, then fails its calls.
    fn watch(&self) {
        let pid = Pid::from_raw(self.pid as i32).expect("a child's id is not 0");
        _ = retry_on_intr(|| {
            waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)
        });
        let mut child = lock(&self.child);
        match child.take().and_then(|mut child| child.wait().ok()) {
            Some(status) => self.end(&format!("has died, with {status}")),
            None => self.end("has died"),
        };
    }

    /// How the connection ended, as in "was closed". It is `None` while the child takes calls.
    pub fn ending(&self) -> Option<&str> {
        self.ending.get().map(String::as_str)
    }

    pub fn is_drained(&self) -> bool {
        self.pending.load(Ordering::SeqCst) == 0 || self.ending().is_some()
    }

    /// Closes the channels, which tells the child to exit. Returns false if a call was running.
    pub fn end(&self, ending: &str) -> bool {
        let ends = lock(&self.ends);
        if self.ending.set(ending.into()).is_err() {
            return true;
        }
        self.channels.close();
        let was_idle = ends.in_use == 0;
        drop(ends);
        self.arena.close();
        was_idle
    }

    /// Ends the child without waiting. A busy child is killed now, and an idle one has
    /// [`EXIT_GRACE`] to exit.
    pub fn abort(self: &Arc<Self>) {
        if !self.end(CLOSED) {
            self.kill();
        } else if lock(&self.child).is_some() {
            let connection = self.clone();
            pool::spawn(move || _ = connection.reap(EXIT_GRACE));
        }
    }

    fn kill(&self) {
        _ = lock(&self.child).as_mut().map(Child::kill);
    }

    /// Waits for the child's exit, and kills it after `grace`. Returns whether it has ended.
    pub fn reap(&self, grace: Duration) -> Result<bool> {
        let wait = |time| wait::poll(Deadline::after(time), || Ok(lock(&self.child).is_none()));
        let exited = wait(grace);
        self.kill();
        exited.and_then(|_| wait(EXIT_GRACE))
    }

    fn loss(&self) -> anyhow::Error {
        let ending = self.ending().unwrap_or("has ended");
        let remedy = if ending == CLOSED { "start another" } else { "call again after hl.restart" };
        Kind::Runtime.error(format_args!("the isolated process {} {ending}; {remedy}", self.pid))
    }

    fn take_end(&self) -> Result<End> {
        let mut ends = lock(&self.ends);
        if self.ending().is_some() {
            return Err(self.loss());
        }
        let open = || {
            let index = self.channels.open().with_context(|| {
                format!(
                    "{MAX_CHANNELS} calls are running in the isolated process; wait for one of \
                     them to finish"
                )
            })?;
            End::new(index, Side::Parent)
        };
        ends.free.pop().map_or_else(open, Ok).inspect(|_| ends.in_use += 1)
    }

    fn put_back(&self, mut end: End) {
        end.clear();
        let mut ends = lock(&self.ends);
        ends.in_use -= 1;
        if !self.channels.is_abandoned(end.index) {
            let place = ends.free.partition_point(|other| other.index > end.index);
            ends.free.insert(place, end);
        }
    }

    /// Sends a request and waits for its reply. On return the child no longer uses the request's
    /// arrays, unless it is ending or Ctrl-C interrupted the wait. Workers are never interrupted.
    pub fn round_trip(self: &Arc<Self>, request: &Request) -> Result<Reply> {
        let (_pending, mut end) = (PendingCall::new(self.clone()), self.take_end()?);
        let reply = match request.write(end.compose()).map(|()| end.round_trip(&self.channels)) {
            Err(too_large) => Err(too_large),
            Ok(Ok(true)) => end.received().and_then(read_reply),
            Ok(Ok(false)) => return Err(self.loss()),
            Ok(Err(interruption)) => {
                let connection = self.clone();
                pool::spawn(move || {
                    if end.round_trip(&connection.channels).is_ok_and(|answered| answered) {
                        connection.put_back(end);
                    }
                });
                return Err(interruption);
            }
        };
        self.put_back(end);
        reply
    }
}
