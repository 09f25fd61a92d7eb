//! The CUDA back end, on cudarc's raw driver bindings. The driver is loaded on first use.

#[macro_use]
mod driver;

mod bell;
mod completion;
mod context;
mod copy;
mod device;
mod enqueue;
mod event;
mod graph;
mod memory;
mod release;
mod staging;
mod stream;
mod uses;
mod virtual_memory;

pub use context::{Context, Entered, Kernel};
pub(crate) use copy::collect_failures;
pub use cudarc::driver::sys;
pub(crate) use device::{CudaDevice, close_calls, wait_for_calls};
pub use driver::{
    GpuInfo, check, current_index, driver_version, gpu_in_use, gpus, has_context, index_of_uuid,
    is_open,
};
pub use enqueue::Enqueue;
pub use event::Event;
pub use graph::Graph;
pub use memory::{gpu_of_address, is_pinned};
pub(crate) use staging::Share;
pub use stream::CudaStream;
pub(crate) use uses::Uses;
pub use virtual_memory::is_nvls_supported;
