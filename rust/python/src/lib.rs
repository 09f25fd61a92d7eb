//! Everything in hostline that owns Python objects. The nanobind shim calls the modules in [`ffi`].

pub mod array;
pub mod cached;
pub mod calls;
pub mod collector;
pub mod convert;
mod create;
pub mod dtype;
pub mod error;
mod exit;
pub mod ffi;
mod fork;
pub mod frameworks;
pub mod gil;
mod gil_holder;
pub mod numbers;
pub mod numpy;
pub mod object;
pub mod operands;
pub mod streams;
pub mod xla;

pub use error::{Raised, guard};
pub use gil::{Deferred, Gil, Held, with_gil, without_gil};
pub use object::Object;
