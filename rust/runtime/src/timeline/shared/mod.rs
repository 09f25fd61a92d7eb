//! Semaphores that several processes share.
//!
//! The value and the failure live in a shareable buffer. Each process keeps its own waiters in a
//! local counter. It brings that counter up to date whenever it uses the semaphore, and whenever
//! another process wakes its watcher thread.

mod page;
mod presence;
mod state;
mod watcher;

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, OnceLock};

use anyhow::Result;

use super::counter::AdvanceError;
use super::failure::SemaphoreFailure;
use super::propagation::Propagation;
use super::semaphore::{Semaphore, WeakSemaphore};
use crate::sharing::Exported;
use crate::threads::lock;
use crate::threads::process::{PerProcess, generation};
use crate::threads::wait::{self, INTERRUPT_PERIOD};
use crate::{Buffer, Deadline, Device, fail, require};
use page::{Page, Slot};
use watcher::Watcher;

/// The shareable semaphores that this process uses, by the id of their page.
static IN_USE: PerProcess<Mutex<HashMap<u64, Vec<WeakSemaphore>>>> = PerProcess::new();
static HOLDS_INHERITED: PerProcess<()> = PerProcess::new();

/// The part of a shareable semaphore that other processes can see.
pub(super) struct Share {
    buffer: Buffer,
    /// The index of this process's slot. A forked child takes its own when it first needs one.
    slot: PerProcess<OnceLock<usize>>,
    born: u32,
}

impl Share {
    fn new(buffer: Buffer) -> Result<Share> {
        require!(
            buffer.nbytes() == size_of::<Page>() && buffer.is_host(),
            Value,
            "the handle is damaged, as it names no semaphore; pass what export() returned"
        );
        Ok(Share { buffer, slot: PerProcess::new(), born: generation() })
    }

    fn page(&self) -> &Page {
        // SAFETY: the buffer is host pages of that size, any bits are valid, and all are atomic.
        unsafe { &*(self.buffer.address() as *const Page) }
    }

    fn slot(&self) -> Option<&Slot> {
        self.page().slots().get(*self.slot.existing()?.get()?)
    }

    /// Returns this process's slot in the page, and takes one if it has none yet.
    fn join(&self, semaphore: &Semaphore) -> Result<&Slot> {
        if let Some(slot) = self.slot() {
            return Ok(slot);
        }
        let (page, watcher) = (self.page(), Watcher::get()?);
        let mut presences = lock(&watcher.presences);
        if let Some(slot) = self.slot() {
            return Ok(slot);
        }
        presences.check_room()?;
        // SAFETY: `drop` removes the entry before the buffer goes.
        let index = page.take_slot(|slot| unsafe { presences.try_add(&slot.presence) })?;
        let slot = &page.slots()[index];
        slot.pid.store(std::process::id(), Relaxed);
        slot.address.store(watcher.address, Release);
        if self.born == generation() || HOLDS_INHERITED.existing().is_some() {
            slot.presence.hold();
        }
        lock(IN_USE.get()).entry(page.id.load(Relaxed)).or_default().push(semaphore.downgrade());
        _ = self.slot.get().set(index);
        Ok(slot)
    }

    /// Returns the value and any failure's message. If a holder has died, it first fails the
    /// semaphore.
    fn read(&self) -> (u64, Option<String>) {
        let page = self.page();
        if let Some(lost) = page.slots().iter().find(|slot| slot.presence.is_lost()) {
            let pid = lost.pid.load(Relaxed);
            self.publish_failure(&format!(
                "the process {pid} that held it was killed, or ended abruptly"
            ));
        }
        let (value, failure) = page.state.read();
        (value, failure.map(|failure| page.message(failure)))
    }

    pub fn advance(&self, value: u64) -> Result<(), AdvanceError<SemaphoreFailure>> {
        if let (_, Some(message)) = self.read() {
            return Err(AdvanceError::Failed(SemaphoreFailure::new(message)));
        }
        self.page().state.advance(value).map_err(AdvanceError::DoesNotRise)?;
        self.wake_others(value);
        Ok(())
    }

    pub fn fail(&self, semaphore: &Semaphore, failure: &SemaphoreFailure, next: &mut Propagation) {
        // Only the message reaches other processes. This one keeps the cause too.
        if self.publish_failure(failure.message()) {
            _ = next.advance_here(semaphore, self.page().state.read().0);
            next.fail_here(semaphore, failure);
        }
        self.pull(semaphore, next);
    }

    /// Tells other processes of a failure, and returns whether it was the first.
    fn publish_failure(&self, message: &str) -> bool {
        let is_first = self.page().state.read().1.is_none() && self.page().fail(message);
        if is_first {
            self.wake_others(u64::MAX);
        }
        is_first
    }

    /// Wakes the threads and the other processes that wait for `value` or less. The caller must
    /// update this process's own counter.
    fn wake_others(&self, value: u64) {
        let (page, own) = (self.page(), self.slot().map(std::ptr::from_ref));
        page.wake_sleepers(value);
        for slot in page.slots().iter().filter(|slot| Some(std::ptr::from_ref(*slot)) != own) {
            if slot.request.take(value) {
                Watcher::existing().inspect(|watcher| watcher.wake(slot.address.load(Acquire)));
            }
        }
    }

