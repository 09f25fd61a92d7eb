//! What the extension module as a whole needs.

use std::time::Duration;

use crate::interpreter::gil::{self, Gil};
use crate::interpreter::hooks;
use crate::{Object, Raised, guard};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;
    }

    extern "Rust" {
        fn start();
        /// Runs when the interpreter begins to shut down.
        fn stop();
        fn version() -> &'static str;
        fn set_hooks(values: &Object) -> Result<()>;
    }
}

fn start() {
    hostline_runtime::threads::wait::set_interrupt_check(gil::is_interrupted);
    hostline_runtime::threads::pool::set_exit_hook(gil::free_thread_state);
    super::buffer::bind_class();
    super::device::bind_classes();
    super::extension::start();
    super::isolated::bind_class();
    super::view::bind_class();
    // SAFETY: Python calls this.
    let gil = unsafe { Gil::assume() };
    crate::interpreter::gil_holder::start(gil);
    crate::interpreter::fork::start(gil).expect("memory for a function");
    // SAFETY: the handler only stores to atomics, and this module is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(gil::after_fork)) };
}

fn stop() {
    // SAFETY: Python calls this.
    let gil = unsafe { Gil::assume() };
    crate::interpreter::exit::begin();
    gil::entered(gil, || drain(gil));
    gil::without_gil(gil, hostline_runtime::remote::close_all);
    // A C++ extension's objects may need the GIL to be destroyed, so this is their last chance.
    gil::without_gil(gil, || hostline_bridge::foreign::retire_reaper(Duration::from_millis(500)));
    gil::entered(gil, || gil::close(gil, Duration::from_millis(500)));
}

/// Gives pending work its time, and then fails it.
pub fn drain(gil: Gil) {
    gil::without_gil(gil, || hostline_runtime::shut_down(Duration::from_secs(2)));
}

fn version() -> &'static str {
    env!("CARGO_PKG_VERSION")
}

fn set_hooks(values: &Object) -> Result<(), Raised> {
    guard("import hostline", |_| hooks::set_all(values))
}
