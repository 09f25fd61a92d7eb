//! The keywords of `Task.feed`, as values for a function's later runs.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use hostline_runtime::calls::{Function, Values};
use hostline_runtime::fail;
use hostline_runtime::remote::{Fed, to_vec};

use super::Convention;
use super::cpp::CppFunction;
use super::function::PythonFunction;
use super::isolated::IsolatedMethod;
use crate::interpreter::collector::Shown;
use crate::interpreter::hooks;
use crate::{Held, Object};

/// The dictionary that is fed to a Python function.
pub struct Keywords {
    pub values: Held,
    /// If the function is a command buffer's, this shows the dictionary to the cycle collector.
    _shown: Option<Arc<Shown>>,
}

/// Which names one call can be fed.
pub struct Names {
    by_position: usize,
    in_place: bool,
    /// A `hostline._feed.Names`, from the first feed on.
    checker: OnceLock<Held>,
}

impl Names {
    pub fn new(convention: &Convention) -> Names {
        let (by_position, in_place) = (convention.args.len(), convention.in_place);
        Names { by_position, in_place, checker: OnceLock::new() }
    }

    fn check(
        &self,
        values: &Object,
        call: &str,
        parameters: impl FnOnce() -> Result<Object>,
    ) -> Result<()> {
        let gil = values.gil();
        let checker = match self.checker.get() {
            Some(checker) => checker,
            None => {
                let (call, count) = (gil.str(call)?, gil.uint(self.by_position as u64)?);
                let args = [&call, &parameters()?, &count, &gil.bool(self.in_place)];
                let checker = hooks::FEED_NAMES.get(gil)?.call(&args)?;
                self.checker.get_or_init(|| Held::new(checker))
            }
        };
        checker.get(gil).call(&[values]).map(drop)
    }
}

/// `values` is a dictionary that nobody else has, and `call` the name of the task.
pub fn values_for(function: &dyn Function, call: &str, values: &Object) -> Result<Values> {
    let (gil, function) = (values.gil(), function as &dyn Any);
    if let Some(function) = function.downcast_ref::<PythonFunction>() {
        let describe = hooks::PARAMETERS_OF.get(gil)?;
        function.names.check(values, call, || describe.call(&[function.callable.get(gil)]))?;
        let _shown = function.shown.get().map(|recorded| {
            let shown = Shown::new([values]);
            recorded.fed.add(&shown);
            shown
        });
        return Ok(Arc::new(Keywords { values: Held::new(values.clone()), _shown }));
    }
    if let Some(function) = function.downcast_ref::<CppFunction>() {
        return function.values_for(call, values);
    }
    let Some(method) = function.downcast_ref::<IsolatedMethod>() else {
        fail!(
            Type,
            "{call} is native, and takes no Python values; pass it data through the Native's \
             user_data"
        );
    };
    method.names.check(values, call, || gil.str(&method.parameters))?;
    let what = gil.str(&format!("a value that is fed to {call}"))?;
    let dump = hooks::DUMP_WITH_SHARED.get(gil)?;
    let dumped = dump.call(&[values, &what])?.items()?;
    let shared = dumped[1].is_true()?.then(|| Box::new(Held::new(dumped[1].clone())) as _);
    Ok(Arc::new(Fed { bytes: to_vec(dumped[0].as_bytes()?)?, _owner: shared }))
}
