//! Measuring loops, stopping criteria and statistics, on the CPU and on CUDA.
//!
//! [`measure()`] gives one figure quickly, and [`compare()`] the ratio of two. [`run_state`] follows
//! NVBench's method, for one state of a benchmark. All run on the calling thread, and know nothing
//! of Python.

mod criteria;
pub mod gpu;
mod host;
mod measure;
mod report;
mod state;
mod statistics;
mod workload;

pub use criteria::Criterion;
pub use measure::{Comparison, Measurement, Method, Options, Status, compare, measure};
pub use report::{Message, Report, Summary};
pub use state::{Settings, run_state};
pub use workload::{Timer, Workload};
