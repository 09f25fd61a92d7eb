//! The back ends, which run work on the CPU and on GPUs.
//!
//! A back end is given plain data that has been validated already, so it checks nothing again. Any
//! thread may call any of its methods.

mod bad_index;
pub(crate) mod cpu;
mod cuda;
mod devices;
mod drivers;
pub mod gpu;
mod uri;

use std::sync::Arc;

use anyhow::Result;

pub use drivers::{DeviceInfo, Driver};

use crate::failure::Divert;
use crate::threads::streams::StreamState;
use crate::{Backed, Deadline, Transfer};

/// The GPU vendors that hostline supports. A process uses the first whose driver starts.
const VENDORS: &[gpu::Vendor] = &[cuda::VENDOR];

pub(crate) trait StreamBackend {
    fn state(&self) -> &Arc<StreamState>;

    /// Queues the transfer after all earlier work, and keeps its arrays alive until it ends.
    fn transfer(&self, transfer: &Backed<Transfer>, divert: Option<&Divert>) -> Result<()>;

    /// Waits for the work queued so far, but not for functions that the stream has passed without
    /// waiting. Returns false at the deadline.
    fn wait(&self, deadline: Deadline) -> Result<bool>;
}
