//! The stages of one run, and the transitions between them. [`super::run_state`] has the table.
//!
//! Several threads compete to decide a run's outcome: the function, whoever holds its `Pending`, and
//! the watchdog. Each transition here is one step under one lock, and returns what its caller must
//! do next. This module depends on nothing else, so the model checker can drive it.

use crate::threads::sync::{Mutex, lock};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Queued,
    AwaitingGil,
    Running,
    /// The function has returned, and has left the run to its `Pending`.
    Pending,
    /// One thread has won the right to decide the outcome, and is writing the outputs.
    Claimed,
    Settled {
        succeeded: bool,
    },
}

impl Stage {
    fn is_open(self) -> bool {
        !matches!(self, Stage::Claimed | Stage::Settled { .. })
    }
}

/// Code of the user's that can touch a run's arrays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum User {
    Function,
    Pending,
}

/// What a [`User`] must do as it leaves.
#[derive(Debug, PartialEq, Eq)]
pub enum Leaving<Waiter, Holds> {
    /// Nobody else will decide the outcome, so it has claimed the run. It must fail and end it.
    Claimed,
    /// It must release this waiter with this verdict, and then drop these holds.
    Release(Option<(Waiter, bool)>, Option<Holds>),
}

/// `Waiter` is a stream that waits for the verdict. `Holds` is all that waits for the run's end.
/// Each is handed back exactly once.
pub struct Race<Waiter, Holds>(Mutex<State<Waiter, Holds>>);

struct State<Waiter, Holds> {
    stage: Stage,
    in_function: bool,
    has_pending: bool,
    waiter: Option<Waiter>,
    /// `None` once the run has ended.
    holds: Option<Holds>,
}

impl<Waiter, Holds> Race<Waiter, Holds> {
    pub fn new(waiter: Option<Waiter>, holds: Holds) -> Self {
        let (stage, holds) = (Stage::Queued, Some(holds));
        Race(Mutex::new(State { stage, in_function: false, has_pending: false, waiter, holds }))
    }

    pub fn stage(&self) -> Stage {
        lock(&self.0).stage
    }

    /// Whether the outcome is still to be decided.
    pub fn is_open(&self) -> bool {
        self.stage().is_open()
    }

    pub fn is_used_by(&self, user: User) -> bool {
        let state = lock(&self.0);
        if user == User::Function { state.in_function } else { state.has_pending }
    }

    /// Moves to a stage of the function. Returns false if the outcome is already decided.
    pub fn enter(&self, stage: Stage) -> bool {
        let mut state = lock(&self.0);
        let is_open = state.stage.is_open();
        if is_open {
            (state.stage, state.in_function) = (stage, true);
        }
        is_open
    }

    /// Notes that the function has made a `Pending`.
    pub fn defer(&self) {
        lock(&self.0).has_pending = true;
    }

    /// Exactly one caller wins, and learns the stage before. It alone may write the outputs, and it
    /// must then settle.
    pub fn claim(&self) -> Option<Stage> {
        let mut state = lock(&self.0);
        state.stage.is_open().then(|| std::mem::replace(&mut state.stage, Stage::Claimed))
    }

    /// Publishes the winner's verdict. Returns the waiter, if it has come, for the caller to release.
    ///
    /// A `Pending` can win while the function still runs. The waiter then stays until the function
    /// leaves, so that the stream's next function cannot overlap with this one.
    pub fn settle(&self, succeeded: bool, winner: Option<User>) -> Option<Waiter> {
        let mut state = lock(&self.0);
        state.stage = Stage::Settled { succeeded };
        let must_stay = winner == Some(User::Pending) && state.in_function;
        state.waiter.take_if(|_| !must_stay)
    }

    /// Notes that `user` has let go of the arrays. One that `fails` ends the run whoever else is left.
    pub fn leave(&self, user: User, fails: bool) -> Leaving<Waiter, Holds> {
        let mut state = lock(&self.0);
        *if user == User::Function { &mut state.in_function } else { &mut state.has_pending } =
            false;
        let is_last = !state.in_function && !state.has_pending;
        match state.stage {
            Stage::Settled { succeeded } if !state.in_function => {
                let waiter = state.waiter.take().map(|waiter| (waiter, succeeded));
                return Leaving::Release(waiter, state.holds.take_if(|_| is_last));
            }
            Stage::Settled { .. } | Stage::Claimed => {}
            _ if fails || is_last => {
                state.stage = Stage::Claimed;
                return Leaving::Claimed;
            }
            _ if !state.in_function => state.stage = Stage::Pending,
            _ => {}
        }
        Leaving::Release(None, None)
    }

    /// Ends a settled run without waiting for its users.
    pub fn end(&self) -> Option<Holds> {
        lock(&self.0).holds.take()
    }

    /// Runs a brief `change` of the holds under the lock, unless the run has ended. Its second
    /// argument says whether a waiter is attached.
    pub fn hold<T>(&self, change: impl FnOnce(&mut Holds, bool) -> T) -> Option<T> {
        let state = &mut *lock(&self.0);
        state.holds.as_mut().map(|holds| change(holds, state.waiter.is_some()))
    }

    /// Leaves a waiter for the winner. If the run is already settled, returns it with the verdict.
    pub fn attach(&self, waiter: Waiter) -> Option<(Waiter, bool)> {
        let mut state = lock(&self.0);
        if let Stage::Settled { succeeded } = state.stage {
            return Some((waiter, succeeded));
        }
        state.waiter = Some(waiter);
        None
    }

    /// Takes back a waiter that need not wait any longer.
    pub fn detach(&self) -> Option<Waiter> {
        lock(&self.0).waiter.take()
    }
}
