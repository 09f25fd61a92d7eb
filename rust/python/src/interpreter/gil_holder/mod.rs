//! Which thread held the GIL when a call timed out for want of it, and where that thread was.
//!
//! The watchdog notes the thread at the timeout, without the GIL. The place is found afterwards.
//! The worker that waits for the GIL has asked the holder to give it up, so the holder stops as
//! soon as its blocking call returns. `sys._current_frames()` then shows it at that line.

mod private;

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use hostline_runtime::calls::{GilHolder, set_gil_witness};
use hostline_runtime::threads::lock;
use hostline_runtime::threads::process::PerProcess;

use super::hooks;
use crate::Gil;
use private::ThreadStates;

static STATES: OnceLock<ThreadStates> = OnceLock::new();
/// The holders that [`describe_new`] has yet to describe.
static NEW: PerProcess<Mutex<Vec<Arc<Holder>>>> = PerProcess::new();
static HAS_NEW: AtomicBool = AtomicBool::new(false);

struct Holder {
    ident: u64,
    /// The thread's name and place, as the subject of a sentence.
    description: OnceLock<String>,
}

/// Has timeouts name the holder, if this Python has a GIL and is a version whose threads can be
/// read.
pub(crate) fn start(gil: Gil) {
    if let Some(states) = ThreadStates::of_this_python(gil) {
        _ = STATES.set(states);
        set_gil_witness(find);
    }
}

/// Any thread may call it, and it never waits for the GIL.
fn find() -> Option<GilHolder> {
    let holder =
        Arc::new(Holder { ident: STATES.get()?.gil_holder()?, description: OnceLock::new() });
    let mut new = lock(NEW.get());
    new.push(holder.clone());
    HAS_NEW.store(true, Ordering::Relaxed);
    Some(holder)
}

/// Describes the holders that were found since the last time. Call it right after getting the GIL,
/// before they can move on, and again before showing an error.
#[inline]
pub(crate) fn describe_new(gil: Gil) {
    #[cold]
    fn describe_all(gil: Gil) {
        // They stay listed meanwhile, since another thread may take the GIL and show one.
        let holders = lock(NEW.get()).clone();
        holders.iter().for_each(|holder| _ = holder.describe(gil));
        let mut new = lock(NEW.get());
        new.retain(|holder| !holders.iter().any(|done| Arc::ptr_eq(done, holder)));
        HAS_NEW.store(!new.is_empty(), Ordering::Relaxed);
    }
    if HAS_NEW.load(Ordering::Relaxed) {
        describe_all(gil);
    }
}

impl Holder {
    fn describe(&self, gil: Gil) -> Result<()> {
        let description = hooks::DESCRIBE_THREAD.get(gil)?.call(&[&gil.uint(self.ident)?])?;
        _ = self.description.set(description.escaped());
        Ok(())
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.description.get() {
            Some(description) => f.write_str(description),
            None => write!(f, "Thread {}", self.ident),
        }
    }
}
