//! How hostline knows that work is done.
//!
//! A [`Timeline`] numbers pieces of work from 1 up, and has one rising counter. Each piece holds a
//! [`Ticket`], and drops it once it has ended and has let go of all that it used. Tickets may be
//! dropped in any order: the counter rises to a number when that ticket and all earlier ones are
//! gone. A [`Timepoint`] names one value of the counter. A thread can wait for it, and a callback
//! can subscribe to it, which holds no thread.
//!
//! In a forked child, every timepoint of the parent's counts as reached, since its work runs in
//! the parent alone.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use anyhow::Result;

use crate::counter::{Counter, Never, Until, WaiterId};
use crate::process::{PerProcess, generation};
use crate::wait::{self, Deadline, Notifier};
use crate::{lock, push_weak};

type Callback = Box<dyn FnOnce() + Send>;

/// The work of one stream or queue. Any thread may use it.
pub struct Timeline {
    /// The number of the newest ticket.
    issued: AtomicU64,
    counter: Counter<Callback, Never, Never>,
    generation: u32,
}

/// A value of a timeline's counter: the end of one piece of work and of all that came before it.
#[derive(Clone)]
pub struct Timepoint {
    timeline: Arc<Timeline>,
    value: u64,
}

/// Stands for unfinished work. Dropping it finishes that work, and runs the callbacks that are
/// then due on the dropping thread.
#[must_use = "dropping a ticket finishes its work"]
pub struct Ticket(Timepoint);

/// Cancels a callback of [`Timepoint::subscribe`] when dropped.
#[must_use = "dropping a subscription cancels it"]
pub struct Subscription(Option<(Arc<Timeline>, WaiterId)>);

impl Timeline {
    pub fn new() -> Arc<Timeline> {
        let (issued, counter) = (AtomicU64::new(0), Counter::new(0));
        Arc::new(Timeline { issued, counter, generation: generation() })
    }

    /// Adds a piece of work.
    pub fn issue(self: &Arc<Self>) -> Ticket {
        Ticket(self.at(self.add_work(1)))
    }

    /// The end of all the work that has been added so far.
    pub fn latest(self: &Arc<Self>) -> Timepoint {
        self.at(self.issued())
    }

    /// Whether all the work that has been added so far is finished.
    pub fn is_idle(&self) -> bool {
        self.has_reached(self.issued())
    }

    /// How many pieces of work there are from the oldest unfinished one on.
    pub fn backlog(&self) -> u64 {
        // The counter is read first, since it never passes a number that is read later.
        let reached = self.counter.value();
        self.issued() - reached
    }

    /// Adds `count` pieces of work with no tickets, and returns the number of the last. The caller
    /// must [`Timeline::finish`] each.
    pub(crate) fn add_work(&self, count: u64) -> u64 {
        self.issued.fetch_add(count, Ordering::AcqRel) + count
    }

    pub(crate) fn issued(&self) -> u64 {
        self.issued.load(Ordering::Acquire)
    }

    pub(crate) fn at(self: &Arc<Self>, value: u64) -> Timepoint {
        Timepoint { timeline: self.clone(), value }
    }

    pub(crate) fn has_reached(&self, value: u64) -> bool {
        self.counter.value() >= value || self.is_inherited()
    }

    pub(crate) fn finish(&self, number: u64) {
        if !self.is_inherited() {
            let mut due = Vec::new();
            self.counter.finish(number, &mut due);
            due.into_iter().for_each(|callback| callback());
        }
    }

    /// A forked child must not touch the counter's lock, which another thread may have held.
    fn is_inherited(&self) -> bool {
        self.generation != generation()
    }
}

impl Ticket {
    /// A ticket on a timeline of its own, for work that is ordered with no other.
    pub fn alone() -> Ticket {
        Timeline::new().issue()
    }

    pub fn timepoint(&self) -> Timepoint {
        self.0.clone()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.timeline.finish(self.0.value);
    }
}

impl Timepoint {
    /// Returns whether this timepoint is reached, without taking a lock. A thread that sees it
    /// reached also sees all that the work has written.
    pub fn is_reached(&self) -> bool {
        self.timeline.has_reached(self.value)
    }

    /// Returns how many pieces of work must still finish before this timepoint is reached.
    pub fn distance(&self) -> u64 {
        if self.is_reached() { 0 } else { self.timeline.counter.unfinished_up_to(self.value) }
    }

    /// Whether `other` is on the same timeline, and no later than this timepoint.
    pub fn includes(&self, other: &Timepoint) -> bool {
        Arc::ptr_eq(&self.timeline, &other.timeline) && other.value <= self.value
    }

    /// Blocks until it is reached. Returns false at the deadline, and an error if the embedder
    /// interrupts the wait.
    pub fn wait(&self, deadline: Deadline) -> Result<bool> {
        if self.is_reached() || deadline.remaining().is_zero() || self.spin(deadline) {
            return Ok(self.is_reached());
        }
        let notifier = Arc::new(Notifier::default());
        let told = notifier.clone();
        let _subscription = self.subscribe(move || told.notify());
        notifier.sleep(deadline, || self.is_reached())
    }

