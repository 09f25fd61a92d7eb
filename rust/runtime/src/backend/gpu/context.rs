//! One GPU's primary context, and all that hostline keeps for it until the process ends.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;

use super::clock::Clock;
use super::doorbell::Poller;
use super::driver::{Attribute, ContextHandle, Driver, Kernel, StreamHandle};
use super::retire::{self, RetireList};
use super::staging::Staging;
use super::stream::Streams;
use super::system::{self, InUse};
use super::watcher::EventWatcher;
use super::whole_gpu;
use crate::threads::lock;
use crate::threads::queue::Queue;
use crate::threads::timeline::wait_for_all;
use crate::{Deadline, fail, require};

static OPEN: OnceLock<Vec<OnceLock<&'static Context>>> = OnceLock::new();

pub struct Context {
    driver: &'static dyn Driver,
    index: usize,
    handle: ContextHandle,
    kernels: HashMap<String, Kernel>,
    poller: OnceLock<Poller>,
    pub(super) streams: Streams,
    /// The allocators' own stream, so that their work neither joins a capture nor waits for a call.
    pub(super) memory_stream: StreamHandle,
    pub(super) watcher: EventWatcher,
    pub(super) staging: Staging,
    pub(super) retired: RetireList,
    pub(super) clock: Mutex<Option<Arc<Clock>>>,
    /// The queue in which waits for the whole GPU take turns.
    synchronizes: Arc<Queue>,
}

impl Context {
    /// Opens a GPU. The first call for it loads the kernels, which waits for all work on that GPU.
    pub fn open(index: usize) -> Result<&'static Context> {
        static OPENING: Mutex<()> = Mutex::new(());
        let (driver, name) = (system::driver()?, system::driver_name());
        let count = driver.gpus().len();
        require!(
            index < count,
            Value,
            "there is no device {name}:{index}; the driver's count of GPUs is {count}, and they \
             are numbered from 0"
        );
        let slot = &OPEN.get_or_init(|| vec![OnceLock::new(); count])[index];
        let _opening = slot.get().is_none().then(|| lock(&OPENING));
        if let Some(context) = slot.get() {
            return Ok(context);
        }
        let handle = driver.open(index)?;
        let _entered = Entered::new(driver, &handle)?.relaxed()?;
        let context: &'static Context = Box::leak(Box::new(Context {
            driver,
            index,
            handle,
            kernels: driver.load_kernels()?,
            poller: OnceLock::new(),
            streams: Streams::new(),
            memory_stream: driver.create_stream(false)?,
            watcher: EventWatcher::default(),
            staging: Staging::new()?,
            retired: RetireList::default(),
            clock: Mutex::default(),
            synchronizes: Queue::new(),
        }));
        whole_gpu::reserve_block(driver, index)?;
        _ = context.poller.set(Poller::new(context)?);
        Ok(slot.get_or_init(|| context))
    }

    pub(crate) fn opened(index: usize) -> Option<&'static Context> {
        OPEN.get()?.get(index)?.get().copied()
    }

    pub(super) fn all_open() -> impl Iterator<Item = &'static Context> {
        OPEN.get().into_iter().flatten().filter_map(|slot| slot.get().copied())
    }

    pub fn index(&self) -> usize {
        self.index
    }

    /// Returns the driver. Most of the driver's methods need this context to be
    /// [entered](Context::enter).
    pub fn driver(&self) -> &'static dyn Driver {
        self.driver
    }

    pub fn handle(&self) -> usize {
        self.handle.get()
    }

    /// Makes the context current on this thread until the result is dropped. Fails after a fork,
    /// and at the exit.
    pub fn enter(&self) -> Result<Entered> {
        Entered::new(self.driver, &self.handle)
    }

    /// Like [`Context::enter`], but it also relaxes this thread's capture mode, so that calls such
    /// as allocations break no capture that is under way.
    pub fn enter_relaxed(&self) -> Result<Entered> {
        self.enter()?.relaxed()
    }

    pub fn kernel(&self, name: &str) -> Result<&Kernel> {
        match self.kernels.get(name) {
            Some(kernel) => Ok(kernel),
            None => fail!(Runtime, "this build has no kernel named {name}"),
        }
    }

    pub fn attribute(&self, attribute: Attribute) -> Result<u64> {
        self.driver.attribute(self.index, attribute)
    }

    /// Gives the other GPUs that this process uses direct access to this one's pool. A library that
    /// is lent memory expects that, if it has enabled peer access.
    pub fn open_pool_to_active_gpus(&self) -> Result<()> {
        let others = (0..self.driver.gpus().len()).filter(|&gpu| gpu != self.index);
        for peer in others.filter(|&gpu| self.driver.is_active(gpu)) {
            let _entered = self.enter_relaxed()?;
            self.driver.open_pool_to(self.index, peer);
        }
        Ok(())
    }

    pub(super) fn poller(&self) -> &Poller {
        self.poller.get().expect("it is made when the context opens")
    }

    /// Waits until the host has acted on all that the GPU has finished. Returns false at the deadline.
    pub(crate) fn catch_up(&'static self, deadline: Deadline) -> Result<bool> {
        self.run_completions();
        super::collect_failures();
        self.poller().catch_up(deadline)
    }

    /// Waits for all streams, other libraries' too. Returns false at the deadline.
    ///
    /// The driver's wait cannot be interrupted, so a worker makes it. Waits take turns, and one
    /// whose caller has timed out is skipped. Otherwise a caller that polls would use up all the
    /// workers.
    pub(crate) fn wait(&'static self, deadline: Deadline) -> Result<bool> {
        system::driver()?;
        let (marks, outcome) = (self.streams.set.unfinished_on_gpu(), Arc::new(Mutex::new(None)));
        let wanted = Arc::downgrade(&outcome);
        let ended = self.synchronizes.submit(false, move |_turn| {
            let Some(outcome) = wanted.upgrade() else { return };
            let synchronize = |_entered| whole_gpu::synchronize(self.driver, self.index);
            let result = self.enter_relaxed().and_then(synchronize);
            retire::reclaim_lent();
            *lock(&outcome) = Some(result);
        });
        ended.wait(deadline)?;
        let is_idle = lock(&outcome).take().transpose()?.is_some();
        Ok(is_idle && self.catch_up(deadline)? && wait_for_all(&marks, deadline)?)
    }
}

