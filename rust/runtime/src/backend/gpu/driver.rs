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
    /// A stream. The handle 0 is the legacy default stream, and 2 is the thread's default stream.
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
    /// The UUID, written as the vendor's tools print it.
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
    /// No other capture in this process has the same id.
    pub id: u64,
    pub graph: GraphHandle,
}

/// What the driver knows about an address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Residence {
    /// Ordinary host memory, or no memory at all.
    Unknown,
    /// Page-locked host memory. Kernels can use the host's addresses from this one up to
    /// `pinned_end`. That range is empty if the GPUs know the memory by other addresses.
    Host { pinned_end: usize },
    /// Memory that the host must not touch at this address, with the ordinal of its GPU.
    Gpu(usize),
}

/// How to find one vendor's driver.
pub struct Vendor {
    /// The scheme of its devices' URIs.
    pub name: &'static str,
    /// Starts the driver, or says why it is unavailable.
    pub load: fn() -> Result<Box<dyn Driver>>,
    /// Whether the driver is installed and the user has not hidden the GPUs, so that running on the
    /// CPU would come as a surprise.
    pub is_expected: fn() -> bool,
    /// Whether any library of this process has started the driver. Asking starts nothing.
    pub is_started: fn() -> bool,
    /// Whether any library has made a context current on this thread. Asking starts nothing.
    pub has_context: fn() -> bool,
}

/// Any thread may call any method. Those from `create_stream` on act in the thread's current
/// context. Those that queue work can block while the stream's launch queue is full.
pub trait Driver: Send + Sync {
    /// The newest API version that the driver supports, such as 13000 for 13.0.
    fn version(&self) -> i32;
    fn gpus(&self) -> &[GpuInfo];
    fn attribute(&self, gpu: usize, attribute: Attribute) -> Result<u64>;
    /// How many hardware queues the streams of one GPU share. Each queue runs its work in order.
    fn hardware_queues(&self) -> usize;
    /// Whether any library has opened the GPU.
    fn is_active(&self, gpu: usize) -> bool;
    fn locate(&self, address: usize) -> Result<Residence>;

    /// Returns the GPU's primary context, which is never closed.
    fn open(&self, gpu: usize) -> Result<ContextHandle>;
    /// Whether the thread's current context is one of this GPU's, but not its primary context.
    fn is_other_context_current(&self, gpu: usize) -> Result<bool>;
    fn current_gpu(&self) -> Result<Option<usize>>;
    /// Makes a context current, and says whether [`Driver::pop_context`] must undo that.
    fn push_context(&self, context: &ContextHandle) -> Result<bool>;
    fn pop_context(&self);
    /// Keeps this thread's calls from breaking any capture. Returns the mode to restore.
    fn relax_capture_mode(&self) -> Result<u32>;
    fn restore_capture_mode(&self, mode: u32);
    /// Returns a stream's GPU, and whether the stream belongs to that GPU's primary context.
    fn gpu_of_stream(&self, stream: &StreamHandle) -> Result<(usize, bool)>;

    /// Creates a stream. A `blocking` one synchronises with the legacy default stream.
    fn create_stream(&self, blocking: bool) -> Result<StreamHandle>;
    /// Destroys a stream. The work that is queued on it still runs.
    fn destroy_stream(&self, stream: StreamHandle);
    fn is_idle(&self, stream: &StreamHandle) -> Result<bool>;
    /// Waits for every stream, with no limit. It breaks any capture that is under way.
    fn synchronize(&self) -> Result<()>;
    /// Loads all of hostline's kernels now. Loading one at its first launch would wait for every
    /// stream.
    fn load_kernels(&self) -> Result<HashMap<String, Kernel>>;
    fn switch_profiler(&self, on: bool) -> Result<()>;

    fn create_event(&self, timed: bool) -> Result<EventHandle>;
    fn destroy_event(&self, event: EventHandle);
    fn record(&self, event: &EventHandle, stream: &StreamHandle) -> Result<()>;
    fn wait_event(&self, stream: &StreamHandle, event: &EventHandle) -> Result<()>;
    fn is_reached(&self, event: &EventHandle) -> Result<bool>;
    fn seconds_between(&self, start: &EventHandle, end: &EventHandle) -> Result<f64>;

