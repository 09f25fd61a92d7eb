//! Checks every interleaving of the semaphore's own code, with loom's primitives under it.

#![allow(dead_code, unused_imports, reason = "the included files have more than the models use")]

#[path = "../src/timeline/countdown.rs"]
mod countdown;
#[path = "../../threads/src/counter.rs"]
mod counter;
#[path = "model/plain.rs"]
mod plain;
#[path = "../src/timeline/shared/state.rs"]
mod state;
#[path = "model/threads.rs"]
mod threads;

use countdown::Countdown;
use counter::{AdvanceError, Promise, Until, WaitEnd};
use loom::sync::Arc;
use loom::thread;
use plain::Plain;
use state::{Request, State};
use threads::sync;

#[derive(Clone, Debug, PartialEq)]
struct Unconditional(bool);

impl Promise for Unconditional {
    fn is_unconditional(&self) -> bool {
        self.0
    }
}

/// A waiter is the value that it waits for, and a failure is a message.
type Counter = counter::Counter<u64, Unconditional, &'static str>;

/// Runs `body` on another thread, and returns the waiters that it was handed.
fn wake(
    counter: &Arc<Counter>,
    body: impl FnOnce(&Counter, &mut Vec<u64>) + 'static,
) -> thread::JoinHandle<Vec<u64>> {
    let counter = counter.clone();
    thread::spawn(move || {
        let mut woken = Vec::new();
        body(&counter, &mut woken);
        woken
    })
}

#[test]
fn whoever_sees_a_value_sees_the_work_before_its_signal() {
    loom::model(|| {
        let (counter, data) = (Arc::new(Counter::new(0)), Arc::new(Plain::default()));
        let written = data.clone();
        let signal = wake(&counter, move |counter, woken| {
            written.set(7);
            counter.advance(u64::MAX, woken).unwrap();
        });
        while counter.value() != u64::MAX {
            thread::yield_now();
        }
        assert_eq!(data.get(), 7);
        signal.join().unwrap();
    });
}

#[test]
fn a_waiter_is_woken_once_and_never_early() {
    loom::model(|| {
        let counter = Arc::new(Counter::new(0));
        let low = wake(&counter, |counter, woken| _ = counter.advance(1, woken));
        let high = wake(&counter, |counter, woken| counter.advance(2, woken).unwrap());
        let watched = counter.watch(2, Until::Reached, || 2);
        assert_eq!(low.join().unwrap(), []);
        match watched {
            Ok(_) => assert_eq!(high.join().unwrap(), [2]),
            Err(end) => assert_eq!((end, high.join().unwrap()), (WaitEnd::Reached, vec![])),
        }
        assert_eq!(counter.value(), 2);
    });
}

#[test]
fn a_signal_a_failure_and_a_cancellation_share_out_one_waiter() {
    loom::model(|| {
        let counter = Arc::new(Counter::new(0));
        let id = counter.watch(1, Until::Reached, || 1).unwrap();
        let signal = wake(&counter, |counter, woken| _ = counter.advance(1, woken));
        let failure = wake(&counter, |counter, woken| counter.fail("failed", woken));
        let cancelled = Vec::from_iter(counter.cancel(id));
        let (signalled, failed) = (signal.join().unwrap(), failure.join().unwrap());
        assert!(failed.is_empty() || counter.value() == 0, "a failure freezes the value");
        assert_eq!([signalled, failed, cancelled].concat(), [1]);
    });
}

#[test]
fn everyone_sees_the_same_first_failure() {
    loom::model(|| {
        let counter = Arc::new(Counter::new(0));
        let other = wake(&counter, |counter, woken| counter.fail("one", woken));
        let early = counter.failure();
        counter.fail("two", &mut Vec::new());
        let first = counter.failure().unwrap();
        other.join().unwrap();
        assert!(early.is_none_or(|early| early == first));
        assert_eq!(counter.advance(1, &mut Vec::new()), Err(AdvanceError::Failed(first)));
    });
}

