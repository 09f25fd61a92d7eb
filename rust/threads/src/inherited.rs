//! What a thread inherits from whichever thread happens to start it, and a function can change.

use rustix::thread::{sched_getaffinity, sched_setaffinity};

/// Gives this thread the main thread's CPUs, and has it block no signal that the main one takes.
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

/// Returns the former mask. Each signal is a bit.
fn change_signal_mask(how: i32, signals: u64) -> u64 {
    let mut former = 0u64;
    // SAFETY: the kernel reads and writes one word each, and both are locals.
    unsafe {
        libc::syscall(libc::SYS_rt_sigprocmask, how, &signals, &mut former, size_of::<u64>())
    };
    former
}
