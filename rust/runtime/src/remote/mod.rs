//! Functions that live in a child process, and are reached through memory shared with it.
//!
//! One anonymous file holds all that the two share. Most of it is the *arena*, where calls stage
//! their arrays. Each child also gets a range for its *channels*, each of which carries one request
//! at a time to one of its threads; the file's first word says where. No step in the parent needs an
//! interpreter.

mod arena;
mod channel;
mod connection;
mod function;
mod pages;
mod process;
mod server;
mod wire;

pub use connection::close_all;
pub use function::{Fed, RemoteFunction, Returned};
pub use process::Process;
pub use server::{Handler, Job, serve};
pub use wire::{Thrown, append, to_vec};
