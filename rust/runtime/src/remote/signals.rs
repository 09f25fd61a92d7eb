//! Lets the child outlive the signals that its parent outlives.
//!
//! SLURM and systemd send their warnings to every process of a job. A parent that handles such a
//! signal, to save a checkpoint say, still needs the state that is in its child. The parent may set
//! its handler at any time, so the child looks only when the signal arrives.

use std::ffi::{CString, c_int};
use std::sync::OnceLock;

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, getpid};

/// The signals that other programs send, and that end a process by default.
const SIGNALS: [c_int; 8] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGTERM,
    libc::SIGXCPU,
];

/// This process, and the path of its parent's status.
static FAMILY: OnceLock<(Pid, CString)> = OnceLock::new();

/// Sets the handlers. The child's own code may replace them afterwards.
pub(super) fn follow_parent() {
    let path = format!("/proc/{}/status", std::os::unix::process::parent_id());
    _ = FAMILY.set((getpid(), CString::new(path).expect("the path has no zero byte")));
    for signal in SIGNALS {
        // SAFETY: the handler allocates nothing and takes no lock.
        unsafe { libc::signal(signal, handle as *const () as libc::sighandler_t) };
    }
}

extern "C" fn handle(signal: c_int) {
    if !does_parent_outlive(signal).unwrap_or(false) {
        // SAFETY: a handler may make both calls. The signal ends the process on return.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}

fn does_parent_outlive(signal: c_int) -> Option<bool> {
    // A process that the child forks inherits the handler, and must still die of `terminate`.
    let (_, path) = FAMILY.get().filter(|(pid, _)| *pid == getpid())?;
    let file = rustix::fs::open(path.as_c_str(), OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut status = [0; 8192];
    let length = rustix::io::read(file, &mut status).ok()?;
    let mut masks = status[..length].split(|&byte| byte == b'\n').filter_map(|line| {
        let digits = line.strip_prefix(b"SigIgn:").or(line.strip_prefix(b"SigCgt:"))?;
        u64::from_str_radix(str::from_utf8(digits).ok()?.trim(), 16).ok()
    });
    Some(masks.any(|mask| mask >> (signal - 1) & 1 == 1))
}
