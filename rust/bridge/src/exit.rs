//! Ends pending work when a C++ program exits.

use std::sync::Once;
use std::time::Duration;

use hostline_runtime::{Deadline, gpu, shut_down};

use crate::foreign::retire_reaper;

const FOR_WORK: Duration = Duration::from_secs(2);
const FOR_DESTRUCTORS: Duration = Duration::from_millis(500);

/// Call it whenever work is left pending. Exit handlers run newest first, so this one runs before the
/// destructors of the statics that the first work may use, and before CUDA's own handlers.
#[inline]
pub fn prepare() {
    static BEFORE_AND_AFTER_CUDA: [Once; 2] = [const { Once::new() }; 2];
    // SAFETY: the C library runs the handler at the exit, or before this code is unloaded.
    let register = || _ = unsafe { libc::atexit(end) };
    BEFORE_AND_AFTER_CUDA[usize::from(gpu::is_open())].call_once(register);
}

extern "C" fn end() {
    // In Python this handler comes too late, so the interpreter has done all of this itself.
    if crate::interpreter::is_set() {
        return;
    }
    static ENDED: Once = Once::new();
    ENDED.call_once(|| {
        _ = std::panic::catch_unwind(|| {
            // The driver may have shut itself down already. Calls still get their answers.
            gpu::close(Deadline::after(FOR_DESTRUCTORS));
            shut_down(FOR_WORK);
            retire_reaper(FOR_DESTRUCTORS);
        });
    });
}
