//! The end of the process.

use std::time::Duration;

use crate::backend::gpu;
use crate::threads::timeline::wait_for_all;
use crate::threads::{pool, process, streams, wait, watchdog};
use crate::{Deadline, failure, ops, profile};

/// How long the streams get to run out once their calls fail at once.
const AFTER_FAILING: Duration = Duration::from_millis(500);
const LAST_RELEASES: Duration = Duration::from_millis(250);

/// Gives pending work `grace` to finish, then fails what is left and every later call. No function
/// starts afterwards, though one may still be running, and the GPUs' driver is called no more. Call
/// it holding no lock that a function needs.
///
/// Once `main` has returned, the driver may be gone already: call [`gpu::close`] first.
pub fn shut_down(grace: Duration) {
    let drain = |time| {
        let deadline = Deadline::after(time);
        let queues_idle = ops::wait_for_active(deadline).unwrap_or(false);
        let gpus_idle = gpu::wait_for_calls(deadline);
        // The first wait lets streams pass their notifications, and the second waits for those.
        (0..2).all(|_| wait_for_all(&streams::unfinished_on_host(), deadline).unwrap_or(false))
            && gpus_idle
            && queues_idle
    };
    let drained = drain(grace);
    process::begin_exit();
    if !drained {
        watchdog::expire_all();
        drain(AFTER_FAILING);
    }
    profile::flush_all();
    // What these refer to, such as a script's globals, can now be finalised.
    process::let_go_of_all();
    gpu::close(Deadline::after(LAST_RELEASES));
    failure::print_unseen();
    // A worker lets go of what it ran only just after the work shows as done.
    _ = wait::poll(Deadline::after(LAST_RELEASES), || Ok(pool::is_idle()));
}
