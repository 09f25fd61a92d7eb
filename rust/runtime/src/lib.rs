//! Devices, streams, memory and host calls, on the CPU and on CUDA. Knows nothing of Python.
//!
//! Input is validated here, above the back ends. Every type may be used and dropped on any thread,
//! and whatever is queued keeps alive all that it needs.

mod backend;
pub mod calls;
mod commands;
mod copy;
mod device;
mod driver;
mod host_work;
mod memory;
mod profile;
pub mod remote;
mod settings;
mod stream;
pub mod threads;
mod timeline;
mod transfer;
mod uri;

pub use backend::cuda;
pub use commands::CommandBuffer;
pub use device::{DebugSink, Device, DeviceKind};
pub use driver::{DeviceInfo, Driver};
pub use host_work::HostWork;
pub use hostline_layout::error::{Fault, Kind};
pub use hostline_layout::{DType, Layout, Tuple, fail, require};
pub use memory::{
    Allocator, Buffer, BufferUsage, MemoryType, Owner, Place, Request, Statistics, Totals, View,
    dlpack, flag_names,
};
pub use profile::ProfileMode;
pub use settings::{Settings, settings};
pub use stream::Stream;
pub use threads::wait::Deadline;
pub use timeline::{Fence, Order, Semaphore, Subscription};
pub use transfer::{Count, Factor, Operand, Selection, Transfer};
