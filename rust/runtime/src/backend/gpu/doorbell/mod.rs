//! How a GPU's stream reaches the host. The kernel is `cpp/kernels/doorbell.cu`.
//!
//! The doorbell kernel writes a call's arguments after its *mailbox*, in pinned memory, and rings
//! by writing the call's key to the next slot of the GPU's *board*. So the poller watches one word
//! however many calls there are. The host answers in the mailbox with one word: the run's number
//! and its status. Every store that passes data is a release, and the load that sees it an acquire.
//!
//! The GPU numbers a call's runs, so a replay needs no patching, and a run that it skips or gives
//! up on cannot put the two sides out of step. Runs of one call take turns by their numbers.
//!
//! Small dense arrays are carried by the kernel itself. Others go by copies between two or three
//! launches of it, which read from the call's state in device memory whether to move anything.

mod board;
mod exchange;
mod host_step;
mod mailbox;
mod params;
mod poller;

pub(crate) use exchange::{Doorbell, Exchange, Receive, Wait};
pub(crate) use mailbox::Mailbox;
pub(crate) use poller::Handler;
pub(super) use poller::Poller;