    /// Brings this process's counter up to date.
    pub fn pull(&self, semaphore: &Semaphore, next: &mut Propagation) {
        let (counter, (value, failure)) = (semaphore.counter(), self.read());
        if value > counter.value() {
            _ = next.advance_here(semaphore, value);
        }
        if let Some(message) = failure {
            next.fail_here(semaphore, &SemaphoreFailure::new(message));
        }
    }

    /// As [`Share::pull`], for a process that may not have used the semaphore yet.
    pub fn refresh(&self, semaphore: &Semaphore) -> Result<()> {
        self.join(semaphore).map(|_| Propagation::run(|next| self.pull(semaphore, next)))
    }

    /// Asks other processes to wake this one at `value`. Call it after adding a waiter for that
    /// value to the local counter.
    pub fn expect(&self, semaphore: &Semaphore, value: u64) {
        if let (Some(slot), Some(watcher)) = (self.slot(), Watcher::existing()) {
            watcher.watch(semaphore);
            slot.request.ask(value);
            Propagation::run(|next| self.pull(semaphore, next));
        }
    }

    /// Blocks until `is_settled`, which checks for `value`. The signaller wakes this thread directly,
    /// and not through the watcher.
    pub fn wait(
        &self,
        value: u64,
        deadline: Deadline,
        is_settled: impl Fn() -> bool,
    ) -> Result<()> {
        // It yields at every look, since the kernel often gives two such processes one core.
        let spin = Deadline::after(wait::SPIN.min(deadline.remaining()));
        while self.page().is_short_of(value) && !spin.remaining().is_zero() {
            std::thread::yield_now();
        }
        let mut next_check = Deadline::after(INTERRUPT_PERIOD);
        while !is_settled() && !deadline.remaining().is_zero() {
            if next_check.remaining().is_zero() {
                wait::check_interrupt()?;
                next_check = Deadline::after(INTERRUPT_PERIOD);
            }
            self.page().sleep(value, deadline.remaining().min(next_check.remaining()));
        }
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let (Some(slot), Some(watcher)) = (self.slot(), Watcher::existing()) else { return };
        lock(&watcher.presences).remove(&slot.presence);
        let (id, mut in_use) = (self.page().id.load(Relaxed), lock(IN_USE.get()));
        let others = in_use.entry(id).or_default();
        others.retain(WeakSemaphore::is_live);
        if others.is_empty() {
            in_use.remove(&id);
        }
    }
}

impl Device {
    /// A semaphore that other processes of the same user can open. A process holds it until it drops
    /// it or calls `exit`, and any other end of a holder fails it.
    pub fn create_shareable_semaphore(&self, initial_value: u64) -> Result<Semaphore> {
        let share = Share::new(Buffer::shared_pages(size_of::<Page>())?)?;
        share.page().id.store(watcher::random()?, Relaxed);
        _ = share.page().state.advance(initial_value);
        Semaphore::new(self, 0, Some(share)).held()
    }
}

impl Semaphore {
    /// As [`Buffer::export`].
    pub fn export(&self, in_transit: bool) -> Result<Vec<u8>> {
        let Some(share) = self.share() else {
            fail!(Value, "the semaphore is not shareable; create it with shareable=True");
        };
        self.refresh()?;
        share.buffer.export_as(Exported::Semaphore, in_transit)
    }

    /// Opens an exported semaphore, for the CPU device by default. It waits for one of its holders.
    pub fn open(handle: &[u8], device: Option<&Device>) -> Result<Semaphore> {
        let share = Share::new(Buffer::open_as(Exported::Semaphore, handle, None)?)?;
        let known = lock(IN_USE.get()).get(&share.page().id.load(Relaxed)).cloned();
        let mut known = known.iter().flatten().filter_map(WeakSemaphore::upgrade);
        let same = known.find(|it| device.is_none_or(|device| device == it.device()));
        same.unwrap_or_else(|| Semaphore::new(device.unwrap_or(Device::cpu()), 0, Some(share)))
            .held()
    }

    pub fn is_shareable(&self) -> bool {
        self.share().is_some()
    }

    fn held(self) -> Result<Semaphore> {
        self.share().map(|share| share.join(&self).map(|slot| slot.presence.hold())).transpose()?;
        self.refresh().map(|()| self)
    }

    /// Brings the local counter up to date for the watcher, and returns whether waiters remain.
    fn follow(&self) -> bool {
        let Some(share) = self.share() else { return false };
        loop {
            let Some(lowest) = self.counter().lowest_awaited() else { return false };
            share.slot().inspect(|slot| slot.request.ask(lowest));
            Propagation::run(|next| share.pull(self, next));
            if self.counter().value() < lowest && self.counter().failure().is_none() {
                return true;
            }
        }
    }

    /// In a forked child, makes the first use of an inherited semaphore count as opening it. Call it
    /// only if the child will end by `exit` or after [`Semaphore::release_all`].
    pub fn hold_inherited() {
        HOLDS_INHERITED.get();
    }

    /// Ends this process's hold on all its shareable semaphores, as `exit` does. With a `failure` it
    /// fails them first.
    pub fn release_all(failure: Option<&str>) {
        if let Some(message) = failure {
            let all: Vec<_> = lock(IN_USE.get()).values().flatten().cloned().collect();
            all.iter().filter_map(WeakSemaphore::upgrade).for_each(|it| _ = it.fail(message));
        }
        watcher::at_exit();
    }
}
