//! What is asked of an allocator, checked against its device.

use anyhow::Result;

use super::{BufferUsage, MemoryType, Place, flag_names};
use crate::{Device, DeviceKind, require};

/// A checked request for memory. Use it only with the device that it was made for.
#[derive(Clone, Copy)]
pub struct Request {
    pub(crate) nbytes: usize,
    pub(crate) place: Place,
    pub(crate) memory_type: MemoryType,
    pub(crate) usage: BufferUsage,
    pub(crate) zeroed: bool,
}

impl Request {
    /// Asks for the device's own memory, or with `pinned` for host memory that GPUs copy at full
    /// speed. Pinned memory belongs to the CPU device, and is ordinary memory where there is no
    /// GPU.
    pub fn new(device: &Device, nbytes: usize, pinned: bool) -> Result<Request> {
        require!(
            isize::try_from(nbytes).is_ok(),
            Value,
            "a buffer of {nbytes} bytes overflows 63 bits; ask for less"
        );
        let place = match (pinned, device.kind()) {
            (true, _) => Place::Pinned,
            (false, DeviceKind::Cpu) => Place::Host,
            (false, _) => Place::Device,
        };
        let (memory_type, usage) = (place.memory_type(), place.allowing(BufferUsage::DEFAULT));
        Ok(Request { nbytes, place, memory_type, usage, zeroed: false })
    }

    /// Asks for memory that has at least the flags of `memory_type`. `None` means the device's own
    /// memory.
    pub fn with_flags(
        device: &Device,
        nbytes: usize,
        memory_type: Option<MemoryType>,
        usage: BufferUsage,
    ) -> Result<Request> {
        let mut request = Request::new(device, nbytes, false)?;
        if let Some(wanted) = memory_type {
            (request.place, request.memory_type) = locate(device, wanted)?;
        }
        request.usage = request.place.allowing(usage);
        require!(
            !usage.is_empty(),
            Value,
            "usage has no flags set; give at least one, such as BufferUsage.DEFAULT"
        );
        require!(
            request.usage == usage || usage.contains(BufferUsage::DEFAULT),
            Value,
            "usage is {}, but the host cannot map the memory of {device}; ask for memory_type \
             HOST_VISIBLE | DEVICE_VISIBLE",
            flag_names(usage)
        );
        Ok(request)
    }

    pub fn place(&self) -> Place {
        self.place
    }

    /// Asks for zeroed memory. The zeros are in place when the allocation returns.
    pub fn zeroed(self, zeroed: bool) -> Request {
        Request { zeroed, ..self }
    }

    pub fn shareable(mut self, shareable: bool) -> Request {
        self.usage.set(BufferUsage::SHARING, shareable);
        self
    }
}

fn locate(device: &Device, wanted: MemoryType) -> Result<(Place, MemoryType)> {
    const HOST: MemoryType = MemoryType::HOST_LOCAL.union(MemoryType::HOST_VISIBLE);
    require!(!wanted.is_empty(), Value, "memory_type has no flags set; give at least one, or None");
    if device.kind() == DeviceKind::Cpu {
        return Ok((Place::Host, wanted | HOST | MemoryType::DEVICE_VISIBLE));
    }
    if HOST.contains(wanted) {
        return Ok((Place::Host, HOST));
    }
    let place = if wanted.intersects(HOST) { Place::Pinned } else { Place::Device };
    require!(
        place.memory_type().contains(wanted),
        Value,
        "{device} has no memory of type {}; use DEVICE_LOCAL for its own, or HOST_VISIBLE | \
         DEVICE_VISIBLE for pinned memory",
        flag_names(wanted)
    );
    Ok((place, place.memory_type()))
}
