//! The Rust side of hostline's C++ API. [`ffi`] has one cxx module for each topic.
//!
//! This crate is linked into the static library for C++ programs, and into the Python module for
//! extensions. All that it knows of Python is in [`interpreter`].

mod error;
mod exit;
pub mod ffi;
pub mod foreign;
pub mod interpreter;

pub use error::{CxxError, catch_panic, in_operation};
