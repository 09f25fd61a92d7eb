//! A call as one value, which is checked here and nowhere else.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Result;
use hostline_layout::Real;

use super::arrays::BadSelection;
use super::run_state::{RunState, Tickets};
use super::site::Site;
use super::state::TaskState;
use super::{Failure, Function, Task, on_cpu, on_gpu, starvation};
use crate::memory::HasViews;
use crate::profile::{self, Range, Track};
use crate::settings::{LONGEST_STALL, default_max_stall, settings};
use crate::threads::process::PerProcess;
use crate::threads::streams::{StreamSet, StreamState};
use crate::transfer::{check_integer, check_reach};
use crate::{Backed, DType, Deadline, Device, Fault, Operand, Stream, View, require};

/// When the stream waits for the function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// At once.
    Blocking,
    /// At [`Task::join`]. The arguments are snapshots.
    JoinLater,
    /// Only while its backlog is full. The arguments are snapshots, and there are no outputs.
    Notify,
}

/// How a call runs. Python, C++, streams, queues and command buffers all pass this on as it is.
#[derive(Clone)]
pub struct Options {
    pub mode: Mode,
    /// The function writes [`Run::outs`] instead of calling [`Run::deliver`].
    pub in_place: bool,
    /// Whether the caller gave an `on_error`. Without such a plan, a failure stops the program.
    pub has_plan: bool,
    /// Seconds that the stream waits before it is released and the run fails.
    pub max_stall: f64,
    /// Whether a GPU waits in a spinning kernel, which is fastest. If not, it waits in a stream
    /// memory operation, which holds no SM.
    pub spin: bool,
    /// One bool or integer. A run that finds it zero is skipped.
    pub when: Option<Arc<View>>,
    /// For traces and errors, in place of the function's.
    pub name: Option<Arc<str>>,
    /// The path of the [`crate::Span`] in which it is queued.
    pub span: Option<Arc<str>>,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            mode: Mode::Blocking,
            in_place: false,
            has_plan: false,
            max_stall: default_max_stall(),
            spin: true,
            when: None,
            name: None,
            span: None,
        }
    }
}

/// What a failed call does to an output.
#[derive(Clone, Default)]
pub enum OnError {
    /// The caller gave no value. Floating-point outputs get NaN, so that nothing computed from them
    /// looks like a result, and others get 0.
    #[default]
    Unplanned,
    /// Clears every byte, which works for any dtype.
    Zero,
    /// Repeats the bytes of one element.
    Fill(Box<[u8]>),
    /// Leaves the output as it was.
    Keep,
}

/// An array or a selection that a call fills.
#[derive(Clone)]
pub struct Output {
    pub operand: Operand,
    pub on_error: OnError,
}

impl Output {
    /// The bytes of the element that a failed call writes.
    pub(super) fn error_element(&self) -> Option<Cow<'_, [u8]>> {
        let dtype = self.operand.dtype();
        let zero = || vec![0; dtype.size()];
        match &self.on_error {
            OnError::Unplanned => Some(nan(dtype).unwrap_or_else(zero).into()),
            OnError::Zero => Some(zero().into()),
            OnError::Fill(element) => Some(Cow::Borrowed(element)),
            OnError::Keep => None,
        }
    }
}

/// The bytes of a NaN, if `dtype` has one. Both parts of a complex number are NaN.
fn nan(dtype: DType) -> Option<Vec<u8>> {
    let part = match (dtype.is_complex(), dtype.size()) {
        (true, 4) => Real::FLOAT16,
        (true, 8) => Real::FLOAT32,
        (true, _) => Real::FLOAT64,
        (false, _) => Real::of(dtype).ok()?,
    };
    let Real::Float(format) = part else { return None };
    Some(format.nan().to_le_bytes()[..part.size()].repeat(dtype.size() / part.size()))
}

