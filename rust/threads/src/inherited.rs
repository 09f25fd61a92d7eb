//! A new thread inherits its CPUs and its signal mask from whichever thread starts it, and a host
//! function can change them too. Neither may stick to a worker that then serves other streams.

use rustix::thread::{sched_getaffinity, sched_setaffinity};

/// Gives this thread the main thread's CPUs, and unblocks the signals that the main thread accepts.
pub(crate) fn follow_main_thread() {
    let main = rustix::process::getpid();
    _ = sched_getaffinity(Some(main)).and_then(|cpus| sched_setaffinity(None, &cpus));
    if change_signal_mask(libc::SIG_BLOCK, 0) != 0 {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let blocked = status.lines().find_map(|line| line.strip_prefix("SigBlk:"));
        let blocked = blocked.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
        blocked.map(|blocked| change_signal_mask(libc::SIG_UNBLOCK, !blocked));
    }
}

/// Changes this thread's signal mask, and returns the former one. Each signal is one bit.
fn change_signal_mask(how: i32, signals: u64) -> u64 {
    let mut former = 0u64;
    // SAFETY: the kernel reads and writes one word each, and both are locals.
    unsafe {
        libc::syscall(libc::SYS_rt_sigprocmask, how, &signals, &mut former, size_of::<u64>())
    };
    former
}