    /// Returns the capture that the stream is in, if any. It fails if an error has invalidated that
    /// capture.
    fn capture_of(&self, stream: &StreamHandle) -> Result<Option<Capture>>;
    fn begin_capture(&self, stream: &StreamHandle) -> Result<()>;
    fn end_capture(&self, stream: &StreamHandle) -> Result<ExecutableHandle>;
    fn count_nodes(&self, graph: &GraphHandle) -> Result<usize>;
    /// Keeps `owner` until the graph and all its copies and replays are gone. The driver then drops
    /// it on a thread where no driver call is allowed.
    fn tie_to_graph(&self, graph: &GraphHandle, owner: Owner) -> Result<()>;
    fn launch_graph(&self, graph: &ExecutableHandle, stream: &StreamHandle) -> Result<()>;
    /// Destroys a graph. Its replays that are queued still run.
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
    /// Queues a copy. If either side is pageable memory, the call may wait for the stream.
    ///
    /// # Safety
    /// Both ranges outlive the copy, and do not overlap.
    unsafe fn memcpy(&self, stream: &StreamHandle, src: usize, dst: usize, n: usize) -> Result<()>;
    /// # Safety
    /// The range is device memory that outlives the work.
    unsafe fn memset(&self, stream: &StreamHandle, dst: usize, byte: u8, n: usize) -> Result<()>;
    /// Has the stream wait until the 32-bit word at `address` is zero, with no kernel and no time
    /// limit. It fails where the driver has no stream memory operations.
    ///
    /// # Safety
    /// The word is aligned pinned memory that outlives the wait.
    unsafe fn wait_until_zero(&self, stream: &StreamHandle, address: usize) -> Result<()>;
    /// Copies between two GPUs, whether or not they have access to each other's memory. Each side
    /// is a GPU's ordinal and an address. The stream must not be under capture.
    ///
    /// # Safety
    /// Both ranges outlive the copy.
    unsafe fn memcpy_peer(
        &self,
        stream: &StreamHandle,
        src: (usize, usize),
        dst: (usize, usize),
        n: usize,
    ) -> Result<()>;
    /// Whether the current GPU may read and write another GPU's memory at this address.
    fn has_access(&self, address: usize) -> bool;

    /// Allocates device memory outside the pool.
    fn allocate(&self, nbytes: usize) -> Result<usize>;
    /// Waits for all the work on the GPU, and then frees the memory. Unlike
    /// [`Driver::synchronize`] it breaks no capture, but it may hold up other threads' calls.
    ///
    /// # Safety
    /// The address is from [`Driver::allocate`], and no later work uses it.
    unsafe fn free(&self, address: usize) -> Result<()>;
    /// Allocates from hostline's pool, or returns `None` if the GPU has no pool. The memory may be
    /// used once `stream` is idle.
    fn allocate_pooled(
        &self,
        gpu: usize,
        stream: &StreamHandle,
        nbytes: usize,
    ) -> Result<Option<usize>>;
    /// Returns memory to the pool in the order of `stream`, and waits for nothing.
    ///
    /// # Safety
    /// The address is from [`Driver::allocate_pooled`], and no work uses it any more.
    unsafe fn free_pooled(&self, stream: &StreamHandle, address: usize);
    /// Waits for `stream`, and gives the pool's unused memory back to the system.
    fn trim_pool(&self, gpu: usize, stream: &StreamHandle) -> Result<()>;
    /// Gives `peer` direct access to the pool of `gpu`, if there is one and the hardware allows it.
    fn open_pool_to(&self, gpu: usize, peer: usize);
    fn allocate_pinned(&self, nbytes: usize) -> Result<usize>;
    /// Frees pinned memory. The call may wait for every stream, and hold up other threads' calls
    /// meanwhile.
    ///
    /// # Safety
    /// The address is from [`Driver::allocate_pinned`], and no work uses it any more.
    unsafe fn free_pinned(&self, address: usize);
    /// Lets every GPU reach host memory at its host address.
    ///
    /// # Safety
    /// The range is host memory that stays until it is unpinned.
    unsafe fn pin(&self, gpu: usize, address: usize, nbytes: usize) -> Result<()>;
    /// Undoes [`Driver::pin`]. The call may wait as [`Driver::free_pinned`] does.
    ///
    /// # Safety
    /// The address was pinned, and no work uses it any more.
    unsafe fn unpin(&self, address: usize);
    /// Allocates at least `nbytes` of device memory that other processes can map. Returns a file
    /// descriptor for it, and its exact size.
    fn create_shared(&self, gpu: usize, nbytes: usize) -> Result<(OwnedFd, usize)>;
    /// Maps memory from [`Driver::create_shared`], which lies on this GPU or a peer. Every GPU that
    /// can reach it gets access.
    fn map_shared(&self, gpu: usize, file: BorrowedFd, capacity: usize) -> Result<usize>;
    /// Undoes [`Driver::map_shared`]. The call may wait as [`Driver::free_pinned`] does.
    ///
    /// # Safety
    /// The range is from [`Driver::map_shared`], and no work uses it any more.
    unsafe fn unmap_shared(&self, address: usize, capacity: usize);
}
