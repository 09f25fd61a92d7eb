//! The lowest layer: Python objects, the GIL, exceptions, and the interpreter's fork and exit.
//!
//! Nothing here knows about arrays, streams or calls.

pub mod cached;
pub mod class;
pub mod collector;
pub mod convert;
mod create;
pub mod error;
pub mod exit;
pub mod fork;
pub mod gil;
pub mod gil_holder;
pub mod hooks;
pub mod kept_failure;
pub mod object;

pub use error::{Raised, guard};
pub use gil::{Gil, Held, NeedsGil, with_gil, without_gil};
pub use object::Object;
