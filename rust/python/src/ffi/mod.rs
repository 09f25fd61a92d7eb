//! Each file here holds one cxx module, which the shim includes as `hostline/python/<file>.h`.

pub mod allocator;
pub mod bench;
pub mod buffer;
pub mod call;
pub mod commands;
pub mod copy;
pub mod device;
pub mod driver;
pub mod exit;
pub mod extension;
pub mod isolated;
pub mod module;
pub mod profile;
pub mod queue;
pub mod sharing;
pub mod span;
pub mod steps;
pub mod submit;
pub mod timeline;
pub mod view;
pub mod waiting;
pub mod xla;
