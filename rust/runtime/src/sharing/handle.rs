//! The bytes that name a shareable buffer, and those that describe it to whoever opens it.

use anyhow::Result;

use crate::memory::BufferUsage;
use crate::{fail, require};

const MAGIC_BYTES: usize = 7;
/// The version of the format of both a handle and a description.
const VERSION: u8 = 1;
const HANDLE_BYTES: usize = MAGIC_BYTES + 1 + 2 * size_of::<Name>();

/// What the memory of a handle is for.
#[derive(Clone, Copy)]
pub(crate) enum Exported {
    Buffer,
    Semaphore,
}

impl Exported {
    fn magic(self) -> &'static [u8; MAGIC_BYTES] {
        match self {
            Exported::Buffer => b"hlshare",
            Exported::Semaphore => b"hlsemap",
        }
    }

    pub(super) fn noun(self) -> &'static str {
        match self {
            Exported::Buffer => "buffer",
            Exported::Semaphore => "semaphore",
        }
    }
}

/// A random number that names a socket.
pub(super) type Name = u128;

pub(super) struct Handle {
    /// The socket that every holder of the buffer answers.
    pub name: Name,
    /// A socket that the exporter answers once, even if it has dropped the buffer.
    pub courier: Option<Name>,
}

impl Handle {
    pub fn to_bytes(&self, kind: Exported) -> Vec<u8> {
        let names = [self.name, self.courier.unwrap_or(0)].map(Name::to_le_bytes);
        [kind.magic().as_slice(), &[VERSION], names.as_flattened()].concat()
    }

    pub fn parse(bytes: &[u8], kind: Exported) -> Result<Handle> {
        require!(
            bytes.starts_with(kind.magic()) || kind.magic().starts_with(bytes),
            Value,
            "these {} bytes are not a {noun}'s handle; pass the result of a {noun}'s export()",
            bytes.len(),
            noun = kind.noun()
        );
        if let Some(&version) = bytes.get(MAGIC_BYTES).filter(|&&version| version != VERSION) {
            fail!(
                Value,
                "the handle has format {version}, and this hostline reads {VERSION}; use one \
                 release in both processes"
            );
        }
        let ([name, courier], []) = bytes.get(MAGIC_BYTES + 1..).unwrap_or_default().as_chunks()
        else {
            fail!(
                Value,
                "the handle has {} bytes instead of {HANDLE_BYTES}, so it is truncated or padded; \
                 pass exactly what export() returned",
                bytes.len()
            );
        };
        let courier = Some(Name::from_le_bytes(*courier)).filter(|&name| name != 0);
        Ok(Handle { name: Name::from_le_bytes(*name), courier })
    }
}

pub(super) struct Description {
    pub nbytes: usize,
    pub capacity: usize,
    pub usage: BufferUsage,
    /// The UUID of the GPU that holds the memory, since ordinals differ between processes.
    pub gpu: Option<String>,
}

impl Description {
    pub fn to_bytes(&self) -> Vec<u8> {
        let sizes = [self.nbytes, self.capacity].map(usize::to_le_bytes);
        let gpu = self.gpu.as_deref().unwrap_or_default();
        [sizes.as_flattened(), &[self.usage.bits()], gpu.as_bytes()].concat()
    }

    pub fn parse(bytes: &[u8]) -> Option<Description> {
        let (nbytes, rest) = bytes.split_first_chunk()?;
        let (capacity, rest) = rest.split_first_chunk()?;
        let (usage, gpu) = rest.split_first()?;
        let (nbytes, capacity) = (usize::from_le_bytes(*nbytes), usize::from_le_bytes(*capacity));
        let gpu = Some(str::from_utf8(gpu).ok()?.to_owned()).filter(|uuid| !uuid.is_empty());
        let usage = BufferUsage::from_bits(*usage)?;
        (nbytes <= capacity).then_some(Description { nbytes, capacity, usage, gpu })
    }
}