/// All of a call but its function.
#[derive(Clone, Default)]
pub struct Signature {
    pub args: Vec<Operand>,
    pub outs: Vec<Output>,
    pub options: Options,
}

/// A function with its arrays, ready to be queued.
#[derive(Clone)]
pub struct Call {
    pub function: Arc<dyn Function>,
    pub signature: Signature,
}

impl Signature {
    fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.args.iter().chain(self.outs.iter().map(|out| &out.operand))
    }

    pub fn destinations(&self) -> impl Iterator<Item = &View> {
        self.outs.iter().map(|out| &out.operand.view)
    }

    pub(crate) fn views(&self) -> impl Iterator<Item = &View> {
        self.operands().flat_map(HasViews::views).chain(self.options.when.as_deref())
    }

    /// Visits the same arrays as [`Signature::views`]. Every call does this twice, and plain loops
    /// take fewer instructions than that nested iterator.
    #[inline]
    fn try_each_view<E>(&self, mut visit: impl FnMut(&View) -> Result<(), E>) -> Result<(), E> {
        for operand in self.operands() {
            if operand.selection.is_some() {
                operand.controls().try_for_each(&mut visit)?;
            }
            visit(&operand.view)?;
        }
        self.options.when.as_deref().map_or(Ok(()), visit)
    }

    /// The most that its arguments hold.
    pub(crate) fn nbytes(&self) -> usize {
        self.args.iter().map(Operand::nbytes).fold(0, usize::saturating_add)
    }

    /// Checks all that does not depend on where it runs.
    fn validate(&self) -> Result<()> {
        let Options { mode, max_stall, when, .. } = &self.options;
        settings()?;
        require!(
            *max_stall > 0.0 && *max_stall <= LONGEST_STALL,
            Value,
            "call: max_stall is {max_stall}; give seconds above 0 and up to {LONGEST_STALL}"
        );
        require!(
            *mode != Mode::Notify || self.outs.is_empty(),
            Value,
            "notify: a notification cannot have outputs; use call instead"
        );
        when.iter().try_for_each(|flag| check_integer("when", flag, true))?;
        for Output { operand, on_error } in &self.outs {
            let size = operand.dtype().size();
            if let OnError::Fill(element) = on_error {
                let repeats = 16usize.is_multiple_of(size) || element.iter().all(|byte| *byte == 0);
                require!(
                    element.len() == size && repeats,
                    Value,
                    "call: on_error cannot be written as {}; leave it at 0",
                    operand.dtype()
                );
            }
        }
        hostline_layout::cpu::settings()?;
        self.destinations().try_for_each(|view| view.check_destination("call"))
    }

    /// Checks all, for a stream of `device`.
    pub(crate) fn check(&self, operation: &str, device: &Device) -> Result<()> {
        self.validate()?;
        self.try_each_view(|view| {
            view.check_transfer("call")?;
            check_reach(operation, device, [view])
        })?;
        for out in self.destinations() {
            require!(
                out.is_host() || out.device().same_hardware(device),
                Value,
                "{operation}: the output {out} is not on the stream's GPU, {device}; use {} or a \
                 stream of its GPU",
                out.device()
            );
        }
        Ok(())
    }
}

impl HasViews for Signature {
    fn views(&self) -> impl Iterator<Item = &View> {
        Signature::views(self)
    }

    fn all_views(&self, test: impl Fn(&View) -> bool) -> bool {
        self.try_each_view(|view| test(view).then_some(()).ok_or(())).is_ok()
    }

    fn map_views(&self, map: &mut dyn FnMut(&View) -> Result<View>) -> Result<Signature> {
        let mut mapped = self.clone();
        let outs = mapped.outs.iter_mut().map(|out| &mut out.operand);
        for operand in mapped.args.iter_mut().chain(outs) {
            *operand = operand.map_views(map)?;
        }
        mapped.options.when = self.options.when.as_deref().map(map).transpose()?.map(Arc::new);
        Ok(mapped)
    }
}

