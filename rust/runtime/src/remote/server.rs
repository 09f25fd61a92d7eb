//! The child process: a thread for each channel, which hands requests to a [`Handler`].

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Result;
use hostline_layout::cpu::DefaultFloatMode;
use rustix::fs::{self, FlockOperation};
use rustix::io::retry_on_intr;
use rustix::process::{Signal, getpid, kill_process};
use smallvec::SmallVec;

use super::channel::{Channels, End, Side};
use super::pages::{Extent, Pages, shortage};
use super::wire::{Array, Reply, Request, Thrown, write_reply};
use crate::backend::cpu::copy_on_host;
use crate::calls::{check_results, duplicate};
use crate::threads::callback::as_run;
use crate::threads::pool;
use crate::{Buffer, Device, Kind, Layout, Place, View};

/// The handler gets a private copy of an argument up to this size. A larger one is used in place,
/// and made private afterwards if the handler has kept it.
const MAX_COPIED_BYTES: usize = 32 << 10;
/// The parent does not say which slabs it has freed, so a thread unmaps all its unused ones when it
/// has this many. The kernel allows a process about 65,000 mappings, so only the main thread keeps
/// many.
const MAX_MAPPINGS: usize = 1024;
const MAX_MAPPINGS_OF_OTHERS: usize = 32;

/// One request, as the handler sees it.
pub struct Job<'a> {
    /// What to do. Only the handler and its counterpart in the parent know the format.
    pub recipe: &'a [u8],
    /// The bytes of the last [`super::Fed`], or none.
    pub values: &'a [u8],
    /// False for [`super::Process::ask`].
    pub is_run: bool,
    pub is_replay: bool,
    /// The arguments are read-only. If the handler keeps one, its contents never change.
    pub args: &'a [View],
    /// If the handler keeps an output and writes it later, the parent is not affected.
    pub outs: &'a [View],
}

impl Job<'_> {
    /// Checks all results, then writes them to the outputs.
    pub fn deliver(&self, results: &[View]) -> Result<()> {
        check_results(results, self.outs)?;
        results.iter().zip(self.outs).try_for_each(|(result, out)| copy_on_host(result, out, None))
    }
}

pub trait Handler: Send + Sync + 'static {
    /// Returns the bytes of a value, or none. Jobs that overlap in the parent run on different
    /// threads here.
    fn handle(&self, job: &Job) -> Result<Vec<u8>, Thrown>;

    /// Describes for the parent an error that happened before or after `handle`.
    fn explain(&self, error: &anyhow::Error) -> Thrown;
}

struct Server {
    file: OwnedFd,
    channels: Channels,
    handler: Box<dyn Handler>,
}

/// Serves the parent until it closes this process. Jobs that overlap no other run on this thread.
/// If the parent ends, the process is killed.
pub fn serve(file: OwnedFd, handler: impl Handler) -> Result<()> {
    super::signals::follow_parent();
    let channels = Channels::find(&file)?;
    let server = Arc::new(Server { file, channels, handler: Box::new(handler) });
    let (watcher, opener) = (server.clone(), server.clone());
    pool::start_thread("hostline-parent", move || watcher.die_with_parent())?;
    pool::start_thread("hostline-channels", move || opener.open_channels())?;
    server.serve_channel(0)
}

fn die() {
    _ = kill_process(getpid(), Signal::KILL);
}

impl Server {
    fn die_with_parent(&self) {
        _ = retry_on_intr(|| fs::fcntl_lock(&self.file, FlockOperation::LockExclusive));
        die();
    }

    fn open_channels(self: Arc<Self>) {
        for index in (1..).take_while(|&index| self.channels.wait_until_open(index)) {
            let server = self.clone();
            // A channel that nobody serves would hang its caller. Dying makes the call fail
            // instead.
            let serve = move || server.serve_channel(index).unwrap_or_else(|_| die());
            if pool::start_thread("hostline-channel", serve).is_err() {
                self.refuse(index).unwrap_or_else(|_| die());
            }
        }
    }

