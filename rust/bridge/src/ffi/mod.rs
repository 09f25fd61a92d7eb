//! Each file here holds one cxx module, which C++ includes as `hostline/bridge/<file>.rs.h`.

mod bench;
mod buffer;
pub mod call;
pub mod cause;
mod copy;
pub mod device;
mod dtype;
pub mod error;
pub mod run;
mod span;
mod submit;
pub mod timeline;
pub mod view;
