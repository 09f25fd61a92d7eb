//! Host functions in the middle of a stream.
//!
//! A [`Call`] is queued on the CPU device or on a GPU as a `Site`, which is the host's side of its
//! arrays. Each time that a stream reaches it, once or on every replay, there is a [`Run`]. The
//! [`Task`] is what the caller sees of those runs. `run_state.rs` has the table of a run's stages,
//! and the order of the locks.

mod arrays;
mod call;
mod feeds;
mod function;
mod hand_over;
mod on_cpu;
mod on_gpu;
mod probe;
mod race;
#[cfg(test)]
mod race_tests;
mod reason;
mod recorded;
mod run;
mod run_state;
mod scratch;
mod site;
mod starvation;
mod state;
mod task;

pub(crate) use arrays::check_results;
pub use arrays::{Views, duplicate};
pub use call::{Call, Mode, OnError, Options, Output, Signature};
pub use function::{Function, Values};
pub(crate) use recorded::Recorded;
pub use run::{Pending, Run};
pub use starvation::{GilHolder, set_gil_witness};
pub(crate) use task::Join;
pub use task::{ReadyCallback, Task};

pub use crate::failure::{Failure, Report};
pub(crate) use crate::settings::LONGEST_STALL;
pub use crate::settings::default_max_stall;
pub use crate::stream::check;
pub use crate::threads::callback::current_run;
