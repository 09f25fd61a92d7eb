//! Devices, streams, memory and host calls, on the CPU and on GPUs. Knows nothing of Python.
//!
//! Input is validated here, above the back ends. Every type may be used and dropped on any thread,
//! and whatever is queued keeps alive all that it needs. Each module uses only those before it:
//!
//! settings ← failure ← profile ← memory ← transfer ← backend ← stream ← sharing ← allocator
//! ← calls ← remote ← timeline ← ops ← profiler ← exit

mod allocator;
mod backend;
pub mod calls;
pub mod exit;
mod failure;
mod memory;
mod ops;
mod profile;
mod profiler;
pub mod remote;
mod settings;
mod sharing;
mod stream;
mod timeline;
mod transfer;

pub use allocator::Allocator;
pub use backend::{DeviceInfo, Driver, gpu};
pub use hostline_layout::error::{Fault, Kind};
pub use hostline_layout::{DType, Layout, Tuple, fail, require};
pub use hostline_threads as threads;
pub use memory::{
    Backed, Buffer, BufferUsage, DebugSink, Device, DeviceKind, MemoryType, Owner, Place, Request,
    Statistics, Totals, View, dlpack, flag_names,
};
pub use ops::{CommandBuffer, Launch, Op, Order, Submitted, Target};
pub use profile::{ProfileMode, Span};
pub use settings::{Settings, settings};
pub use sharing::wait_for_couriers;
pub use stream::Stream;
pub use threads::wait::Deadline;
pub use timeline::{Fence, Semaphore, Subscription};
pub use transfer::{Count, Factor, Operand, Selection, Transfer};
