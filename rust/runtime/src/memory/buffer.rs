//! A range of bytes and whatever keeps it alive.

use std::any::Any;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Weak};

use super::deferred::Shell;
use super::uses::Uses;
use super::writes::QueuedWrites;
use super::{BufferUsage, Device, Loan, MemoryType, Request};

/// Keeps memory or a stream alive. It is dropped on any thread, so its drop must not block.
pub type Owner = Box<dyn Any + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// Ordinary host memory, as far as hostline knows.
    Host,
    /// Host memory that every GPU reaches at the same address.
    Pinned,
    /// A GPU's memory, which the host must not touch.
    Device,
}

/// A shared handle to a range of memory. The memory lives until the last handle is dropped, which
/// may happen on any thread.
#[derive(Clone)]
pub struct Buffer(Arc<Allocation>);

#[derive(Clone)]
pub(crate) struct WeakBuffer(Weak<Allocation>);

struct Allocation {
    address: usize,
    nbytes: usize,
    capacity: usize,
    device: Device,
    place: Place,
    memory_type: MemoryType,
    usage: AtomicU8,
    foreign: bool,
    loan: Loan,
    owner: Owner,
    uses: Uses,
    queued_writes: QueuedWrites,
}

impl Allocation {
    fn new(address: usize, nbytes: usize, device: Device, place: Place, owner: Owner) -> Self {
        Allocation {
            address,
            nbytes,
            capacity: nbytes,
            device,
            place,
            memory_type: place.memory_type(),
            usage: place.allowing(BufferUsage::DEFAULT).bits().into(),
            foreign: false,
            loan: Loan::default(),
            owner,
            uses: Uses::default(),
            queued_writes: QueuedWrites::default(),
        }
    }
}

impl Buffer {
    /// # Safety
    /// `capacity` bytes at `address` are what `request` asks for, and are valid while `owner` lives.
    pub(crate) unsafe fn granted(
        address: usize,
        capacity: usize,
        device: Device,
        request: &Request,
        loan: Loan,
        owner: Owner,
    ) -> Buffer {
        let plain = Allocation::new(address, request.nbytes, device, request.place, owner);
        let (memory_type, usage) = (request.memory_type, request.usage.bits().into());
        Buffer(Arc::new(Allocation { capacity, memory_type, usage, loan, ..plain }))
    }

    /// Wraps memory that hostline has allocated outside a device's allocator.
    ///
    /// # Safety
    /// `nbytes` at `address` lie in `place` on `device`, and are valid while `owner` lives.
    pub unsafe fn owned(
        address: usize,
        nbytes: usize,
        device: Device,
        place: Place,
        owner: Owner,
    ) -> Buffer {
        Buffer(Arc::new(Allocation::new(address, nbytes, device, place, owner)))
    }

    /// Wraps another library's memory. If it is a GPU's, a captured graph borrows it and does not
    /// keep it alive.
    ///
    /// # Safety
    /// As for [`Buffer::owned`].
    pub unsafe fn foreign(
        address: usize,
        nbytes: usize,
        device: Device,
        place: Place,
        owner: Owner,
    ) -> Buffer {
        let plain = Allocation::new(address, nbytes, device, place, owner);
        Buffer(Arc::new(Allocation { foreign: true, ..plain }))
    }

    /// The address of the first byte. It panics for a [deferred](Buffer::deferred) buffer, which
    /// has no address: use [`super::Backed`] to get its memory.
    #[inline]
    pub fn address(&self) -> usize {
        assert!(!self.is_deferred(), "a buffer from queue_alloca has no address of its own");
        self.0.address
    }

    #[inline]
    pub fn is_deferred(&self) -> bool {
        self.shell().is_some()
    }

    #[inline]
    pub(super) fn shell(&self) -> Option<&Shell> {
        if self.0.address == 0 { self.owner().downcast_ref::<Shell>() } else { None }
    }

    pub fn nbytes(&self) -> usize {
        self.0.nbytes
    }

    /// The size of the block, which the allocator may have rounded up. Views reach only
    /// [`Buffer::nbytes`].
    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    pub fn memory_type(&self) -> MemoryType {
        self.0.memory_type
    }

    pub fn usage(&self) -> BufferUsage {
        BufferUsage::from_bits_retain(self.0.usage.load(Ordering::Relaxed))
    }

    /// Takes away the uses that are not in `usage`.
    pub(crate) fn restrict(&self, usage: BufferUsage) {
        self.0.usage.fetch_and(usage.bits(), Ordering::Relaxed);
    }

    /// Notes that other code knows the address, and may give it to GPU work that hostline does not
    /// see. Once dropped, the memory is then held until a wait for every GPU.
    pub fn mark_lent(&self) {
        self.0.loan.mark_lent();
    }

    pub(crate) fn downgrade(&self) -> WeakBuffer {
        WeakBuffer(Arc::downgrade(&self.0))
    }

    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub fn place(&self) -> Place {
        self.0.place
    }

    pub fn is_foreign(&self) -> bool {
        self.0.foreign
    }

    /// Whether the host may touch the bytes.
    pub fn is_host(&self) -> bool {
        self.place() != Place::Device
    }

    /// Whether a captured graph borrows this memory, as a kernel would, instead of owning it.
    pub fn is_borrowed_by_graphs(&self) -> bool {
        self.0.foreign && !self.is_host()
    }

    pub fn owner(&self) -> &dyn Any {
        &*self.0.owner
    }

    /// A number that no other live buffer has.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }

    pub(crate) fn uses(&self) -> &Uses {
        &self.0.uses
    }

    pub(super) fn queued_writes(&self) -> &QueuedWrites {
        &self.0.queued_writes
    }

    /// How many handles share this memory.
    pub fn holders(&self) -> usize {
        Arc::strong_count(&self.0)
    }
}

impl WeakBuffer {
    pub fn upgrade(&self) -> Option<Buffer> {
        self.0.upgrade().map(Buffer)
    }

    pub fn is_live(&self) -> bool {
        self.0.strong_count() > 0
    }
}
