//! How errors reach C++. cxx carries only their text, so the error itself waits in a thread-local
//! until the C++ side has caught that text and asks for it.

use std::cell::Cell;

use anyhow::Result;
use hostline_runtime::calls;

use crate::foreign::{Exception, share};
use crate::{CxxError, catch_panic, exit, in_operation, interpreter};

#[cxx::bridge(namespace = "hostline::bridge")]
mod bridge {
    extern "Rust" {
        type Cause;
        /// Returns the cause of the `rust::Error` that this thread caught last.
        fn take_cause() -> Box<Cause>;
        /// Which run of a call failed, from 0.
        fn run(self: &Cause) -> u64;
        /// The `data` of the exception that a `Closure` threw, or 0. It lives as the cause does.
        fn exception(self: &Cause) -> usize;
        /// Whether the exception is the error itself, and not the reason why a call failed.
        fn is_direct(self: &Cause) -> bool;
    }
}

/// Holds the Rust error behind a `rust::Error`. It is empty if the thread's locals had already been
/// destroyed when the error happened.
#[derive(Default)]
pub struct Cause(pub Option<anyhow::Error>);
share!(Opaque Cause = "hostline::bridge::Cause");

thread_local!(static LAST: Cell<Cause> = Cell::default());

impl Cause {
    fn failure(&self) -> Option<&calls::Failure> {
        self.0.as_ref()?.downcast_ref()
    }

    fn run(&self) -> u64 {
        self.failure().map_or(0, calls::Failure::run)
    }

    fn exception(&self) -> usize {
        let origin = self.failure().map_or(self.0.as_ref(), calls::Failure::cause);
        origin.and_then(anyhow::Error::downcast_ref).map_or(0, Exception::address)
    }

    fn is_direct(&self) -> bool {
        self.failure().is_none()
    }
}

// The destructor of a static may call hostline when its thread's locals are gone.
fn take_cause() -> Box<Cause> {
    Box::new(LAST.try_with(Cell::take).unwrap_or_default())
}

/// Wraps the body of a bridged function that neither blocks nor asks the driver. It turns a panic
/// into an error, starts the message with `operation`, and keeps the error for [`take_cause`].
pub fn guard_brief<T>(
    operation: &'static str,
    body: impl FnOnce() -> Result<T>,
) -> Result<T, CxxError> {
    catch_panic(body).map_err(|error| {
        let error = in_operation(operation, error);
        error.downcast_ref::<calls::Failure>().inspect(|failure| failure.mark_seen());
        let text = CxxError::describing(&error);
        _ = LAST.try_with(|last| last.set(Cause(Some(error))));
        text
    })
}

/// Does what [`guard_brief`] does, for a `body` that may block or call the driver. In a Python
/// extension, it releases the GIL meanwhile.
pub fn guard<T>(operation: &'static str, body: impl FnOnce() -> Result<T>) -> Result<T, CxxError> {
    interpreter::without_gil(|| guard_brief(operation, body))
}

/// Does what [`guard`] does, for a `body` that makes a value of an opaque type.
pub fn make<T>(
    operation: &'static str,
    body: impl FnOnce() -> Result<T>,
) -> Result<Box<T>, CxxError> {
    guard(operation, body).map(Box::new)
}

/// Does what [`guard`] does, for a `body` that leaves work pending.
pub fn submit<T>(operation: &'static str, body: impl FnOnce() -> Result<T>) -> Result<T, CxxError> {
    exit::prepare();
    guard(operation, body)
}
