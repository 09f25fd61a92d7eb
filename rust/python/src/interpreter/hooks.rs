//! What this crate needs from Python code.
//!
//! Rust never imports the `hostline` package, which lies above it. It declares each class or
//! function that it needs here, and `hostline/_hooks.py` supplies them all during `import
//! hostline`.

use anyhow::Result;
use hostline_runtime::{Kind, require};

use super::cached::Cached;
use crate::{Gil, Object};

/// A class or a function that the Python package supplies.
pub struct Hook {
    name: &'static str,
    value: Cached,
}

impl Hook {
    #[inline]
    pub fn get(&self, gil: Gil) -> Result<&Object> {
        let missing = || Kind::Runtime.error(format_args!("the hook {} is not set", self.name));
        self.value.get(gil).ok_or_else(missing)
    }
}

macro_rules! hooks {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        $($(#[$doc])* pub static $name: Hook = Hook { name: stringify!($name), value: Cached::new() };)*
        static ALL: &[&Hook] = &[$(&$name),*];
    };
}

hooks! {
    // Exceptions.
    /// The base of hostline's own exceptions.
    ERROR,
    DEVICE_ERROR,
    CALLBACK_ERROR,
    CALLBACK_TIMEOUT,
    SEMAPHORE_ERROR,
    /// `(exception) -> str`
    FORMAT_TRACEBACK,
    /// `(ident) -> str`
    DESCRIBE_THREAD,

    // Classes that Rust recognises or instantiates.
    BUFFER_USAGE,
    MEMORY_TYPE,
    SELECTION,
    NATIVE,
    REMOTE,
    LAUNCH,

    // Arrays and numbers.
    /// `(array) -> str | None`: why the array is refused.
    EXPLAIN_SUBCLASS,
    /// `(tensor) -> str | None`: why the tensor is refused.
    EXPLAIN_TENSOR,
    /// `(array) -> str | None`: why the array is refused.
    EXPLAIN_JAX_ARRAY,
    /// `(tensor) -> tensor` that an old torch can export.
    EXPORTABLE_TENSOR,
    /// `(tensor)`: makes torch refuse to resize its storage.
    FORBID_RESIZING,
    /// `() -> dict | None`: a tensor and facts about it, if this torch's layout is known.
    TORCH_SAMPLE,
    /// `(view, original) -> jax.Array`
    JAX_ARRAY_LIKE,
    /// `(value, dtype) -> ndarray`
    CONVERT_NUMBERS,

    // Calls.
    /// `(function) -> str`
    NAME_OF,
    /// `(function) -> function`: wraps an `async def` function, and returns any other as it is.
    ON_RUNNING_LOOP,
    /// `(has_context)`
    RESET_TORCH_GPUS,
    /// `()`
    RESET_TORCH_MODES,
    /// `() -> (probe, probe)`: if a probe returns true, the modes need a reset.
    TORCH_MODE_PROBES,
    /// `() -> module`: imports `hostline._torch.queuing`, which needs torch.
    IMPORT_TORCH_QUEUING,
    /// The class that checks the names which are fed to a call.
    FEED_NAMES,
    /// `(function) -> str`
    PARAMETERS_OF,
    /// `() -> str | None`
    CURRENT_SPAN,
    /// `(device, key, *arrays)`
    DEBUG_SINK,
    /// `(device)`: keeps a device's object alive until the exit.
    KEEP_DEVICE,

    // Pickles for other processes.
    /// `(class_name)`: teaches multiprocessing to send shareable instances of the class.
    PREPARE_TO_SHARE,
    DUMP_ARGUMENTS,
    DUMP_WITH_SHARED,
    DUMP_RESULT,
    DUMP_EXCEPTION,
    LOAD_PICKLE,
    LOAD_EXCEPTION,
}

/// Takes the value of every hook from a dictionary that has exactly their names as its keys.
pub fn set_all(values: &Object) -> Result<()> {
    let gil = values.gil();
    for hook in ALL {
        hook.value.get_or_make(gil, || values.item(&gil.str(hook.name)?))?;
    }
    require!(values.items()?.len() == ALL.len(), Value, "some of these hooks are not declared");
    Ok(())
}
