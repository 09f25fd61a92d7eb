//! A thread's floating-point mode, which other libraries change: `torch.set_flush_denormal` does,
//! and so does loading code that was built with `-ffast-math`. New threads inherit it.

use std::arch::asm;
use std::marker::PhantomData;

/// Keeps this thread in IEEE's default mode until it is dropped: rounding to nearest even, with
/// subnormal numbers, and without traps.
pub struct DefaultFloatMode {
    previous: u64,
    stays_on_thread: PhantomData<*const ()>,
}

impl DefaultFloatMode {
    #[inline]
    pub fn enter() -> DefaultFloatMode {
        let default = if cfg!(target_arch = "x86_64") { 0x1f80 } else { 0 };
        DefaultFloatMode { previous: replace(default), stays_on_thread: PhantomData }
    }
}

impl Drop for DefaultFloatMode {
    #[inline]
    fn drop(&mut self) {
        replace(self.previous);
    }
}

#[cfg(target_arch = "x86_64")]
#[inline]
pub(super) fn replace(mode: u64) -> u64 {
    let (mode, mut previous) = (mode as u32, 0u32);
    // SAFETY: each instruction touches one of the two words, and `mode` has no reserved bit set.
    unsafe {
        asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut previous, in(reg) &mode, options(nostack))
    };
    previous.into()
}

#[cfg(target_arch = "aarch64")]
#[inline]
pub(super) fn replace(mode: u64) -> u64 {
    let previous;
    // SAFETY: the register holds only the mode, and any thread may set its own.
    unsafe {
        asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) previous, in(reg) mode, options(nostack))
    };
    previous
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(super) fn replace(mode: u64) -> u64 {
    mode
}
