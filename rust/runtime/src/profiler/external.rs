//! Telling NVIDIA's Nsight tools which part of a program to capture.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Mutex;
use std::thread::{self, ThreadId};

use anyhow::Result;

use crate::threads::lock;
use crate::threads::process::PerProcess;
use crate::{Deadline, Device, ProfileMode, fail, require};

struct Capture {
    /// An NVTX range ends on the thread where it began.
    thread: ThreadId,
    has_trace: bool,
}

static CAPTURES: PerProcess<Mutex<HashMap<u64, Capture>>> = PerProcess::new();

impl Device {
    /// Starts the CUDA profiler, on a GPU, and an NVTX range. Nsight names its own report, so
    /// `file_path` gets hostline's trace of the same time, in the mode that adds nothing to streams.
    pub fn begin_external_capture(
        &self,
        provider: &str,
        file_path: Option<&Path>,
        label: Option<&str>,
    ) -> Result<()> {
        require!(
            provider == "nsight",
            Value,
            "the provider {provider:?} is unknown; use \"nsight\""
        );
        let label = label.unwrap_or("hostline");
        require!(
            !label.contains('\0'),
            Value,
            "the label {label:?} contains a NUL character; remove it"
        );
        let mut captures = lock(CAPTURES.get());
        require!(
            !captures.contains_key(&self.streams().id),
            Value,
            "{self} is already being captured; call end_external_capture first"
        );
        self.switch_profiler(true)?;
        let begin_trace = |path| self.begin_profiling(path, ProfileMode::Queue);
        file_path.map_or(Ok(()), begin_trace).inspect_err(|_| _ = self.switch_profiler(false))?;
        nvtx::range_push!("{label}");
        let (thread, has_trace) = (thread::current().id(), file_path.is_some());
        captures.insert(self.streams().id, Capture { thread, has_trace });
        Ok(())
    }

    /// Call it on the thread that began the capture. It waits only if there is a trace to end.
    pub fn end_external_capture(&self) -> Result<()> {
        let mut captures = lock(CAPTURES.get());
        let Some(&Capture { thread, has_trace, .. }) = captures.get(&self.streams().id) else {
            fail!(Value, "{self} is not being captured; call begin_external_capture first");
        };
        require!(
            thread == thread::current().id(),
            Value,
            "the capture of {self} began on another thread; end it there"
        );
        captures.remove(&self.streams().id);
        drop(captures);
        nvtx::range_pop!();
        let stopped = self.switch_profiler(false);
        if has_trace { self.end_profiling(Deadline::NEVER).and(stopped) } else { stopped }
    }

    fn switch_profiler(&self, on: bool) -> Result<()> {
        let Some(context) = self.context() else { return Ok(()) };
        let _entered = context.enter_relaxed()?;
        context.driver().switch_profiler(on)
    }
}
