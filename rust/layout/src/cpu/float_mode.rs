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
    // The upper half says how the x87's mode, which `long double` and the C library follow, differs
    // from its default.
    const X87_DEFAULT: u16 = 0x037f;
    let (sse, x87) = (mode as u32, (mode >> 32) as u16 ^ X87_DEFAULT);
    let (mut previous, mut previous_x87) = (0u32, 0u16);
    // SAFETY: each instruction touches one of the four words, and `mode` has no reserved bit set.
    unsafe {
        asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut previous, in(reg) &sse, options(nostack));
        asm!("fnstcw [{}]", in(reg) &mut previous_x87, options(nostack));
        if previous_x87 != x87 {
            asm!("fnclex", "fldcw [{}]", in(reg) &x87, options(nostack));
        }
    }
    u64::from(previous) | u64::from(previous_x87 ^ X87_DEFAULT) << 32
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
