//! Everything in hostline that owns Python objects. The nanobind shim calls the modules in [`ffi`].
//!
//! The modules are layers, and each may use only those to its left:
//!
//! interpreter ← streams ← array ← calls ← xla ← ffi

pub mod array;
pub mod calls;
pub mod ffi;
pub mod interpreter;
pub mod streams;
pub mod xla;

pub use interpreter::{Gil, Held, NeedsGil, Object, Raised, guard, with_gil, without_gil};