/// The GPUs on which hostline has work queued, or a call captured.
fn with_work() -> impl Iterator<Item = &'static Context> {
    Context::all_open()
        .filter(|gpu| gpu.poller().has_calls() || system::is_open() && gpu.has_marks())
}

pub(crate) fn has_work() -> bool {
    with_work().next().is_some()
}

/// For the exit: waits for the GPUs on which hostline has work. The caller's own thread gives up
/// on this one if that takes too long.
pub(crate) fn wait_for_work() {
    for gpu in with_work() {
        match system::is_open() {
            true => _ = gpu.wait(Deadline::NEVER),
            false => _ = gpu.poller().wait_until_quiet(Deadline::NEVER),
        }
    }
}

/// A guard that restores the thread's context and capture mode when it is dropped.
pub struct Entered {
    driver: &'static dyn Driver,
    pushed: bool,
    mode: Option<u32>,
    _in_use: InUse,
    same_thread: PhantomData<*const ()>,
}

impl Entered {
    fn new(driver: &'static dyn Driver, context: &ContextHandle) -> Result<Entered> {
        let _in_use = InUse::new()?;
        let pushed = driver.push_context(context)?;
        Ok(Entered { driver, pushed, mode: None, _in_use, same_thread: PhantomData })
    }

    /// Enters the primary context of a GPU that hostline may not have opened.
    pub(super) fn relaxed_on(driver: &'static dyn Driver, gpu: usize) -> Result<Entered> {
        Entered::new(driver, &driver.open(gpu)?)?.relaxed()
    }

    fn relaxed(mut self) -> Result<Entered> {
        self.mode = Some(self.driver.relax_capture_mode()?);
        Ok(self)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.mode.inspect(|mode| self.driver.restore_capture_mode(*mode));
        if self.pushed {
            self.driver.pop_context();
        }
    }
}