#[test]
fn a_promise_wakes_only_those_it_can_stand_for_and_goes_with_its_signal() {
    for (unconditional, awaited, until, is_enough) in [
        (true, 1, Until::Promised, true),
        (false, 2, Until::Promised, true),
        (false, 1, Until::Promised, false),
        (true, 3, Until::Promised, false),
        (true, 2, Until::Reached, false),
    ] {
        loom::model(move || {
            let counter = Arc::new(Counter::new(0));
            let issue = wake(&counter, move |counter, woken| {
                counter.promise(2, Unconditional(unconditional), woken)
            });
            let told = counter.watch(awaited, until, || awaited).err();
            assert!(told.iter().all(|end| *end == WaitEnd::Promised(Unconditional(unconditional))));
            assert_eq!(told.iter().count() + issue.join().unwrap().len(), is_enough.into());
        });
    }
    loom::model(|| {
        let counter = Arc::new(Counter::new(0));
        let issue = wake(&counter, |counter, woken| counter.promise(1, Unconditional(true), woken));
        counter.advance(1, &mut Vec::new()).unwrap();
        issue.join().unwrap();
        assert_eq!(counter.promise_for(0), None);
    });
}

#[test]
fn an_operation_is_let_go_once_after_all_its_waits_or_at_the_first_failure() {
    for second_fails in [false, true] {
        loom::model(move || {
            let (countdown, data) = (Arc::new(Countdown::new(0, 2)), Arc::new(Plain::default()));
            let (other, written) = (countdown.clone(), data.clone());
            let first = thread::spawn(move || {
                written.set(7);
                other.pass(false, |told| *told += 1)
            });
            let second = countdown.pass(second_fails, |told| *told += 1);
            if second.is_some() && !second_fails {
                assert_eq!(data.get(), 7);
            }
            match (first.join().unwrap(), second) {
                (None, Some(_)) if second_fails => {}
                (first, second) => assert_eq!((first.xor(second), second_fails), (Some(2), false)),
            }
        });
    }
}

#[test]
fn another_process_sees_the_work_before_a_signal_and_the_signal_before_a_failure() {
    loom::model(|| {
        let (state, data) = (Arc::new(State::default()), Arc::new(Plain::default()));
        let (other, written) = (state.clone(), data.clone());
        let producer = thread::spawn(move || {
            written.set(7);
            other.advance(1).unwrap();
            assert!(other.fail(5));
        });
        match state.read() {
            (0, failure) => assert_eq!(failure, None),
            _ => assert_eq!(data.get(), 7),
        }
        producer.join().unwrap();
    });
}

#[test]
fn of_two_processes_one_gives_a_value_and_one_the_failure() {
    loom::model(|| {
        let state = Arc::new(State::default());
        let other = state.clone();
        let theirs = thread::spawn(move || (other.advance(1).is_ok(), other.fail(5)));
        let (ours, theirs) = ((state.advance(1).is_ok(), state.fail(6)), theirs.join().unwrap());
        assert_eq!(ours, (!theirs.0, !theirs.1));
        assert_eq!(state.read(), (1, Some(if ours.1 { 6 } else { 5 })));
    });
}

#[test]
fn a_sleeper_in_another_process_sees_the_change_or_is_woken() {
    for fails in [false, true] {
        loom::model(move || {
            let shared = Arc::new((State::default(), Request::default()));
            let (changer, other) = (shared.clone(), shared.clone());
            let woken = thread::spawn(move || {
                let (state, request) = &*changer;
                assert!(if fails { state.fail(5) } else { state.advance(2).is_ok() });
                request.take(if fails { u64::MAX } else { 2 })
            });
            let later = thread::spawn(move || other.1.ask(3));
            shared.1.ask(2);
            let seen = shared.0.read() != (0, None);
            assert!(woken.join().unwrap() || seen);
            later.join().unwrap();
        });
    }
}
