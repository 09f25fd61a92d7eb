//! Ends pending work when a C++ program exits.

use std::io::Write;
use std::sync::Once;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hostline_runtime::exit::{self, Ending};
use hostline_runtime::threads::pool;
use hostline_runtime::{Deadline, gpu};

use crate::foreign::retire_reaper;

/// Counts the callbacks of `Task::on_done` that have not started yet.
pub static WAITING_CALLBACKS: AtomicUsize = AtomicUsize::new(0);

/// Registers hostline's exit handler. Call it whenever work is left pending. Exit handlers run
/// newest first, so this one runs before the destructors of the statics that existed when the first
/// work was queued. It is registered once more after a GPU has opened, so that it also runs before
/// CUDA's own handlers.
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
            gpu::close(Deadline::after(exit::STEP));
            // A function that has called `exit` can never finish, nor can the work behind it.
            _ = exit::finish_work(if pool::on_worker() { Ending::Abrupt } else { Ending::Normal });
            exit::shut_down();
            name_dropped_callbacks();
            retire_reaper(exit::STEP);
        });
    });
}

/// Warns of the `on_done` callbacks that will never run. Once the driver is closed, nothing shows
/// that a GPU has written a call's outputs, so the call's task is never done.
fn name_dropped_callbacks() {
    if let count @ 1.. = WAITING_CALLBACKS.load(Relaxed) {
        _ = writeln!(
            std::io::stderr(),
            "hostline: the exit drops {count} done callback(s) whose tasks are not known to be done; \
             synchronize a GPU's streams before main returns"
        );
    }
}
