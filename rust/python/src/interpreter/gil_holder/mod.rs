//! Which thread held the GIL when a call timed out for want of it, and where.
//!
//! The place is read at the timeout, without the GIL. Later would be too late: after a subscript or
//! an operator, a thread runs on into other lines and functions before it lets go. Only the thread's
//! name waits for the GIL.

mod interpreter;

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use hostline_runtime::calls::{GilHolder, set_gil_witness};
use hostline_runtime::threads::lock;
use hostline_runtime::threads::process::PerProcess;

use crate::Gil;
use crate::interpreter::hooks;
use interpreter::{Frame, Interpreter, Thread};

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();
static UNNAMED: PerProcess<Mutex<Vec<Arc<Holder>>>> = PerProcess::new();
static HAS_UNNAMED: AtomicBool = AtomicBool::new(false);

struct Holder {
    thread: Thread,
    name: OnceLock<String>,
    innermost: Option<Frame>,
    /// The innermost frame of the user's own code, if that is another.
    caller: Option<Frame>,
}

/// Has timeouts name the holder, where this Python has a GIL and is a version that can be read.
pub(crate) fn start(gil: Gil) {
    if let Some(interpreter) = Interpreter::current(gil) {
        _ = INTERPRETER.set(interpreter);
        set_gil_witness(find);
    }
}

/// Any thread may call it, and it never waits for the GIL.
fn find() -> Option<GilHolder> {
    let reader = INTERPRETER.get()?.reader()?;
    let thread = reader.gil_holder()?;
    let is_library = |frame: &Frame| {
        ["-packages/", "/lib/python3", "<frozen ", "<shim>"]
            .iter()
            .any(|it| frame.file.contains(it))
    };
    let mut frames = reader.frames(&thread);
    let innermost = frames.next();
    let caller =
        innermost.as_ref().is_some_and(is_library).then(|| frames.find(|it| !is_library(it)));
    let holder = Holder { thread, name: OnceLock::new(), innermost, caller: caller.flatten() };
    let (holder, mut unnamed) = (Arc::new(holder), lock(UNNAMED.get()));
    unnamed.push(holder.clone());
    HAS_UNNAMED.store(true, Ordering::Relaxed);
    Some(holder)
}

/// Gives holders the names of their threads. Call it soon after a timeout, and before showing one.
#[inline]
pub(crate) fn name_threads(gil: Gil) {
    #[cold]
    fn name_all(gil: Gil) {
        // They stay listed meanwhile, since another thread may take the GIL and show one.
        let holders = lock(UNNAMED.get()).clone();
        holders.iter().for_each(|holder| _ = holder.ask_name(gil));
        let mut unnamed = lock(UNNAMED.get());
        unnamed.retain(|holder| !holders.iter().any(|named| Arc::ptr_eq(named, holder)));
        HAS_UNNAMED.store(!unnamed.is_empty(), Ordering::Relaxed);
    }
    if HAS_UNNAMED.load(Ordering::Relaxed) {
        name_all(gil);
    }
}

impl Holder {
    fn ask_name(&self, gil: Gil) -> Result<()> {
        let ids = [&gil.uint(self.thread.ident)?, &gil.uint(self.thread.native_id.unwrap_or(0))?];
        let name = hooks::NAME_OF_THREAD.get(gil)?.call(&ids)?;
        if let Some(name) = name.optional() {
            _ = self.name.set(name.escaped());
        }
        Ok(())
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.name.get(), self.thread.native_id) {
            (Some(name), _) => write!(f, "Thread \"{name}\"")?,
            (None, Some(id)) if id == u64::from(std::process::id()) => {
                f.write_str("The main thread")?
            }
            (None, id) => write!(f, "Thread {}", id.unwrap_or(self.thread.ident))?,
        }
        match (&self.innermost, &self.caller) {
            (Some(innermost), Some(caller)) => write!(f, " (in {innermost}, under {caller})"),
            (Some(innermost), None) => write!(f, " (in {innermost})"),
            (None, _) => Ok(()),
        }
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}:{}", self.function, self.file, self.line)
    }
}
