//! The state of a device's allocator: its optional caching and debug layers, and its statistics.
//!
//! Work that hostline queues keeps its buffers alive, so a dropped buffer can be reused at once,
//! unless it [was lent](Loan) to another library.

use std::sync::Arc;

use anyhow::Result;

use super::cache::Cache;
use super::debug::{GUARD_BYTES, Guards};
use super::statistics::ByteCounts;
use super::{Block, Buffer, Device, HOST, Loan, MemoryType, Place, Request, Statistics, Supplier};
use crate::threads::process::{PerProcess, generation};
use crate::{Kind, fail, require};

/// A block comes from the supplier through the cache and then the debug layer, and goes back the
/// same way. Below the cache, the debug layer would see an overrun only when the block is evicted.
#[derive(Default)]
pub(crate) struct Heap {
    cache: Option<Cache>,
    guards: Option<Guards>,
    host: ByteCounts,
    device: ByteCounts,
    /// For the CPU device, the GPU that allocates its pinned memory. A trim goes to that one, and
    /// so opens no other GPU.
    pub(crate) pinner: PerProcess<&'static dyn Supplier>,
}

impl Heap {
    pub fn with_layers(layers: &[impl AsRef<str>]) -> Result<Heap> {
        let mut heap = Heap::default();
        for layer in layers.iter().map(AsRef::as_ref) {
            let limit = match layer {
                "caching" => Some(Cache::DEFAULT_LIMIT),
                _ => layer.strip_prefix("caching:").and_then(|limit| limit.parse().ok()),
            };
            let repeats = match (layer, limit) {
                ("debug", _) => heap.guards.replace(Guards::default()).is_some(),
                (_, Some(limit)) => heap.cache.replace(Cache::new(limit)).is_some(),
                _ => fail!(
                    Value,
                    "unknown allocator {layer:?}; use \"caching\", \"caching:<limit in bytes>\" \
                     or \"debug\""
                ),
            };
            require!(!repeats, Value, "the allocator {layer:?} repeats; name each layer once");
        }
        Ok(heap)
    }

