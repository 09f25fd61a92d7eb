//! A Python callable as a command buffer's launch.

use std::sync::Arc;

use anyhow::Result;
use hostline_runtime::{Kind, Launch, Stream, require};

use super::report;
use crate::interpreter::collector::Shown;
use crate::interpreter::hooks;
use crate::streams::objects::wrap_stream;
use crate::{Gil, Held, Object, imported, name, with_gil};

pub struct PythonLaunch {
    /// A `hostline._launch.Launch`.
    launch: Held,
    name: Arc<str>,
    pub shown: Arc<Shown>,
}

impl PythonLaunch {
    pub fn new(commands: &Object, function: &Object) -> Result<PythonLaunch> {
        let gil = function.gil();
        if !function.is_callable() {
            return Err(function.wrong_type("fn", "a function of a stream"));
        }
        let name = hooks::NAME_OF.get(gil)?.call(&[function])?.to_text()?;
        let launch = hooks::LAUNCH.get(gil)?.call(&[commands, function])?;
        Ok(PythonLaunch {
            shown: Shown::new([&launch]),
            launch: Held::new(launch),
            name: name.into(),
        })
    }

    fn launch_with_gil(&self, gil: Gil, stream: &Stream) -> Result<()> {
        let returned = self.launch.get(gil).call(&[&wrap_stream(gil, stream.clone())?])?;
        let is_coroutine = returned.is_instance(imported!(gil, c"types", c"CoroutineType")?);
        if is_coroutine {
            returned.call_method(name!(c"close"), &[])?;
        }
        require!(
            !is_coroutine,
            Type,
            "{} returned a coroutine, which nothing would await; launch a plain function",
            self.name
        );
        Ok(())
    }
}

impl Launch for PythonLaunch {
    fn name(&self) -> Arc<str> {
        self.name.clone()
    }

    /// On a GPU the error is raised by `end()`, as it is. On the CPU device it is a run's failure.
    fn launch(&self, stream: &Stream) -> Result<()> {
        let tell = |gil, error| if stream.gpu().is_some() { error } else { report(gil, error) };
        with_gil(|gil| self.launch_with_gil(gil, stream).map_err(|error| tell(gil, error)))
            .unwrap_or_else(|| Err(Kind::Runtime.error("Python is shutting down")))
    }
}
