//! Each file here holds one cxx module, which C++ includes as `hostline/bridge/<file>.h`.

#[cfg(feature = "api")]
mod bench;
#[cfg(feature = "api")]
mod buffer;
#[cfg(feature = "api")]
mod call;
#[cfg(feature = "api")]
mod cause;
#[cfg(feature = "api")]
mod copy;
#[cfg(feature = "api")]
mod device;
#[cfg(feature = "api")]
mod dtype;
pub mod error;
#[cfg(feature = "api")]
mod span;
#[cfg(feature = "api")]
mod submit;
#[cfg(feature = "api")]
mod timeline;
#[cfg(feature = "api")]
mod view;