    /// Fails the one request that a new channel was opened for.
    fn refuse(&self, index: usize) -> Result<()> {
        let mut end = End::new(index, Side::Child)?;
        if end.round_trip(&self.channels)? {
            let error = Kind::Runtime.error(
                "the isolated process cannot start a thread for a call that overlaps another; \
                 raise the limit on threads (ulimit -u), or make fewer calls at once",
            );
            write_reply(&Err(Thrown::plain(&error)), end.compose())?;
            end.abandon(&self.channels);
        }
        Ok(())
    }

    fn serve_channel(&self, index: usize) -> Result<()> {
        let mut end = End::new(index, Side::Child)?;
        let limit = if index == 0 { MAX_MAPPINGS } else { MAX_MAPPINGS_OF_OTHERS };
        let mut mappings = Mappings { file: &self.file, limit, buffers: HashMap::new() };
        let pid = getpid();
        while end.round_trip(&self.channels)? {
            let reply = end.received().and_then(|message| self.answer(message, &mut mappings));
            if getpid() != pid {
                // The handler has forked and this is the new process. Only the original may answer.
                break;
            }
            if let Err(error) = reply.and_then(|reply| write_reply(&reply, end.compose())) {
                write_reply(&Err(self.handler.explain(&error)), end.compose())?;
            }
        }
        Ok(())
    }

    fn answer(&self, message: &[u8], mappings: &mut Mappings) -> Result<Reply> {
        let Request { recipe, values, run, is_replay, arg_count, arrays } = Request::read(message)?;
        let view = |(index, array)| match (mappings.view(array)?, index < arg_count) {
            (out, false) => Ok(out),
            (arg, true) if arg.nbytes() > MAX_COPIED_BYTES => Ok(arg.with_readonly(true)),
            (arg, true) => Ok(duplicate(&arg, None)?.with_readonly(true)),
        };
        let views: SmallVec<[View; 4]> =
            arrays.iter().enumerate().map(view).collect::<Result<_>>()?;
        let (args, outs) = views.split_at(arg_count);
        let job = Job { recipe, values, is_run: run.is_some(), is_replay, args, outs };
        let reply = as_run(run, None, || {
            let _mode = DefaultFloatMode::enter();
            self.handler.handle(&job)
        });
        drop(views);
        mappings.unshare_kept(&arrays)?;
        Ok(reply)
    }
}

/// One thread's mappings of the arena's slabs.
struct Mappings<'a> {
    file: &'a OwnedFd,
    limit: usize,
    buffers: HashMap<Extent, Buffer>,
}

impl Mappings<'_> {
    fn view(&mut self, array: &Array) -> Result<View> {
        let extent = array.extent;
        let buffer = match self.buffers.get(&extent) {
            Some(buffer) => buffer.clone(),
            None => self.map(extent)?,
        };
        View::new(
            buffer,
            array.offset,
            Layout::dense(&array.shape, array.dtype.size())?,
            array.dtype,
        )
    }

    fn map(&mut self, extent: Extent) -> Result<Buffer> {
        if self.buffers.len() >= self.limit {
            self.buffers.retain(|_, buffer| buffer.holders() > 1);
        }
        let (pages, cpu) = (Box::new(Pages::map(self.file, extent)?), Device::cpu().clone());
        // SAFETY: the pages are host memory of that size.
        let buffer =
            unsafe { Buffer::owned(pages.address, extent.nbytes, cpu, Place::Host, pages) };
        self.buffers.insert(extent, buffer.clone());
        Ok(buffer)
    }

    /// The parent is about to reuse the arrays, so one that the handler has kept becomes private.
    fn unshare_kept(&mut self, arrays: &[Array]) -> Result<()> {
        for extent in arrays.iter().map(|array| array.extent) {
            if self.buffers.get(&extent).is_some_and(|buffer| buffer.holders() > 1)
                && let Some(buffer) = self.buffers.remove(&extent)
                && let Some(pages) = buffer.owner().downcast_ref::<Pages>()
            {
                let nbytes = |it: &Array| it.shape.iter().product::<usize>() * it.dtype.size();
                let inside = arrays.iter().filter(|array| array.extent == extent);
                let kept = inside.map(|array| array.offset..array.offset + nbytes(array));
                pages.unshare(kept).map_err(shortage(extent.nbytes))?;
            }
        }
        Ok(())
    }
}