    pub(crate) fn layers(&self) -> impl Iterator<Item = &'static str> {
        let caching = self.cache.as_ref().map(|_| "caching");
        caching.into_iter().chain(self.guards.as_ref().map(|_| "debug"))
    }

    pub(crate) fn statistics(&self) -> Statistics {
        Statistics { host: self.host.totals(), device: self.device.totals() }
    }

    /// How many bytes of guard lie on each side of a buffer in its block.
    fn margin(&self) -> usize {
        if self.guards.is_some() { GUARD_BYTES } else { 0 }
    }

    /// Whether a block must be written before it is handed out, even if it comes from the cache.
    pub(crate) fn must_write(&self, request: &Request) -> bool {
        request.zeroed || self.guards.is_some()
    }

    /// Returns a buffer from the cache, if that has a block. `home` becomes its device.
    pub(crate) fn reuse(
        self: &Arc<Self>,
        supplier: &'static dyn Supplier,
        request: &Request,
        home: &Device,
    ) -> Result<Option<Buffer>> {
        let nbytes = request.nbytes + 2 * self.margin();
        let block = self.cache.as_ref().and_then(|cache| cache.take(request.place, nbytes));
        block.map(|block| self.hand_out(supplier, request, home, block, false)).transpose()
    }

    /// Returns a buffer from the cache, or else from the supplier. `home` becomes its device.
    pub(crate) fn allocate(
        self: &Arc<Self>,
        supplier: &'static dyn Supplier,
        request: &Request,
        home: &Device,
    ) -> Result<Buffer> {
        if let Some(buffer) = self.reuse(supplier, request, home)? {
            return Ok(buffer);
        }
        let nbytes = request.nbytes + 2 * self.margin();
        let capacity = self.cache.as_ref().map_or(nbytes, |cache| cache.capacity_for(nbytes));
        let (pinned, zeroed) = (request.place == Place::Pinned, request.zeroed);
        let block = self.making_room(|| supplier.allocate(capacity, pinned, zeroed))?;
        self.hand_out(supplier, request, home, block, zeroed)
    }

    /// Runs an allocation. If memory is short, it empties the cache and tries once more.
    pub(crate) fn making_room<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        match (attempt(), &self.cache) {
            (Err(error), Some(cache)) if Kind::of(&error) == Kind::Memory => {
                cache.clear();
                attempt()
            }
            (outcome, _) => outcome,
        }
    }

    fn hand_out(
        self: &Arc<Self>,
        supplier: &'static dyn Supplier,
        request: &Request,
        home: &Device,
        block: Block,
        is_zero: bool,
    ) -> Result<Buffer> {
        let memory = reaching(supplier, request.place);
        if self.guards.is_some() {
            Guards::arm(memory, &block, request.nbytes, request.zeroed)?;
        } else if request.zeroed && !is_zero {
            // SAFETY: the block holds the request, and nobody else has it.
            unsafe { memory.set(block.address, 0, request.nbytes)? };
        }
        let address = block.address + self.margin();
        let capacity = if self.guards.is_some() { request.nbytes } else { block.capacity };
        let (tally, loan) = (self.tally(request), Loan::new(request.place, supplier));
        let owner = HeapBlock {
            block: Some(block),
            tally,
            supplier,
            generation: generation(),
            loan: loan.clone(),
        };
        // SAFETY: the owner holds what the request asks for.
        Ok(unsafe {
            Buffer::granted(address, capacity, home.clone(), request, loan, Box::new(owner))
        })
    }

    pub(crate) fn tally(self: &Arc<Self>, request: &Request) -> Tally {
        self.counter(request).add(request.nbytes);
        Tally { heap: self.clone(), request: *request }
    }

    fn counter(&self, request: &Request) -> &ByteCounts {
        if request.memory_type.contains(MemoryType::DEVICE_LOCAL) {
            &self.device
        } else {
            &self.host
        }
    }

    fn take_back(&self, supplier: &'static dyn Supplier, request: &Request, block: Block) {
        let memory = reaching(supplier, request.place);
        let inspect = |guards: &Guards| guards.inspect(memory, &block, request.nbytes).is_ok();
        if self.guards.as_ref().is_none_or(inspect)
            && let Some(cache) = &self.cache
        {
            cache.put(request.place, block);
        }
    }

    /// Frees the cache and all dropped memory. It then fails if the debug layer has found an
    /// overrun.
    pub(crate) fn trim(&self, supplier: &'static dyn Supplier) -> Result<()> {
        // The first trim returns lent blocks to the cache, and the second frees what the cache
        // held.
        supplier.trim()?;
        if let Some(cache) = &self.cache {
            cache.clear();
            supplier.trim()?;
        }
        self.guards.as_ref().map_or(Ok(()), Guards::raise_unseen)
    }
}

/// Returns the supplier that can read and write the bytes of a block in `place`.
fn reaching(supplier: &'static dyn Supplier, place: Place) -> &'static dyn Supplier {
    if place == Place::Device { supplier } else { HOST }
}

/// Counts a buffer in the statistics until it is dropped.
pub(crate) struct Tally {
    heap: Arc<Heap>,
    request: Request,
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.heap.counter(&self.request).remove(self.request.nbytes);
    }
}

/// The owner of an allocator's buffer. Dropping it sends the block back through the layers.
struct HeapBlock {
    block: Option<Block>,
    tally: Tally,
    supplier: &'static dyn Supplier,
    /// A forked child must not return its parent's blocks to the layers.
    generation: u32,
    loan: Loan,
}

impl Drop for HeapBlock {
    fn drop(&mut self) {
        let (Tally { heap, request }, supplier) = (&self.tally, self.supplier);
        let lender = self.loan.lender();
        let has_work = heap.layers().next().is_some() || lender.is_some();
        let is_ours = has_work && self.generation == generation();
        let Some(block) = self.block.take().filter(|_| is_ours) else { return };
        let calls_driver = heap.guards.is_some() && request.place == Place::Device;
        if lender.is_none() && !calls_driver {
            return heap.take_back(supplier, request, block);
        }
        let (heap, request, nbytes) = (heap.clone(), *request, block.capacity);
        let take_back = Box::new(move || heap.take_back(supplier, &request, block));
        match lender {
            Some(lender) => lender.hold_lent(nbytes, take_back),
            None => supplier.run_later(take_back),
        }
    }
}
