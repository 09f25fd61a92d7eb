//! Timing on the host.

mod load;
mod stopwatch;

pub(crate) use load::Load;
pub(crate) use stopwatch::HostStopwatch;
