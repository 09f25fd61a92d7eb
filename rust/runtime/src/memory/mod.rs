//! Memory, where it comes from, and typed views of it.

mod buffer;
mod cache;
mod debug;
mod deferred;
mod device;
pub mod dlpack;
mod flags;
mod heap;
mod host;
mod loan;
mod request;
pub(crate) mod slabs;
mod statistics;
mod supplier;
mod uses;
mod view;
mod writes;

pub(crate) use buffer::WeakBuffer;
pub use buffer::{Buffer, Owner, Place};
pub(crate) use cache::size_class;
pub use deferred::Backed;
pub(crate) use deferred::HasViews;
pub(crate) use device::Address;
pub use device::{DebugSink, Device, DeviceKind};
pub use flags::{BufferUsage, MemoryType, flag_names};
pub(crate) use heap::{Heap, Tally};
pub(crate) use host::{HOST, check_shareable};
pub(crate) use loan::Loan;
pub use request::Request;
pub use statistics::{Statistics, Totals};
pub(crate) use supplier::{Block, Supplier, os_error};
pub(crate) use uses::Use;
pub use view::View;
pub(crate) use writes::HostWrites;