    /// Spins for as long as work keeps finishing, and returns whether this timepoint was reached.
    /// When work ends in quick succession, the end is likely to come sooner than a wake-up would.
    fn spin(&self, deadline: Deadline) -> bool {
        const PAUSES_A_PIECE: u64 = 4;
        const FAR: u64 = 128;
        let (counter, limit) = (&self.timeline.counter, Deadline::after(wait::LONGEST_SPIN));
        loop {
            let seen = counter.value();
            if seen >= self.value {
                return true;
            }
            // Each look takes the counter's cache line from the thread that does the work. So the
            // looks are rare while much work is left, none of which ends as quickly as this pause.
            let pauses = (self.value - seen - 1).min(FAR) * PAUSES_A_PIECE;
            (0..pauses).for_each(|_| std::hint::spin_loop());
            let time = wait::SPIN.min(deadline.remaining()).min(limit.remaining());
            if time.is_zero() || !wait::spin(time, || counter.value() > seen) {
                return false;
            }
        }
    }

    /// Calls `callback` once this is reached: now, or on the thread that finishes the work. That
    /// thread may be the watchdog or may hold a poller's lock, so the callback must not block.
    pub fn then(&self, callback: impl FnOnce() + Send + 'static) {
        self.subscribe(callback).detach();
    }

    /// As [`Timepoint::then`], but dropping the result cancels the callback.
    pub fn subscribe(&self, callback: impl FnOnce() + Send + 'static) -> Subscription {
        let mut callback = Some(callback);
        let boxed = || Box::new(callback.take().expect("it is taken once")) as Callback;
        let waiter = match self.is_reached() {
            true => None,
            false => self.timeline.counter.watch(self.value, Until::Reached, boxed).ok(),
        };
        callback.into_iter().for_each(|callback| callback());
        Subscription(waiter.map(|waiter| (self.timeline.clone(), waiter)))
    }
}

impl Subscription {
    /// Lets the callback run in any case.
    pub fn detach(mut self) {
        self.0 = None;
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if let Some((timeline, waiter)) = self.0.take().filter(|it| !it.0.is_inherited()) {
            timeline.counter.cancel(waiter);
        }
    }
}

/// Waits until all of `timepoints` are reached, as [`Timepoint::wait`] does for one.
pub fn wait_for_all(timepoints: &[Timepoint], deadline: Deadline) -> Result<bool> {
    timepoints.iter().try_fold(true, |reached, it| Ok(reached && it.wait(deadline)?))
}

/// Calls `callback` once all of `timepoints` are reached, as [`Timepoint::then`] does for one.
pub fn after_all(mut timepoints: Vec<Timepoint>, callback: impl FnOnce() + Send + 'static) {
    match std::iter::from_fn(|| timepoints.pop()).find(|it| !it.is_reached()) {
        Some(next) => next.then(move || after_all(timepoints, callback)),
        None => callback(),
    }
}

/// Timelines that are waited for together. It keeps none of them alive, and is empty in a forked
/// child.
#[derive(Default)]
pub struct TimelineSet(PerProcess<Mutex<Vec<Weak<Timeline>>>>);

impl TimelineSet {
    pub const fn new() -> TimelineSet {
        TimelineSet(PerProcess::new())
    }

    pub fn insert(&self, timeline: &Arc<Timeline>) {
        push_weak(&mut lock(self.0.get()), Arc::downgrade(timeline));
    }

    /// The latest timepoint of each member that has unfinished work. Members that have been dropped
    /// are forgotten here, so they cost the next call nothing.
    pub fn unfinished(&self) -> Vec<Timepoint> {
        let mut unfinished = Vec::new();
        lock(self.0.get()).retain(|member| {
            let Some(timeline) = member.upgrade() else { return false };
            unfinished.extend((!timeline.is_idle()).then(|| timeline.latest()));
            true
        });
        unfinished
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn a_timepoint_waits_for_all_earlier_work_and_calls_back_once() {
        let (timeline, (tell, told)) = (Timeline::new(), channel());
        let (first, second) = (timeline.issue(), timeline.issue());
        let (end, cancelled) = (second.timepoint(), tell.clone());
        end.then(move || tell.send("kept").unwrap());
        drop(end.subscribe(move || cancelled.send("cancelled").unwrap()));
        drop(second);
        assert!(!end.is_reached() && told.try_recv().is_err());
        drop(first);
        assert!(end.is_reached());
        assert_eq!(Vec::from_iter(told), ["kept"]);
    }

    #[test]
    fn the_distance_shrinks_when_work_ends_out_of_order() {
        let timeline = Timeline::new();
        let [first, second, third, fourth] = [(); 4].map(|()| timeline.issue());
        let end = third.timepoint();
        let distances = [fourth, second, third, first].map(|ticket| {
            drop(ticket);
            end.distance()
        });
        assert_eq!(distances, [3, 2, 1, 0]);
    }

    #[test]
    fn a_set_forgets_the_timelines_that_have_gone() {
        let (set, timelines) = (TimelineSet::new(), [(); 100].map(|()| Timeline::new()));
        timelines.iter().for_each(|timeline| set.insert(timeline));
        let _ticket = timelines[7].issue();
        drop(timelines);
        assert_eq!(set.unfinished().len(), 1);
        assert_eq!(lock(set.0.get()).len(), 1);
    }
}
