//! Functions that run in a child process, which Python knows as `Isolated`.
//!
//! Parent and child share one anonymous file, which has three kinds of content:
//!
//! - Its first word says where the current child's channels start.
//! - A *channel* carries one request at a time to one thread of the child, and carries its reply
//!   back. Each child has a range of the file for its channels.
//! - The *arena* is the rest. Calls put their arrays there, so that both processes reach them.
//!
//! A call goes from `function` through `connection` and `channel` to the child's `server`. No step
//! in the parent needs an interpreter, so the parent's GIL cannot delay a call.

mod arena;
mod channel;
mod connection;
mod function;
mod pages;
mod process;
mod server;
mod signals;
mod space;
mod wire;

pub use connection::close_all;
pub use function::{Fed, RemoteFunction, Returned};
pub use process::Process;
pub use server::{Handler, Job, serve};
pub use wire::{Thrown, append, to_vec};
