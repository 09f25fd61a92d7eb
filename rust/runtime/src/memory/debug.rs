//! The allocator's debug layer. It fills new and freed memory with known bytes, and puts a guard on
//! each side of a buffer to detect overruns.

use std::sync::Mutex;

use anyhow::Result;

use super::{Block, Supplier};
use crate::threads::lock;
use crate::threads::process::PerProcess;
use crate::{Kind, failure};

/// A guard is as long as the alignment of a GPU's memory, so a buffer behind one stays aligned.
pub(super) const GUARD_BYTES: usize = 256;
const GUARD: u8 = 0xFD;
const NEW: u8 = 0xCD;
const FREED: u8 = 0xDD;

/// Writes and checks the guards. Each method takes a block that no work uses, and that holds a
/// guard, `nbytes` and another guard. `memory` reads and writes that block.
#[derive(Default)]
pub(super) struct Guards {
    first_unseen: PerProcess<Mutex<Option<String>>>,
}

impl Guards {
    pub fn arm(memory: &dyn Supplier, block: &Block, nbytes: usize, zeroed: bool) -> Result<()> {
        let [before, after] = guards(block, nbytes);
        // SAFETY: the three ranges lie in the block.
        unsafe {
            memory.set(before, GUARD, GUARD_BYTES)?;
            memory.set(before + GUARD_BYTES, if zeroed { 0 } else { NEW }, nbytes)?;
            memory.set(after, GUARD, GUARD_BYTES)
        }
    }

    /// Reports a write to a guard, and poisons the buffer.
    pub fn inspect(&self, memory: &dyn Supplier, block: &Block, nbytes: usize) -> Result<()> {
        let start = block.address + GUARD_BYTES;
        for guard in guards(block, nbytes) {
            let mut bytes = [0; GUARD_BYTES];
            // SAFETY: the guard lies in the block.
            unsafe { memory.read(guard, &mut bytes)? };
            if let Some(index) = bytes.iter().position(|&byte| byte != GUARD) {
                let offset = (guard + index) as isize - start as isize;
                let message = format!(
                    "the guard of the buffer of {nbytes} bytes at {start:#x} was overwritten at \
                     offset {offset}; keep writes inside the buffer"
                );
                failure::print(format!("{message}\n"), true);
                lock(self.first_unseen.get()).get_or_insert(message);
            }
        }
        // SAFETY: the buffer lies in the block.
        unsafe { memory.set(start, FREED, nbytes) }
    }

    /// Fails with the first overrun found since the last call.
    pub fn raise_unseen(&self) -> Result<()> {
        lock(self.first_unseen.get()).take().map_or(Ok(()), |text| Err(Kind::Runtime.error(text)))
    }
}

fn guards(block: &Block, nbytes: usize) -> [usize; 2] {
    assert!(nbytes + 2 * GUARD_BYTES <= block.capacity);
    [block.address, block.address + GUARD_BYTES + nbytes]
}
