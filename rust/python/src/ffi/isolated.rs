//! Binds both sides of `Isolated`: the parent's handle to the child process, and the child's
//! server.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::sync::Arc;

use anyhow::Result;
use hostline_runtime::remote::{self, Process};

use crate::calls::isolated::{Host, PROCESS, PyProcess};
use crate::interpreter::convert;
use crate::{Held, Object, Raised, guard, with_gil, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;

        #[cxx_name = "wrap"]
        fn wrap_process(process: Box<PyProcess>) -> Result<Object>;
        #[cxx_name = "unwrap"]
        fn unwrap_process(object: &Object) -> *const PyProcess;
    }

    extern "Rust" {
        type PyProcess;
        fn new_process(program: &Object, args: &Object) -> Result<Box<PyProcess>>;
        fn process_id(process: &PyProcess) -> u32;
        fn process_state(process: &PyProcess) -> String;
        fn process_start(process: &PyProcess, request: &Object) -> Result<Object>;
        fn process_ask(process: &PyProcess, request: &Object) -> Result<Object>;
        fn process_close(process: &PyProcess, timeout: &Object) -> Result<()>;
        fn process_abort(process: &PyProcess);
        fn serve_parent(descriptor: i32, host: &Object) -> Result<()>;
    }
}

pub(super) fn bind_class() {
    // SAFETY: the shim's `unwrap` returns null or a pointer into its argument.
    unsafe { PROCESS.bind(bridge::wrap_process, bridge::unwrap_process) }
}

fn new_process(program: &Object, args: &Object) -> Result<Box<PyProcess>, Raised> {
    guard("Isolated", |_| {
        let mut command = Command::new(OsStr::from_bytes(program.as_bytes()?));
        for arg in args.items()? {
            command.arg(OsStr::from_bytes(arg.as_bytes()?));
        }
        Ok(Box::new(PyProcess(Arc::new(Process::new(command)?))))
    })
}

fn process_id(process: &PyProcess) -> u32 {
    process.0.id()
}

fn process_state(process: &PyProcess) -> String {
    process.0.state()
}

fn process_start(process: &PyProcess, request: &Object) -> Result<Object, Raised> {
    guard("Isolated", |gil| {
        let request = request.as_bytes()?;
        // The GIL keeps other threads from changing the environment meanwhile.
        let spawn = |command: &mut Command| {
            with_gil(|_| command.spawn()).unwrap_or(Err(io::Error::other("Python is exiting")))
        };
        gil.bytes(&without_gil(gil, || process.0.start(request, spawn))?)
    })
}

fn process_ask(process: &PyProcess, request: &Object) -> Result<Object, Raised> {
    guard("Isolated", |gil| {
        let request = request.as_bytes()?;
        gil.bytes(&without_gil(gil, || process.0.ask(request))?)
    })
}

fn process_close(process: &PyProcess, timeout: &Object) -> Result<(), Raised> {
    guard("Isolated.close", |gil| {
        let deadline = convert::deadline(timeout)?;
        without_gil(gil, || process.0.close(deadline))
    })
}

fn process_abort(process: &PyProcess) {
    process.0.abort();
}

fn serve_parent(descriptor: i32, host: &Object) -> Result<(), Raised> {
    // SAFETY: the only caller hands over a descriptor that it has just made.
    let (file, host) = (unsafe { OwnedFd::from_raw_fd(descriptor) }, Host(Held::new(host.clone())));
    guard("Isolated", |gil| without_gil(gil, || remote::serve(file, host)))
}