impl Call {
    /// A call with no arrays.
    pub fn new(function: Arc<dyn Function>, options: Options) -> Call {
        Call { function, signature: Signature { options, ..Signature::default() } }
    }

    /// Queues a valid call after the stream's earlier work, or records it in the stream's capture. Any
    /// thread may do so, but on a GPU's stream not while holding a lock that the function needs.
    /// Queued work keeps its arrays alive; a graph borrows other libraries' GPU arrays.
    pub(crate) fn queue(self, stream: &Stream) -> Result<Task> {
        self.queue_task(stream, false)
    }

    fn queue_task(self, stream: &Stream, is_attended: bool) -> Result<Task> {
        let Call { function, signature } = self;
        let signature = Backed::<Signature>::new(Cow::Owned(signature))?;
        if function.needs_gil() {
            starvation::note_gil_was_had();
        }
        let work = stream.gpu().map(|stream| stream.enqueue()).transpose()?;
        let is_captured = work.as_ref().is_some_and(|work| work.is_captured());
        let state =
            TaskState::new(function, &signature.options, stream.state().clone(), is_captured);
        // A call that is done on return raises its failure itself.
        if let Some(divert) = stream.divert().filter(|_| !is_attended) {
            state.divert_failures(divert);
        }
        let _range = Range::begin(&state.name);
        let join = match work {
            Some(work) => {
                on_gpu::queue(work, &state, is_captured.then(|| state.closer()), &signature)?
            }
            None => on_cpu::queue(
                stream,
                Site::on_cpu(state.clone(), None, signature.into_owned(), stream.device()),
                0,
                is_attended,
            )?,
        };
        let task = Task::new(state, join, stream.clone());
        // The end of a trace waits for a call that its stream has yet to reach.
        if let Some(entry) = profile::open(&stream.state().set, || Track::Host) {
            task.when_ready(|| drop(entry)).detach();
        }
        Ok(task)
    }

    /// As [`Call::queue`], but done on return, and a failure is returned. Of an unjoined call, the
    /// snapshots are done on return, and the rest on return from a join that names no stream.
    pub(crate) fn run(self, stream: &Stream) -> Result<Task> {
        stream.check_may_wait("with no stream= this call would block, and waiting")?;
        let mode = self.signature.options.mode;
        let task = self.queue_task(stream, true)?.done_on_return();
        let waited = match mode {
            Mode::JoinLater => stream.backend().wait(Deadline::NEVER).map(drop),
            _ => task.result(Deadline::NEVER).map_err(unwrap_bad_selection),
        };
        // After an interruption the call goes on, and nobody waits for it.
        stream.host_queue().filter(|_| waited.is_err()).inspect(|queue| queue.unattend());
        waited.map(|()| task)
    }

    /// Runs a blocking call of host arrays on this thread, in no stream and with no time limit.
    pub fn run_here(self) -> Result<()> {
        static NO_STREAM: PerProcess<Arc<StreamState>> = PerProcess::new();
        let (Call { function, signature }, cpu) = (self, Device::cpu());
        signature.check("call", cpu)?;
        let stream = NO_STREAM.get_or(|| StreamSet::new().add());
        let state = TaskState::new(function, &signature.options, stream.clone(), false);
        let site = Site::on_cpu(state.clone(), None, signature, cpu);
        RunState::new(site, stream.clone(), 0, Tickets::default(), None).run_here()?;
        state.take_failure()
    }
}

/// Whoever waits for the call has passed the bad index, so it is raised as any misuse is.
pub(super) fn unwrap_bad_selection(error: anyhow::Error) -> anyhow::Error {
    let cause = error.downcast_ref::<Failure>().and_then(Failure::cause);
    let fault =
        cause.filter(|it| it.is::<BadSelection>()).and_then(|it| it.downcast_ref::<Fault>());
    fault.cloned().map_or(error, anyhow::Error::from)
}
