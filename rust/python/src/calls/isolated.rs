//! A method of an object in a child process as a call's function, from both sides.
//!
//! A run's recipe holds a letter for `in_place`, one for each entry of `out=` and one for each
//! argument, then the method's name, then a pickle of the other arguments, with a zero byte after
//! each part but the last. A call that passes only arrays and tokens pickles nothing.

use std::sync::Arc;

use anyhow::{Context, Result};
use hostline_runtime::calls::{Function, Run};
use hostline_runtime::remote::{Handler, Job, Process, RemoteFunction, Thrown, append, to_vec};
use hostline_runtime::{Buffer, Kind, gpu};

use super::convention::check_in_place;
use super::feed::Names;
use super::{Convention, Outs, Target, later};
use crate::interpreter::class::Class;
use crate::interpreter::error;
use crate::interpreter::hooks;
use crate::{Gil, Held, Object, name, with_gil};

const ARRAY: u8 = b'a';
const NONE: u8 = b'n';
const PICKLED: u8 = b'p';
const TUPLE: u8 = b't';
const IN_PLACE: u8 = b'i';

pub static PROCESS: Class<PyProcess> = Class::new();

pub struct PyProcess(pub Arc<Process>);

pub fn is_isolated(function: &Object) -> Result<bool> {
    Ok(function.is_instance(hooks::REMOTE.get(function.gil())?))
}

/// The parent's side. It usually holds no Python object, so the end of a call needs no GIL.
pub struct IsolatedMethod {
    remote: RemoteFunction,
    in_place: bool,
    pub(super) names: Names,
    /// As `hostline._feed.parameters_of` gave them in the child.
    pub(super) parameters: Box<str>,
    /// The shareable buffers and semaphores that the child has yet to open.
    _shared: Option<Held>,
}

impl Function for IsolatedMethod {
    fn name(&self) -> Arc<str> {
        self.remote.name()
    }

    fn run(&self, run: &Run) -> Result<()> {
        self.remote.run(run)
    }

    fn staging(&self, nbytes: usize, gpu: Option<&'static gpu::Context>) -> Option<Result<Buffer>> {
        self.remote.staging(nbytes, gpu)
    }

    fn writes_whole_outputs(&self) -> bool {
        !self.in_place
    }

    fn is_remote(&self) -> bool {
        self.remote.is_remote()
    }

    fn note_capture(&self) {
        self.remote.note_capture();
    }
}

pub fn function(method: &Object, convention: &Convention) -> Result<IsolatedMethod> {
    let gil = method.gil();
    let (process, name) = (method.getattr(name!(c"_process"))?, method.getattr(name!(c"_name"))?);
    let process = PROCESS.unwrap(&process).context("the isolated process was never started")?;
    let mut recipe = Vec::with_capacity(64);
    recipe.extend(convention.in_place.then_some(IN_PLACE));
    recipe.push(0);
    match &convention.outs {
        Outs::None => {}
        Outs::One => recipe.push(ARRAY),
        Outs::Tuple(is_array) => {
            recipe.push(TUPLE);
            recipe.extend(is_array.iter().map(|&is| if is { ARRAY } else { NONE }));
        }
    }
    recipe.push(0);
    let mut objects = Vec::new();
    recipe.extend(convention.args.iter().map(|arg| match arg.as_ref().map(|held| held.get(gil)) {
        None => ARRAY,
        Some(token) if token.is_none() => NONE,
        Some(object) => {
            objects.push(object.clone());
            PICKLED
        }
    }));
    recipe.push(0);
    recipe.extend_from_slice(name.as_str()?.as_bytes());
    recipe.push(0);
    let label = method.getattr(name!(c"_label"))?;
    let mut _shared = None;
    if !objects.is_empty() {
        let objects = gil.tuple(objects.into_iter().map(Ok))?;
        let pickle = hooks::DUMP_ARGUMENTS.get(gil)?;
        let dumped = pickle.call(&[&objects, &label])?.items()?;
        append(&mut recipe, dumped[0].as_bytes()?)?;
        _shared = dumped[1].is_true()?.then(|| Held::new(dumped[1].clone()));
    }
    Ok(IsolatedMethod {
        parameters: method.getattr(name!(c"_parameters"))?.as_str()?.into(),
        remote: RemoteFunction::new(process.0.clone(), label.as_str()?.into(), recipe)?,
        in_place: convention.in_place,
        names: Names::new(convention),
        _shared,
    })
}

