//! Why a run failed.

use std::fmt;
use std::time::Duration;

use super::GilHolder;
use crate::Kind;
use crate::backend::gpu::GaveUp;

pub(super) enum Reason {
    Raised(anyhow::Error),
    Slow {
        waited: Duration,
        had_gil: bool,
    },
    Starved(Duration, Option<GilHolder>),
    NoTurn(Duration),
    /// No worker thread was free to take the run from a GPU's poller.
    NoWorker(Duration),
    /// The function returned, but whatever it handed its work to did not finish.
    StillPending(Duration),
    /// A stream's wait for a semaphore timed out.
    NoSignal(Duration),
    /// The run's `Pending` was dropped without an answer.
    Unanswered,
    StillRunning,
    /// The kernel reached its own time limit.
    GpuGaveUp(GaveUp),
    NeverJoined,
    Closed,
    Exiting,
}

impl Reason {
    pub fn kind(&self) -> Kind {
        match self {
            Reason::Raised(_)
            | Reason::Unanswered
            | Reason::NeverJoined
            | Reason::Closed
            | Reason::Exiting => Kind::Callback,
            _ => Kind::CallbackTimeout,
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Reason::Raised(error) => write!(f, "{error:#}"),
            Reason::Slow { waited, had_gil } => write!(
                f,
                "it {} but had not finished after max_stall ({waited:?}), so its result is \
                 discarded; raise max_stall, or find what it waits for",
                if *had_gil { "got the GIL and started" } else { "started" }
            ),
            Reason::Starved(waited, holder) => write!(
                f,
                "it never got the GIL within max_stall ({waited:?}). {} held the GIL, perhaps \
                 while waiting for this stream, as the first launch of a compiled kernel does; \
                 warm such kernels up first, or use hl.Isolated, hl.Native or hl.notify",
                holder.as_ref().map_or("Another thread".into(), |holder| holder.to_string())
            ),
            Reason::NoTurn(waited) => write!(
                f,
                "it never started within max_stall ({waited:?}), because an earlier notify or \
                 join=False function of its stream is still running; shorten that one, or give it \
                 a stream of its own"
            ),
            Reason::NoWorker(waited) => write!(
                f,
                "no thread was free for it within max_stall, {waited:?}; run fewer host functions \
                 at once, or raise the limit on threads (ulimit -u)"
            ),
            Reason::StillPending(waited) => write!(
                f,
                "it returned, but its future, coroutine or completion had not finished after \
                 max_stall ({waited:?}), so its result is discarded; raise max_stall, or find \
                 what should finish it"
            ),
            Reason::NoSignal(waited) => write!(
                f,
                "the semaphore had not reached that value after max_stall ({waited:?}); raise \
                 max_stall, or find what should signal it"
            ),
            Reason::Unanswered => f.write_str(
                "it deferred its run, which was then dropped unfinished; call finish or fail on \
                 the deferred run",
            ),
            Reason::StillRunning => f.write_str(
                "an earlier run of it timed out and is still running, or is still writing its \
                 outputs; raise max_stall, or find what that run waits for",
            ),
            Reason::GpuGaveUp(why) => why.fmt(f),
            Reason::NeverJoined => f.write_str(
                "it was captured with join=False and the capture ended without task.join(); \
                 capture again, and join before the end",
            ),
            Reason::Closed => f.write_str("its task was closed; capture the call again"),
            Reason::Exiting => f.write_str("the process is exiting; synchronize before the exit"),
        }
    }
}

impl fmt::Debug for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Reason {}
