//! Memory, where it comes from, and typed views of it.

mod allocator;
mod buffer;
mod cache;
mod debug;
mod deferred;
pub mod dlpack;
mod flags;
mod heap;
mod request;
mod sharing;
pub(crate) mod slabs;
mod statistics;
mod view;

pub use allocator::Allocator;
pub use buffer::{Buffer, Owner, Place};
pub(crate) use cache::size_class;
pub use flags::{BufferUsage, MemoryType, flag_names};
pub(crate) use heap::Heap;
pub use request::Request;
pub(crate) use sharing::Exported;
pub use statistics::{Statistics, Totals};
pub use view::View;
