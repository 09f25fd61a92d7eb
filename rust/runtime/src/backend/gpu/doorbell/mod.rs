//! How a GPU's stream reaches the host. The GPU's side is `cpp/kernels/doorbell.cu`.
//!
//! A *call* is queued or captured once. A *run* is one passage of a stream through it, so a call in
//! a graph has a run for each replay. The GPU numbers the runs. A replay therefore needs no
//! patching, and a run that the GPU skips or gives up on cannot put the two sides out of step.
//!
//! # What the two sides share
//!
//! | Name | Memory | One for each | Holds |
//! |---|---|---|---|
//! | Board | Pinned | GPU | A queue of *rings*. The host watches its next slot, and no other word |
//! | Serials | Device | GPU | The counter that gives each ring its *serial* number, and so its slot |
//! | Mailbox | Pinned | Call | The host's reply and the gate, then the *staging*: copies of the arrays |
//! | State | Device | Call | Whose turn it is, and what one launch of a run tells the next |
//!
//! # One run
//!
//! The names in capitals are the kernel's *phases*. Each launch is told which of them to perform.
//!
//! | Phase | The GPU | The host |
//! |---|---|---|
//! | `BEGIN` | Takes a number, waits for earlier runs to end, and reads `when` | |
//! | `AWAIT_STAGING` | Waits for the previous reply, if that run did not | Has copied that run's arguments |
//! | `SEND` | Writes the arguments to the staging, and rings | Takes the ring: [`Handler::arrived`] |
//! | `AWAIT_SNAPSHOT` | Waits for any reply | Copies the call's host arrays, and confirms that |
//! | `JOIN` | Rings again if there is no answer yet | Takes the ring: [`Handler::joining`] |
//! | `AWAIT_ANSWER` | Waits for the answer, and writes the results or `on_error` | Stages the results, and answers |
//! | `END` | Passes the turn on | |
//!
//! A ring and a reply are release stores, and the loads that see them are acquires. That is what
//! makes the staged arrays visible to the other side.
//!
//! # The launches of a run
//!
//! | Kind of call | Launches |
//! |---|---|
//! | Plain | `BEGIN SEND AWAIT_ANSWER END` |
//! | `join=False` | `BEGIN SEND`, and at the join `JOIN AWAIT_ANSWER END` |
//! | `notify` | `BEGIN SEND END` |
//! | `spin=False` | `BEGIN SEND`, a wait at the gate, `AWAIT_ANSWER END` |
//! | With large or strided arrays | `BEGIN`, copies, `SEND AWAIT_ANSWER`, copies, `END` |
//!
//! The kernel itself carries small dense arrays. The copies of the others read from the call's
//! state whether to move anything.
//!
//! The *gate* is a word of the mailbox that a stream memory operation waits on, which holds no SM.
//! `SEND` closes it before it rings, and the host opens it after it has answered. A skipped run
//! never closes it, and a lost run opens it, so neither needs the host.
//!
//! # Time limits
//!
//! The host's watchdog answers a run that has waited for `max_stall`. A kernel waits a little longer
//! than that, which matters only if the host does nothing at all. The run is then *lost*: the kernel
//! writes `on_error`, notes the loss in the mailbox and goes on, and the host later learns of it
//! through [`Handler::lost`]. A wait at the gate has no limit but the watchdog. A `PATIENT`
//! kernel, whose call has outputs that only the host can write, waits an hour longer.

mod board;
mod host_step;
mod launches;
mod mailbox;
mod params;
mod poller;

pub(crate) use launches::{CallPlan, Doorbell, Receive, Wait};
pub(crate) use mailbox::{GaveUp, Mailbox};
pub(super) use poller::Poller;
pub(crate) use poller::{Handler, Loss};
