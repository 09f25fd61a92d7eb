//! Sets up the extension module at import, and shuts it down at the exit.

use hostline_runtime::exit;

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
        /// The last step of the exit, after `hostline/_exit.py` has ended all queued work.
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
    // SAFETY: only Python calls this function, so the thread holds the GIL.
    let gil = unsafe { Gil::assume() };
    crate::interpreter::gil_holder::start(gil);
    crate::interpreter::fork::start(gil).expect("memory for a function");
    // SAFETY: the handler only stores to atomics, and this module is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(gil::after_fork)) };
}

fn stop() {
    // SAFETY: only Python calls this function, so the thread holds the GIL.
    let gil = unsafe { Gil::assume() };
    gil::without_gil(gil, hostline_runtime::remote::close_all);
    // A C++ extension's objects may need the GIL to be destroyed, so this is their last chance.
    gil::without_gil(gil, || hostline_bridge::foreign::retire_reaper(exit::STEP));
    gil::entered(gil, || gil::close(gil, exit::STEP));
}

fn version() -> &'static str {
    env!("CARGO_PKG_VERSION")
}

fn set_hooks(values: &Object) -> Result<(), Raised> {
    guard("import hostline", |_| hooks::set_all(values))
}
