//! Checks every interleaving of the code under queues and timelines, with loom's primitives in it.

#![allow(dead_code, unused_imports, reason = "the included files have more than the models use")]

#[path = "../../threads/src/counter.rs"]
mod counter;
#[path = "../../threads/src/fifo.rs"]
mod fifo;
#[path = "model/plain.rs"]
mod plain;
#[path = "model/threads.rs"]
mod threads;

use std::ops::Range;

use counter::{Counter, Never, Until};
use fifo::Fifo;
use loom::sync::Arc;
use loom::thread;
use plain::Plain;
use threads::sync::{self, AtomicU64, Ordering};

/// A queue of up to three steps. Each writes its own cell, and counts itself in one that they share.
struct Stream {
    /// An entry is a series of steps, by their numbers.
    steps: Fifo<Range<u64>>,
    issued: AtomicU64,
    counter: Counter<(), Never, Never>,
    written: [Plain; 3],
    count: Plain,
}

impl Stream {
    fn new() -> Arc<Stream> {
        let (issued, written, count) = Default::default();
        Arc::new(Stream { steps: Fifo::new(), issued, counter: Counter::new(0), written, count })
    }

    fn push(&self) -> bool {
        self.push_series(1)
    }

    fn push_series(&self, count: u64) -> bool {
        self.steps.push(|| {
            let first = self.issued.fetch_add(count, Ordering::AcqRel) + 1;
            first..first + count
        })
    }

    fn next(&self) -> Option<u64> {
        let split = |series: &mut Range<u64>| {
            let first = (series.end - series.start > 1).then(|| series.next())??;
            Some(first..first + 1)
        };
        self.steps.next(split).map(|step| step.start)
    }

    /// Returns how many waiters the step has woken.
    fn finish(&self, number: u64) -> usize {
        self.written[number as usize - 1].set(1);
        let mut woken = Vec::new();
        self.counter.finish(number, &mut woken);
        woken.len()
    }

    fn run_step(&self, number: u64) {
        assert_eq!(self.count.get(), number - 1);
        self.count.set(number);
        self.finish(number);
    }

    fn run_if(&self, is_runner: bool) {
        while let Some(number) = is_runner.then(|| self.next()).flatten() {
            self.run_step(number);
        }
    }

    fn check_finished_writes(&self) {
        let finished = self.counter.value() as usize;
        assert!(self.written[..finished].iter().all(|cell| cell.get() == 1));
    }
}

#[test]
fn steps_run_one_at_a_time_and_none_is_stranded() {
    loom::model(|| {
        let stream = Stream::new();
        let pushers = [stream.clone(), stream.clone()]
            .map(|stream| thread::spawn(move || stream.run_if(stream.push())));
        stream.check_finished_writes();
        pushers.into_iter().for_each(|pusher| pusher.join().unwrap());
        assert_eq!(stream.counter.value(), 2);
    });
}

/// Ends the first of a series of `count` steps on another thread, while one more step is pushed.
fn end_first_step_elsewhere(count: u64) {
    loom::model(move || {
        let stream = Stream::new();
        assert!(stream.push_series(count));
        let (first, other) = (stream.next().unwrap(), stream.clone());
        let finisher = thread::spawn(move || {
            other.run_step(first);
            other.run_if(other.steps.resume());
        });
        stream.run_if(stream.push());
        finisher.join().unwrap();
        assert_eq!(stream.counter.value(), count + 1);
    });
}

#[test]
fn a_step_that_ends_on_another_thread_strands_no_later_one() {
    end_first_step_elsewhere(1);
}

#[test]
fn a_series_whose_step_ends_on_another_thread_stays_ahead_of_later_steps() {
    end_first_step_elsewhere(2);
}

#[test]
fn a_callers_own_step_overlaps_no_other_and_strands_none() {
    loom::model(|| {
        let stream = Stream::new();
        let other = stream.clone();
        let pusher = thread::spawn(move || other.run_if(other.push()));
        match stream.steps.begin_if_idle(|| stream.issued.fetch_add(1, Ordering::AcqRel) + 1) {
            Some(number) => {
                stream.run_step(number);
                stream.run_if(stream.steps.resume());
            }
            None => stream.run_if(stream.push()),
        }
        pusher.join().unwrap();
        assert_eq!(stream.counter.value(), 2);
    });
}

#[test]
fn work_that_ends_in_any_order_wakes_its_waiter_once() {
    loom::model(|| {
        let stream = Stream::new();
        let finishers = [(stream.clone(), 1), (stream.clone(), 2)]
            .map(|(stream, number)| thread::spawn(move || stream.finish(number)));
        let is_waiting = stream.counter.watch(2, Until::Reached, || ()).is_ok();
        stream.check_finished_writes();
        let woken: usize = finishers.into_iter().map(|it| it.join().unwrap()).sum();
        assert_eq!((woken, stream.counter.value()), (usize::from(is_waiting), 2));
    });
}
