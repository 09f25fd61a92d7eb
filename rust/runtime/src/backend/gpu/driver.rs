//! What a vendor's driver must provide: one method for each of its calls, and no policy.

use std::collections::HashMap;
use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd};

use anyhow::Result;

use crate::memory::Owner;

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident),*) => {$(
        $(#[$doc])*
        pub struct $name(usize);

        impl $name {
            /// # Safety
            /// `handle` is such an object of the driver's, and is alive whenever this is used.
            pub const unsafe fn new(handle: usize) -> Self {
                Self(handle)
            }

            pub fn get(&self) -> usize {
                self.0
            }
        }
    )*};
}

handles!(
    /// A GPU's primary context.
    ContextHandle,
    /// 0 is the legacy default stream, and 2 the thread's own.
    StreamHandle,
    EventHandle,
    /// A graph that is being captured, or has been.
    GraphHandle,
    /// A graph that can be launched.
    ExecutableHandle,
    /// A loaded kernel of one context.
    Kernel
);

pub struct GpuInfo {
    pub name: String,
    /// As the vendor's tools print it.
    pub uuid: String,
}

#[derive(Clone, Copy)]
pub enum Attribute {
    HasDisplayWatchdog,
    SupportsMulticast,
    HasEcc,
    ComputeMajor,
    ComputeMinor,
    ClockKhz,
    MemoryClockKhz,
    MemoryBusBits,
    MemoryBytes,
    L2Bytes,
    Multiprocessors,
    BlocksPerMultiprocessor,
    ThreadsPerMultiprocessor,
    RegistersPerMultiprocessor,
    SharedBytesPerMultiprocessor,
    ThreadsPerBlock,
    RegistersPerBlock,
    SharedBytesPerBlock,
}

pub struct Capture {
    /// Unique in this process.
    pub id: u64,
    pub graph: GraphHandle,
}

/// Where an address lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Residence {
    Unknown,
    Pinned,
    Gpu(usize),
}

/// How to find one vendor's driver.
pub struct Vendor {
    /// The scheme of its devices' URIs.
    pub name: &'static str,
    /// Starts the driver, or says why it is unavailable.
    pub load: fn() -> Result<Box<dyn Driver>>,
    /// Whether any library of this process has started the driver. Asking starts nothing.
    pub is_started: fn() -> bool,
    /// Whether any library has made a context current on this thread. Asking starts nothing.
    pub has_context: fn() -> bool,
}

/// Any thread may call any method. Those from `create_stream` on act in the thread's current
/// context. Those that queue work can block while the stream's launch queue is full.
pub trait Driver: Send + Sync {
    /// 13000 stands for 13.0.
    fn version(&self) -> i32;
    fn gpus(&self) -> &[GpuInfo];
    fn attribute(&self, gpu: usize, attribute: Attribute) -> Result<u64>;
    /// How many queues the streams of one GPU share. Each runs first in, first out.
    fn hardware_queues(&self) -> usize;
    /// Whether any library has opened the GPU.
    fn is_active(&self, gpu: usize) -> bool;
    fn locate(&self, address: usize) -> Result<Residence>;

    /// The context is never closed.
    fn open(&self, gpu: usize) -> Result<ContextHandle>;
    fn current_gpu(&self) -> Result<Option<usize>>;
    /// Makes a context current, and says whether [`Driver::pop_context`] must undo that.
    fn push_context(&self, context: &ContextHandle) -> Result<bool>;
    fn pop_context(&self);
    /// Keeps this thread's calls from breaking any capture. Returns the mode to restore.
    fn relax_capture_mode(&self) -> Result<u32>;
    fn restore_capture_mode(&self, mode: u32);
    /// The GPU of a stream, and whether the stream is in that GPU's primary context.
    fn gpu_of_stream(&self, stream: &StreamHandle) -> Result<(usize, bool)>;

    /// A `blocking` stream synchronises with the legacy default stream.
    fn create_stream(&self, blocking: bool) -> Result<StreamHandle>;
    /// Its queued work still runs.
    fn destroy_stream(&self, stream: StreamHandle);
    fn is_idle(&self, stream: &StreamHandle) -> Result<bool>;
    /// Waits for every stream, with no limit. It breaks any capture that is under way.
    fn synchronize(&self) -> Result<()>;
    /// Loads all of hostline's kernels now: a load at the first launch would wait for every stream.
    fn load_kernels(&self) -> Result<HashMap<String, Kernel>>;
    fn switch_profiler(&self, on: bool) -> Result<()>;

