//! What the C++ API needs from Python when it is part of the Python module.
//!
//! In a C++ program nothing is set here, and these functions do nothing of their own.

use std::sync::{Arc, OnceLock};

/// Holds the functions that the Python module provides. Any thread may call them, whether or not it
/// holds the GIL.
pub struct Interpreter {
    /// Runs a closure once. If this thread holds the GIL, it is released meanwhile.
    pub without_gil: fn(&mut dyn FnMut()),
    /// Returns the path of the Python span that this thread is in, if the thread holds the GIL.
    pub current_span: fn() -> Option<Arc<str>>,
}

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

/// Installs Python's functions. From then on Python ends pending work at the exit, and this crate's
/// exit handler does nothing.
pub fn set(interpreter: Interpreter) {
    INTERPRETER.get_or_init(|| interpreter);
}

pub(crate) fn is_set() -> bool {
    INTERPRETER.get().is_some()
}

/// Runs `body` without the GIL. Anything that can block or that asks the driver needs this, because
/// it may have to wait for a stream, and that stream may be waiting for a Python function.
#[inline]
pub(crate) fn without_gil<T>(body: impl FnOnce() -> T) -> T {
    let Some(interpreter) = INTERPRETER.get() else { return body() };
    let (mut body, mut value) = (Some(body), None);
    (interpreter.without_gil)(&mut || value = body.take().map(|body| body()));
    value.expect("the interpreter runs the closure once")
}

pub(crate) fn current_span() -> Option<Arc<str>> {
    INTERPRETER.get().and_then(|interpreter| (interpreter.current_span)())
}
