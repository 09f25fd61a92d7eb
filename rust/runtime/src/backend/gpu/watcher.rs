//! Advances the timelines of a GPU's streams.
//!
//! A GPU tells nobody when work ends. So an event is recorded after the work, and becomes a
//! [`Mark`] with a ticket on its stream's timeline. A worker polls the events while any is pending,
//! and a thread that waits polls them too. Whoever finds an event reached drops its ticket.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;

use super::{Context, Event};
use crate::Deadline;
use crate::threads::streams::StreamState;
use crate::threads::timeline::{Ticket, Timepoint};
use crate::threads::wait::{self, LONGEST_SPIN, SPIN};
use crate::threads::{lock, pool};

const MAX_SPARE_EVENTS: usize = 4096;

/// A callback for the end of a mark's work. It gets an error if the GPU's context has died.
type Then = Box<dyn FnOnce(Result<()>) + Send>;

struct Mark {
    event: Arc<Event>,
    /// Runs before the ticket is dropped, so whoever waits for the ticket finds that it has run.
    then: Then,
    ticket: Ticket,
    /// Keeps the timeline in use for this stream's handle, even if no wrapper of it is left.
    stream: Arc<StreamState>,
}

#[derive(Default)]
pub(super) struct EventWatcher {
    /// New marks arrive here, because `watched` is locked across driver calls, which can block.
    incoming: Mutex<Incoming>,
    /// Each stream's marks in order, by its id, so that only the first of each needs a query.
    watched: Mutex<HashMap<u64, VecDeque<Mark>>>,
    spare: Mutex<Vec<Event>>,
}

#[derive(Default)]
struct Incoming {
    marks: Vec<Mark>,
    has_worker: bool,
}

/// Any thread may call these.
impl Context {
    /// Does what [`Timepoint::wait`] does, for this GPU's work. The calling thread polls the events
    /// itself, which is quicker than being woken by the watcher's worker.
    pub fn wait_for(&'static self, timepoint: &Timepoint, deadline: Deadline) -> Result<bool> {
        wait::poll(deadline, || {
            if !timepoint.is_reached() {
                self.run_completions();
            }
            Ok(timepoint.is_reached())
        })
    }

    /// Finishes, on this thread, the marks whose events are reached.
    pub fn run_completions(&'static self) {
        self.finish_reached_marks();
    }

    /// Finishes the marks whose events are reached, and returns whether there were any.
    fn finish_reached_marks(&'static self) -> bool {
        // With the driver gone, nothing is known to have ended, and so nothing is let go of.
        let Ok(_in_use) = super::system::InUse::new() else { return false };
        let reached = self.take_reached_marks();
        let any = !reached.is_empty();
        for (Mark { event, then, ticket, stream: _stream }, outcome) in reached {
            then(outcome);
            if let Some(event) = Arc::into_inner(event) {
                self.recycle(event);
            }
            drop(ticket);
        }
        any
    }

    /// Whether any work that hostline has queued is not known to have ended.
    pub(super) fn has_marks(&self) -> bool {
        lock(&self.watcher.incoming).has_worker
    }

    pub(super) fn spare_event(&'static self) -> Result<Event> {
        let spare = lock(&self.watcher.spare).pop();
        spare.map_or_else(|| Event::new(self, false), Ok)
    }

    pub(super) fn recycle(&self, event: Event) {
        let mut spare = lock(&self.watcher.spare);
        if spare.len() < MAX_SPARE_EVENTS {
            spare.push(event);
        }
    }

    /// Makes a mark of an event that has just been recorded on `stream`.
    pub(super) fn watch(
        &'static self,
        stream: &Arc<StreamState>,
        event: Arc<Event>,
        then: Then,
    ) -> Timepoint {
        let mut incoming = lock(&self.watcher.incoming);
        let ticket = stream.on_gpu.issue();
        let timepoint = ticket.timepoint();
        incoming.marks.push(Mark { event, then, ticket, stream: stream.clone() });
        if !std::mem::replace(&mut incoming.has_worker, true) {
            drop(incoming);
            pool::spawn(|| self.watch_until_idle());
        }
        timepoint
    }

    fn take_reached_marks(&'static self) -> Vec<(Mark, Result<()>)> {
        let (mut watched, mut reached) = (lock(&self.watcher.watched), Vec::new());
        let incoming = std::mem::take(&mut lock(&self.watcher.incoming).marks);
        for mark in incoming {
            watched.entry(mark.stream.id).or_default().push_back(mark);
        }
        let _entered = (!watched.is_empty()).then(|| self.enter_relaxed());
        watched.retain(|_, marks| {
            while let Some(answer) = marks.front().map(|mark| mark.event.is_reached()) {
                // The exit may have closed the driver just now. That error says nothing of the work,
                // and must not fail a call that the exit is about to wait for.
                if answer.as_ref().map_or_else(super::system::says_closed, |is_reached| !is_reached)
                {
                    return true;
                }
                reached.extend(marks.pop_front().map(|mark| (mark, answer.map(drop))));
            }
            false
        });
        reached
    }

    fn watch_until_idle(&'static self) {
        let mut last_progress = Instant::now();
        loop {
            if self.finish_reached_marks() {
                last_progress = Instant::now();
            } else {
                let watched = lock(&self.watcher.watched);
                let mut incoming = lock(&self.watcher.incoming);
                let is_done = watched.is_empty() && incoming.marks.is_empty();
                if is_done || !super::is_open() {
                    incoming.has_worker = false;
                    return;
                }
            }
            std::thread::sleep((last_progress.elapsed() / 16).clamp(SPIN, 2 * LONGEST_SPIN));
        }
    }
}
