//! Starting and ending a device's trace, and captures by other profilers.

mod external;

use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::profile::{self, ProfileMode, Session};
use crate::threads::lock;
use crate::threads::process::PerProcess;
use crate::{Deadline, Device, Kind, require};

/// Any thread may call these. Devices of one GPU share their streams, and so their trace.
impl Device {
    /// Starts a Chrome-format trace, and replaces the file at `path` with an empty one.
    pub fn begin_profiling(&self, path: &Path, mode: ProfileMode) -> Result<()> {
        static STARTING: PerProcess<Mutex<()>> = PerProcess::new();
        let _starting = lock(STARTING.get());
        require!(
            profile::session(self.streams()).is_none(),
            Value,
            "begin_profiling: {self} is already being profiled; call end_profiling first"
        );
        self.context().map(|gpu| gpu.time_traces(mode == ProfileMode::Device)).transpose()?;
        let session = Session::new(self.uri(), &self.name(), path, mode)?;
        profile::set_session(self.streams(), Some(session));
        Ok(())
    }

    /// Writes what has finished so far, and leaves a complete file. It waits for no work.
    pub fn flush_profiling(&self) -> Result<()> {
        let session = self.session("flush_profiling")?;
        self.context().inspect(|context| context.run_completions());
        session.flush()
    }

    /// Waits for the traced work, writes it and ends the trace. After an error it goes on, with
    /// nothing lost.
    pub fn end_profiling(&self, deadline: Deadline) -> Result<()> {
        let session = self.session("end_profiling")?;
        self.check_may_wait("waiting")?;
        require!(
            self.submitted().wait(deadline)? && session.wait(deadline)?,
            Timeout,
            "end_profiling: {self} is still busy at the timeout; its work and its trace go on"
        );
        session.flush().map(|()| profile::set_session(self.streams(), None))
    }

    /// Ends the trace with the work that has finished so far. It waits for no work.
    pub fn end_profiling_now(&self) -> Result<()> {
        self.flush_profiling().map(|()| profile::set_session(self.streams(), None))
    }

    fn session(&self, operation: &str) -> Result<Arc<Session>> {
        profile::session(self.streams()).ok_or_else(|| {
            let remedy = "begin_profiling first";
            Kind::Value.error(format_args!("{operation}: {self} is not being profiled; {remedy}"))
        })
    }
}