fn read_recipe(gil: Gil, recipe: &[u8]) -> Result<(&str, Convention)> {
    let mut parts = recipe.splitn(5, |byte| *byte == 0);
    let [flags, outs, args, name, pickled] = std::array::from_fn(|_| parts.next().unwrap_or(&[]));
    let outs = match outs {
        [] => Outs::None,
        [TUPLE, entries @ ..] => Outs::Tuple(entries.iter().map(|&it| it == ARRAY).collect()),
        _ => Outs::One,
    };
    let objects = (!pickled.is_empty()).then(|| unpickle(gil, pickled)?.items()).transpose()?;
    let mut objects = objects.into_iter().flatten();
    let args = args.iter().map(|&letter| match letter {
        ARRAY => None,
        NONE => Some(Held::new(gil.none())),
        _ => objects.next().map(Held::new),
    });
    let in_place = flags.contains(&IN_PLACE);
    Ok((str::from_utf8(name)?, Convention { args: args.collect(), outs, in_place }))
}

pub fn unpickle(gil: Gil, pickled: &[u8]) -> Result<Object> {
    hooks::LOAD_PICKLE.get(gil)?.call(&[&gil.bytes(pickled)?])
}

/// The child's side. It holds a `hostline._isolated.child.Host`.
pub struct Host(pub Held);

impl Host {
    fn run(&self, gil: Gil, job: &Job) -> Result<Vec<u8>> {
        let host = self.0.get(gil);
        if !job.is_run {
            let request = gil.tuple([gil.bytes(job.recipe)])?;
            let answer = host.getattr(name!(c"answer"))?.call_with(&request, None)?;
            return to_vec(answer.as_bytes()?);
        }
        let (name, convention) = read_recipe(gil, job.recipe)?;
        let name = gil.str(name)?;
        let method = host.call_method(name!(c"in_fresh_context"), &[&name])?;
        let values = (!job.values.is_empty()).then(|| unpickle(gil, job.values)).transpose()?;
        let target = Target { function: &method, context: None, values: values.as_ref() };
        let invocation = convention.invoke(target, job.args, job.outs)?;
        let mut returned = invocation.returned.clone();
        if convention.has_outs() {
            // The child answers one request at a time, so it waits for a future itself.
            if later::is_future(&returned)? {
                returned = returned.call_method(name!(c"result"), &[])?;
            }
            match convention.in_place {
                true => check_in_place(&returned, job.outs)?,
                false => job.deliver(&convention.results(&returned, job.outs)?.views)?,
            }
        } else if !job.is_replay && !returned.is_none() {
            let pickle = hooks::DUMP_RESULT.get(gil)?;
            return to_vec(pickle.call(&[&returned, &name])?.as_bytes()?);
        }
        Ok(Vec::new())
    }
}

fn throw(gil: Gil, error: &anyhow::Error) -> Result<Thrown> {
    let exception = error::to_exception(gil, error);
    let describe = hooks::FORMAT_TRACEBACK.get(gil)?;
    let pickle = hooks::DUMP_EXCEPTION.get(gil)?;
    Ok(Thrown {
        details: describe.call(&[&exception])?.to_text()?,
        payload: to_vec(pickle.call(&[&exception])?.as_bytes()?)?,
        ..Thrown::plain(error)
    })
}

impl Handler for Host {
    fn handle(&self, job: &Job) -> Result<Vec<u8>, Thrown> {
        crate::interpreter::gil::keep_thread_state();
        with_gil(|gil| self.run(gil, job).map_err(|error| self.explain(&error)))
            .unwrap_or_else(|| Err(Thrown::plain(&Kind::Runtime.error("its process is exiting"))))
    }

    fn explain(&self, error: &anyhow::Error) -> Thrown {
        with_gil(|gil| throw(gil, error).ok()).flatten().unwrap_or_else(|| Thrown::plain(error))
    }
}
