//! What hostline knows of torch, CuPy and JAX. It imports none of them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use hostline_runtime::{Device, fail, gpu};

use super::dlpack_api::DlpackApi;
use crate::interpreter::cached::{Cached, Key, Name};
use crate::interpreter::{fork, hooks};
use crate::{Gil, Object, imported, name, without_gil};

/// The library that an array came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    NumPy,
    Torch,
    CuPy,
    Jax,
    Other,
}

/// A module's attribute. It is `None` if the module is not imported, or is still being imported.
fn loaded(
    gil: Gil,
    cell: &'static Cached,
    module: &Name,
    name: &Name,
) -> Result<Option<&'static Object>> {
    if let Some(found) = cell.get(gil) {
        return Ok(Some(found));
    }
    let Some(module) = gil.loaded_module(module.get(gil))? else { return Ok(None) };
    module.find_attr(name)?.map(|found| cell.get_or_make(gil, || Ok(found))).transpose()
}

macro_rules! loaded {
    ($gil:expr, $module:literal, $name:literal) => {{
        static CELL: Cached = Cached::new();
        loaded($gil, &CELL, name!($module), name!($name))
    }};
}

impl Origin {
    pub fn of(array: &Object) -> Result<Origin> {
        let gil = array.gil();
        let is = |class: Option<&Object>| class.is_some_and(|class| array.is_instance(class));
        Ok(if is(loaded!(gil, c"torch", c"Tensor")?) {
            Origin::Torch
        } else if is(loaded!(gil, c"cupy", c"ndarray")?) {
            Origin::CuPy
        } else if is(loaded!(gil, c"jax", c"Array")?) {
            Origin::Jax
        } else if is(loaded!(gil, c"jax.core", c"Tracer")?) {
            fail!(
                Type,
                "this is a JAX tracer, inside jit, grad or vmap, and has no memory; use \
                 hostline.jax.pure_callback or io_callback there"
            )
        } else if is(loaded!(gil, c"torch.fx", c"Proxy")?) {
            fail!(Type, "this is a proxy of torch.fx, and has no memory; use torch.compile")
        } else {
            Origin::Other
        })
    }
}

fn torch_uses_gpu(gil: Gil) -> Result<bool> {
    let Some(ask) = loaded!(gil, c"torch.cuda", c"is_initialized")? else { return Ok(false) };
    // `is_initialized` is slow beside a small copy. It starts by reading this flag, so read that
    // first.
    let flag = imported!(gil, c"torch", c"cuda")?.find_attr(name!(c"_initialized"))?;
    Ok(flag.map_or(Ok(true), |flag| flag.is_true())? && ask.call(&[])?.is_true()?)
}

/// Undoes what a function has changed of torch's state on a worker, which any call may get next.
#[inline]
pub fn reset_worker(gil: Gil) -> Result<()> {
    let Some(is_enabled) = loaded!(gil, c"torch", c"is_grad_enabled")? else { return Ok(()) };
    static PROBES: [Cached; 2] = [const { Cached::new() }; 2];
    let mut has_changed = !is_enabled.call(&[])?.is_true()?;
    for (index, probe) in PROBES.iter().enumerate() {
        let all = || fork::after(|| hooks::TORCH_MODE_PROBES.get(gil)?.call(&[])?.items());
        has_changed |= probe.get_or_make(gil, || Ok(all()?.remove(index)))?.call(&[])?.is_true()?;
    }
    if has_changed {
        hooks::RESET_TORCH_MODES.get(gil)?.call(&[])?;
    }
    // Asking torch for a stream makes a context on the first GPU, unless it has used one before.
    static HAS_USED_GPU: AtomicBool = AtomicBool::new(false);
    let has_used_gpu = || HAS_USED_GPU.load(Relaxed) || without_gil(gil, gpu::gpu_in_use).is_some();
    if torch_uses_gpu(gil)? && has_used_gpu() {
        HAS_USED_GPU.store(true, Relaxed);
        let has_context = gil.bool(gpu::has_context());
        hooks::RESET_TORCH_GPUS.get(gil)?.call(&[&has_context])?;
    }
    Ok(())
}

/// hostline's Python glue for queuing work under torch, once the program has imported torch.
fn torch_queuing(gil: Gil) -> Result<Option<&'static Object>> {
    static MODULE: Cached = Cached::new();
    let import = || MODULE.get_or_make(gil, || hooks::IMPORT_TORCH_QUEUING.get(gil)?.call(&[]));
    loaded!(gil, c"torch", c"Tensor")?.map(|_| import()).transpose()
}

/// Fails if one of torch's tracers is making a graph on this thread, and would leave the work out.
#[inline]
pub fn refuse_tracers(gil: Gil) -> Result<()> {
    let Some(queuing) = torch_queuing(gil)? else { return Ok(()) };
    let ask = |name: &Name| queuing.call_method(name, &[])?.is_true();
    if ask(name!(c"is_jit_tracing"))? || ask(name!(c"may_be_fx_tracing"))? {
        queuing.call_method(name!(c"refuse_tracers"), &[])?;
    }
    Ok(())
}

/// Keeps torch from holding the GIL while it waits for a GPU that may be waiting for Python.
pub fn prepare_torch_for_gpu_waits(gil: Gil) -> Result<()> {
    static IS_PREPARED: AtomicBool = AtomicBool::new(false);
    if !IS_PREPARED.load(Relaxed)
        && let Some(queuing) = torch_queuing(gil)?
    {
        queuing.call_method(name!(c"prepare_for_gpu_waits"), &[])?;
        IS_PREPARED.store(true, Relaxed);
    }
    Ok(())
}

/// Whether hostline or a framework has started to use a GPU. Asking starts nothing.
pub fn gpu_in_use(gil: Gil) -> Result<bool> {
    Ok(gpu::is_open()
        || torch_uses_gpu(gil)?
        || (loaded!(gil, c"cupy", c"ndarray")?.is_some() && gpu::has_context()))
}

/// The handle of torch's current stream on a GPU, if torch uses GPUs.
pub fn torch_stream(gil: Gil, device: &Device) -> Result<Option<usize>> {
    let (true, Some(tensor)) = (torch_uses_gpu(gil)?, loaded!(gil, c"torch", c"Tensor")?) else {
        return Ok(None);
    };
    if let Some(exchange) = DlpackApi::of_tensors(tensor)? {
        return exchange.current_stream(gil, device).map(Some);
    }
    let Some(current) = loaded!(gil, c"torch.cuda", c"current_stream")? else { return Ok(None) };
    let stream = current.call(&[&gil.uint(device.index() as u64)?])?;
    stream.getattr(name!(c"cuda_stream"))?.to_int("cuda_stream").map(Some)
}

/// CuPy's current stream object on a GPU, if CuPy is imported.
pub fn cupy_stream(gil: Gil, device: &Device) -> Result<Option<Object>> {
    let current = loaded!(gil, c"cupy.cuda", c"get_current_stream")?;
    current.map(|current| current.call(&[&gil.uint(device.index() as u64)?])).transpose()
}

/// Whether the Python code that called hostline is torch's.
pub fn called_by_torch(gil: Gil) -> bool {
    let module = || {
        let frame = crate::imported!(gil, c"sys", c"_getframe")?.call(&[])?;
        frame.getattr(name!(c"f_globals"))?.item(name!(c"__name__"))?.to_text()
    };
    module().is_ok_and(|module| module.starts_with("torch."))
}
