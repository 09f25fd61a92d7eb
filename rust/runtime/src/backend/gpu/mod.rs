//! The GPU back end. It reaches a vendor's driver only through the [`Driver`] trait.

mod clock;
mod context;
mod copy;
mod doorbell;
pub(super) mod driver;
mod enqueue;
mod event;
mod graph;
mod memory;
mod retire;
mod staging;
mod stream;
mod system;
mod watcher;
mod whole_gpu;

pub use context::{Context, Entered};
pub(crate) use context::{has_work, wait_for_work};
pub(crate) use copy::collect_failures;
pub(crate) use doorbell::{CallPlan, Doorbell, GaveUp, Handler, Loss, Mailbox, Receive, Wait};
pub use driver::{Attribute, Driver, GpuInfo, Kernel, Vendor};
pub use enqueue::Enqueue;
pub use event::Event;
pub use graph::Graph;
pub use retire::FreePause;
pub(crate) use staging::Quota;
pub use stream::GpuStream;
pub use system::{
    close, current_index, driver, driver_name, gpu_in_use, gpu_of_address, gpus, has_context,
    index_of_uuid, is_available, is_nvls_supported, is_open, is_pinned, take_fallback_warning,
};
