//! Checks the interleavings of overlapping replays of one call, which take turns at its staging.
//! Threads do with `turn` and `lost_up_to` what `doorbell.cu` does.

#[path = "model/plain.rs"]
mod plain;

use loom::sync::Arc;
use loom::sync::atomic::AtomicU64;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use loom::thread;
use plain::Plain;

const ARRIVAL: u64 = 1 << 16;

#[derive(Default)]
struct State {
    turn: AtomicU64,
    lost_up_to: AtomicU64,
    /// The number of the last run that used it.
    staging: Plain,
}

impl State {
    /// A wait that is not over at the first look has reached its limit.
    fn await_turn(&self, number: u64) -> bool {
        let turn = self.turn.fetch_add(0, Acquire);
        if turn / ARRIVAL - turn % ARRIVAL < number - 1 {
            self.lost_up_to.fetch_max(number, Relaxed);
        }
        self.lost_up_to.load(Relaxed) < number
    }

    /// Returns its number, and whether it had its turn. A skipped run only takes a number.
    fn replay(&self, is_skipped: bool) -> (u64, bool) {
        let turn = self.turn.fetch_add(ARRIVAL + 1, Acquire);
        let number = turn / ARRIVAL + 1;
        let has_turn = turn.is_multiple_of(ARRIVAL) || self.await_turn(number);
        if has_turn && !is_skipped {
            assert!(self.staging.get() < number);
            self.staging.set(number);
        }
        self.turn.fetch_sub(1, Release);
        (number, has_turn)
    }
}

/// Loom itself fails two runs that use the staging at once.
fn overlap(skips: [bool; 3]) {
    let mut model = loom::model::Builder::new();
    // Enough to stop each of the three runs in its middle. With no bound it takes minutes.
    model.preemption_bound = Some(3);
    model.check(move || {
        let state = Arc::new(State::default());
        let others = [1, 2].map(|index| {
            let state = state.clone();
            thread::spawn(move || state.replay(skips[index]))
        });
        let own = state.replay(skips[0]);
        let [second, third] = others.map(|other| other.join().unwrap());
        let mut runs = [own, second, third];
        runs.sort();
        assert_eq!((runs.map(|run| run.0), runs[0].1), ([1, 2, 3], true));
        assert_eq!(state.replay(false), (4, true));
    });
}

#[test]
fn a_run_that_gives_up_lets_no_other_take_a_turn_early() {
    overlap([false; 3]);
}

#[test]
fn a_skipped_run_passes_its_turn_on() {
    overlap([false, true, false]);
}
