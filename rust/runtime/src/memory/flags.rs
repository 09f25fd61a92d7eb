//! Where memory lies, and what it may be used for.

use bitflags::bitflags;

use super::Place;

bitflags! {
    /// Whose memory it is, and who can reach it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct MemoryType: u8 {
        const HOST_LOCAL = 1;
        const HOST_VISIBLE = 2;
        const DEVICE_LOCAL = 4;
        const DEVICE_VISIBLE = 8;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct BufferUsage: u8 {
        /// Copies, fills and calls.
        const TRANSFER = 1;
        /// Direct access by the host. Only host-visible memory keeps it.
        const MAPPING = 2;
        /// Export to other processes.
        const SHARING = 4;
        const DEFAULT = Self::TRANSFER.bits() | Self::MAPPING.bits();
    }
}

impl Place {
    /// The memory type of a buffer in this place, unless its request named a type.
    pub(super) fn memory_type(self) -> MemoryType {
        match self {
            Place::Host => MemoryType::all(),
            Place::Pinned => MemoryType::all() - MemoryType::DEVICE_LOCAL,
            Place::Device => MemoryType::DEVICE_LOCAL | MemoryType::DEVICE_VISIBLE,
        }
    }

    /// The part of `usage` that memory here can serve.
    pub(super) fn allowing(self, usage: BufferUsage) -> BufferUsage {
        if self == Place::Device { usage - BufferUsage::MAPPING } else { usage }
    }
}

/// Writes flags as Python does, such as `TRANSFER | MAPPING`.
pub fn flag_names<F: bitflags::Flags>(flags: F) -> String {
    flags.iter_names().map(|(name, _)| name).collect::<Vec<_>>().join(" | ")
}
