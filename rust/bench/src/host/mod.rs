//! Timing on the host.

mod load;
mod stack;
mod stopwatch;

pub(crate) use load::Load;
pub(crate) use stack::shifted;
pub(crate) use stopwatch::HostStopwatch;
