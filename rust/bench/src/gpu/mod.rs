//! Timing on a GPU.

mod cupti;
mod driver;
mod kernels;
mod timer;

pub(crate) use cupti::{METRICS, RangeProfiler};
pub(crate) use driver::profiled;
pub use driver::{Properties, timed_stream};
pub use kernels::spin;
pub(crate) use timer::{Gate, StrayWork, StreamTimer};