    fn create_event(&self, timed: bool) -> Result<EventHandle>;
    fn destroy_event(&self, event: EventHandle);
    fn record(&self, event: &EventHandle, stream: &StreamHandle) -> Result<()>;
    fn wait_event(&self, stream: &StreamHandle, event: &EventHandle) -> Result<()>;
    fn is_reached(&self, event: &EventHandle) -> Result<bool>;
    fn seconds_between(&self, start: &EventHandle, end: &EventHandle) -> Result<f64>;

    /// Fails if an error has invalidated the stream's capture.
    fn capture_of(&self, stream: &StreamHandle) -> Result<Option<Capture>>;
    fn begin_capture(&self, stream: &StreamHandle) -> Result<()>;
    fn end_capture(&self, stream: &StreamHandle) -> Result<ExecutableHandle>;
    fn count_nodes(&self, graph: &GraphHandle) -> Result<usize>;
    /// Drops `owner`, on a thread where no driver call is allowed, once the graph and all that was
    /// made from it are gone.
    fn tie_to_graph(&self, graph: &GraphHandle, owner: Owner) -> Result<()>;
    fn launch_graph(&self, graph: &ExecutableHandle, stream: &StreamHandle) -> Result<()>;
    /// Its queued replays still run.
    fn destroy_graph(&self, graph: ExecutableHandle);

    /// # Safety
    /// `params` points to the kernel's one argument, and all that this points to outlives it.
    unsafe fn launch(
        &self,
        stream: &StreamHandle,
        kernel: &Kernel,
        grid: [u32; 3],
        block: [u32; 3],
        params: *const c_void,
    ) -> Result<()>;
    /// A copy of pageable memory may wait for the stream.
    ///
    /// # Safety
    /// Both ranges outlive the copy, and do not overlap.
    unsafe fn memcpy(&self, stream: &StreamHandle, src: usize, dst: usize, n: usize) -> Result<()>;
    /// # Safety
    /// The range is device memory that outlives the work.
    unsafe fn memset(&self, stream: &StreamHandle, dst: usize, byte: u8, n: usize) -> Result<()>;

    /// The memory may be used once `stream` is idle.
    fn allocate(&self, gpu: usize, stream: &StreamHandle, nbytes: usize) -> Result<usize>;
    /// Frees in the order of `stream`, and waits for nothing.
    ///
    /// # Safety
    /// The address is from [`Driver::allocate`], and no work uses it any more.
    unsafe fn free(&self, stream: &StreamHandle, address: usize);
    /// Waits for `stream`, and gives what was freed there back to the system.
    fn return_freed(&self, gpu: usize, stream: &StreamHandle) -> Result<()>;
    fn allocate_pinned(&self, nbytes: usize) -> Result<usize>;
    /// It may wait for every stream, and hold up other threads' calls meanwhile.
    ///
    /// # Safety
    /// The address is from [`Driver::allocate_pinned`], and no work uses it any more.
    unsafe fn free_pinned(&self, address: usize);
    /// Lets every GPU reach host memory at its host address.
    ///
    /// # Safety
    /// The range is host memory that stays until it is unpinned.
    unsafe fn pin(&self, gpu: usize, address: usize, nbytes: usize) -> Result<()>;
    /// It may wait as [`Driver::free_pinned`] does.
    ///
    /// # Safety
    /// The address was pinned, and no work uses it any more.
    unsafe fn unpin(&self, address: usize);
    /// At least `nbytes` of device memory that a descriptor stands for, and its exact size.
    fn create_shared(&self, gpu: usize, nbytes: usize) -> Result<(OwnedFd, usize)>;
    /// Maps such memory, of this GPU or a peer, for every GPU that can reach it.
    fn map_shared(&self, gpu: usize, file: BorrowedFd, capacity: usize) -> Result<usize>;
    /// It may wait as [`Driver::free_pinned`] does.
    ///
    /// # Safety
    /// The range is from [`Driver::map_shared`], and no work uses it any more.
    unsafe fn unmap_shared(&self, address: usize, capacity: usize);
}
