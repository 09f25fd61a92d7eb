//! An isolated process as its owner sees it: one child at a time, over one arena.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{self, FlockOperation};

use super::arena::Arena;
use super::connection::{CLOSED, Connection, EXIT_GRACE};
use super::wire::Request;
use crate::threads::{lock, wait};
use crate::{Deadline, require};

const CANNOT_START: &str = "cannot start the isolated process (`ulimit -a` shows the limits)";

/// A child process that runs [`super::serve`] and can be restarted. Dropping this ends the child.
/// Any thread may use it.
pub struct Process {
    /// The arena survives a restart, since captured calls have their staging in it.
    pub(super) arena: Arc<Arena>,
    command: Arc<Mutex<Command>>,
    /// The latest child that started successfully.
    connection: Mutex<Option<Arc<Connection>>>,
    /// That child's id. It is kept outside the lock so that a forked process can read it.
    pid: AtomicU32,
    starting: Mutex<()>,
    is_closed: AtomicBool,
}

impl Process {
    /// Each child will run `command` with the shared file as its standard input. It gets a process
    /// group of its own, so that a terminal's Ctrl-C does not reach it.
    pub fn new(mut command: Command) -> Result<Process> {
        let arena = Arena::new().context(CANNOT_START)?;
        let file = arena.file.try_clone().context(CANNOT_START)?;
        // The child waits for this lock, and learns of the parent's death by getting it. A pipe
        // would be kept open by forked processes, and a parent-death signal would be sent when the
        // spawning thread ends.
        fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive)?;
        command.stdin(file).process_group(0);
        let (connection, pid, starting, is_closed) = Default::default();
        Ok(Process {
            arena,
            command: Arc::new(command.into()),
            connection,
            pid,
            starting,
            is_closed,
        })
    }

    /// Kills the child if there is one, starts another through `spawn`, and returns its answer to
    /// `recipe`, as [`Process::ask`] does. Calls fail until that answer is a success.
    pub fn start(
        &self,
        recipe: &[u8],
        spawn: impl FnOnce(&mut Command) -> io::Result<Child>,
    ) -> Result<Vec<u8>> {
        self.check_open()?;
        let mut turn = None;
        wait::poll(Deadline::NEVER, || {
            turn = self.starting.try_lock().ok();
            Ok(turn.is_some())
        })?;
        if let Some(former) = self.connection() {
            former.end("was killed by a restart");
            // The old child must have stopped writing to the arena before the new one uses it.
            require!(
                former.reap(Duration::ZERO)?,
                Timeout,
                "the isolated process {} has not ended since it was killed; try again later",
                former.pid
            );
        }
        let child = Connection::start(&self.arena, &self.command, spawn).context(CANNOT_START)?;
        let adopt = |answer| {
            let mut connection = lock(&self.connection);
            self.check_open()?;
            self.pid.store(child.pid, SeqCst);
            *connection = Some(child.clone());
            Ok(answer)
        };
        let answer = child.round_trip(&Request { recipe, ..Request::default() });
        answer.and_then(|reply| adopt(reply?)).inspect_err(|_| child.abort())
    }

    pub(super) fn connection(&self) -> Option<Arc<Connection>> {
        (!self.arena.is_inherited()).then(|| lock(&self.connection).clone()).flatten()
    }

    /// The child that takes a new call.
    pub(super) fn open_connection(&self) -> Result<Arc<Connection>> {
        self.check_open()?;
        self.connection().context("the isolated process was never started")
    }

    pub fn id(&self) -> u32 {
        self.pid.load(SeqCst)
    }

    /// The end of a sentence about the process, such as "is running" or "was closed".
    pub fn state(&self) -> String {
        self.connection()
            .map_or("is the parent's".into(), |it| it.ending().unwrap_or("is running").into())
    }

    /// Refuses new calls once it is closed, and in a forked process.
    pub(super) fn check_open(&self) -> Result<()> {
        require!(
            !self.arena.is_inherited(),
            Runtime,
            "the isolated process {} was started before a fork and belongs to the parent; start \
             another here",
            self.id()
        );
        require!(
            !self.is_closed.load(SeqCst),
            Runtime,
            "the isolated process {} {CLOSED}; start another",
            self.id()
        );
        Ok(())
    }

    /// Has the child handle `recipe` now, outside any stream, and waits for the answer. An error of
    /// the child's downcasts to [`super::Thrown`]. If the wait is interrupted, the child goes on.
    pub fn ask(&self, recipe: &[u8]) -> Result<Vec<u8>> {
        Ok(self.open_connection()?.round_trip(&Request { recipe, ..Request::default() })??)
    }

    /// Refuses new calls, gives pending ones until `deadline`, fails the rest and ends the child.
    /// In a forked process it does nothing.
    pub fn close(&self, deadline: Deadline) -> Result<()> {
        self.is_closed.store(true, SeqCst);
        let Some(child) = self.connection() else { return Ok(()) };
        let close = || {
            wait::poll(deadline, || Ok(child.is_drained()))?;
            child.reap(if child.end(CLOSED) { EXIT_GRACE } else { Duration::ZERO }).map(drop)
        };
        close().inspect_err(|_| child.abort())
    }

    /// As [`Process::close`], but it waits for nothing.
    pub fn abort(&self) {
        self.is_closed.store(true, SeqCst);
        self.connection().inspect(|child| child.abort());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.arena.is_inherited() {
            // A thread that the fork left behind may have been holding the connection's locks.
            std::mem::forget(std::mem::take(&mut self.connection));
        }
        self.abort();
    }
}
