//! A device's allocator, which every buffer of the device comes from.

use std::sync::Arc;

use anyhow::Result;

use crate::memory::{HOST, Heap, Supplier};
use crate::{Buffer, BufferUsage, DType, Device, DeviceKind, Layout, Place, Request};
use crate::{Statistics, View, sharing};

/// Up to this size, host memory is allocated and written in microseconds.
const BRIEF_BYTES: usize = 1 << 20;

/// A handle to a device's allocator. Any thread may use it, also during a capture.
#[derive(Clone, Copy)]
pub struct Allocator<'a> {
    device: &'a Device,
    heap: &'a Arc<Heap>,
}

impl Device {
    pub fn allocator(&self) -> Allocator<'_> {
        Allocator { device: self, heap: self.heap() }
    }
}

impl Buffer {
    /// Allocates the device's own memory, or with `pinned` host memory that GPUs copy at full
    /// speed.
    pub fn allocate(device: &Device, nbytes: usize, pinned: bool, zeroed: bool) -> Result<Buffer> {
        device.allocator().allocate(&Request::new(device, nbytes, pinned)?.zeroed(zeroed))
    }
}

impl View {
    /// A dense array in new memory; see [`Buffer::allocate`].
    pub fn allocate(
        device: &Device,
        shape: &[usize],
        dtype: DType,
        pinned: bool,
        zeroed: bool,
    ) -> Result<View> {
        let layout = Layout::dense(shape, dtype.size())?;
        View::new(Buffer::allocate(device, layout.nbytes(), pinned, zeroed)?, 0, layout, dtype)
    }
}

impl<'a> Allocator<'a> {
    /// Allocates a buffer. It can wait for a GPU if memory is short, if the buffer must be zeroed,
    /// or if much dropped memory has yet to be freed.
    pub fn allocate(self, request: &Request) -> Result<Buffer> {
        let supplier = self.supplier(request.place)?;
        if request.usage.contains(BufferUsage::SHARING) {
            let create = || sharing::create(supplier, request);
            let (file, block) = self.heap.making_room(create)?;
            let tally = self.heap.tally(request);
            return Ok(sharing::adopt(
                self.home(request).clone(),
                request,
                file,
                block,
                Some(tally),
            ));
        }
        self.heap.allocate(supplier, request, self.home(request))
    }

    /// Allocates only if that takes microseconds and waits for nothing, so the caller may hold the
    /// GIL. Otherwise it returns `None`.
    pub fn allocate_if_brief(self, request: &Request) -> Result<Option<Buffer>> {
        let is_small = request.nbytes <= BRIEF_BYTES;
        if request.usage.contains(BufferUsage::SHARING) {
            return Ok(None);
        }
        if request.place == Place::Host && is_small {
            return self.allocate(request).map(Some);
        }
        let may_open_gpu = request.place == Place::Pinned && self.device.kind() == DeviceKind::Cpu;
        if may_open_gpu || self.heap.must_write(request) {
            return Ok(None);
        }
        self.heap.reuse(self.supplier(request.place)?, request, self.home(request))
    }

    /// Gives cached, idle and dropped memory back to the system. That can wait for every GPU. It
    /// then fails if the debug layer has found an overrun.
    pub fn trim(self) -> Result<()> {
        if self.device.kind() == DeviceKind::Cpu {
            return self.heap.trim(self.heap.pinner.existing().copied().unwrap_or(HOST));
        }
        self.device.check_may_wait("waiting")?;
        self.heap.trim(self.device.supplier())
    }

    pub fn statistics(self) -> Statistics {
        self.heap.statistics()
    }

    /// The names of its layers, from the lowest up.
    pub fn layers(self) -> Vec<&'static str> {
        self.heap.layers().collect()
    }

    fn supplier(self, place: Place) -> Result<&'static dyn Supplier> {
        Ok(match (place, self.device.kind()) {
            (Place::Host, _) => HOST,
            (_, DeviceKind::Cpu) => {
                let supplier = crate::gpu::gpu_in_use()
                    .map_or_else(|| Device::open(None), Device::gpu)?
                    .supplier();
                *self.heap.pinner.get_or(|| supplier)
            }
            _ => self.device.supplier(),
        })
    }

    /// The device that a new buffer belongs to. For host memory that is the CPU.
    fn home(self, request: &Request) -> &'a Device {
        let is_own = request.place == Place::Device || self.device.kind() == DeviceKind::Cpu;
        if is_own { self.device } else { Device::cpu() }
    }
}
