//! Acting on the host once queued GPU work has ended. A worker polls events while any is pending.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Context, Event};
use crate::Deadline;
use crate::threads::timeline::Timepoint;
use crate::threads::{lock, pool, wait};

const MAX_SPARE_EVENTS: usize = 4096;

type Then = Box<dyn FnOnce(Result<()>) + Send>;
type Watched = VecDeque<(Arc<Event>, Then)>;

#[derive(Default)]
pub(super) struct Completions {
    /// Never locked across a driver call, which could block.
    incoming: Mutex<Incoming>,
    /// By stream, in stream order, so that only the first of each needs a query.
    watched: Mutex<HashMap<u64, Watched>>,
    spare: Mutex<Vec<Event>>,
}

#[derive(Default)]
struct Incoming {
    entries: Vec<(u64, Arc<Event>, Then)>,
    has_watcher: bool,
}

impl Context {
    /// As [`Timepoint::wait`] for this GPU's work. It asks the driver itself, which is quicker than
    /// being told by the watcher.
    pub fn wait_for(&'static self, timepoint: &Timepoint, deadline: Deadline) -> Result<bool> {
        wait::poll(deadline, || {
            if !timepoint.is_reached() {
                self.run_completions();
            }
            Ok(timepoint.is_reached())
        })
    }
}

impl Completions {
    pub fn spare_event(&self, context: &'static Context) -> Result<Event> {
        let spare = lock(&self.spare).pop();
        spare.map_or_else(|| Event::new(context, false), Ok)
    }

    pub fn recycle(&self, event: Event) {
        let mut spare = lock(&self.spare);
        if spare.len() < MAX_SPARE_EVENTS {
            spare.push(event);
        }
    }

    pub fn watch(
        &'static self,
        context: &'static Context,
        stream: u64,
        event: Arc<Event>,
        then: Then,
    ) {
        let mut incoming = lock(&self.incoming);
        incoming.entries.push((stream, event, then));
        if !std::mem::replace(&mut incoming.has_watcher, true) {
            drop(incoming);
            pool::spawn(move || self.watch_until_idle(context));
        }
    }

    /// Runs what is due on this thread, and returns how many ran and how many streams still wait.
    pub fn run_finished(&self, context: &'static Context) -> (usize, usize) {
        // With the driver gone, nothing is known to have ended, and so nothing is let go of.
        let Ok(_in_use) = super::system::InUse::new() else { return (0, 0) };
        let mut due = Vec::new();
        let mut watched = lock(&self.watched);
        let entries = std::mem::take(&mut lock(&self.incoming).entries);
        for (stream, event, then) in entries {
            watched.entry(stream).or_default().push_back((event, then));
        }
        let entered = (!watched.is_empty()).then(|| context.enter_relaxed());
        watched.retain(|_, pending| {
            while let Some(reached) = pending.front().map(|(event, _)| event.is_reached()) {
                if let Ok(false) = reached {
                    return true;
                }
                due.extend(pending.pop_front().map(|entry| (entry, reached.map(drop))));
            }
            false
        });
        let counts = (due.len(), watched.len());
        let _cleanup = (!due.is_empty()).then(|| context.streams.set.begin_cleanup());
        drop((watched, entered));
        for ((event, then), outcome) in due {
            then(outcome);
            if let Some(event) = Arc::into_inner(event) {
                self.recycle(event);
            }
        }
        counts
    }

    pub fn is_idle(&self) -> bool {
        !lock(&self.incoming).has_watcher
    }

    fn watch_until_idle(&self, context: &'static Context) {
        let mut last_progress = Instant::now();
        loop {
            let (ran, waiting) = self.run_finished(context);
            if ran > 0 {
                last_progress = Instant::now();
            } else if waiting == 0 {
                let watched = lock(&self.watched);
                let mut incoming = lock(&self.incoming);
                let is_done = watched.is_empty() && incoming.entries.is_empty();
                incoming.has_watcher = !is_done && super::is_open();
                if !incoming.has_watcher {
                    return;
                }
            }
            let nap = last_progress.elapsed() / 16;
            std::thread::sleep(nap.clamp(Duration::from_micros(50), Duration::from_millis(2)));
        }
    }
}
