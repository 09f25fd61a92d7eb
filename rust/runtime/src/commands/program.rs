//! An ended command buffer, and one run of it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::Launch;
use crate::backend::gpu::{GpuStream, Graph};
use crate::calls::{Mode, Recorded};
use crate::failure::{Divert, Failure};
use crate::stream::Backend;
use crate::threads::lock;
use crate::threads::process::PerProcess;
use crate::timeline::Executable;
use crate::{Buffer, Deadline, Device, Stream, Transfer, View, require};

#[allow(
    clippy::large_enum_variant,
    reason = "copies are the common case, and a box would cost them"
)]
pub(super) enum Command {
    Transfer(Transfer),
    Call(Recorded),
    /// With the position of its call.
    Join(usize),
    /// On a GPU.
    Launch(Arc<dyn Launch>),
}

impl Command {
    fn views(&self) -> Vec<&View> {
        match self {
            Command::Transfer(transfer) => transfer.views().collect(),
            Command::Call(call) => call.signature.views().collect(),
            Command::Join(_) | Command::Launch(_) => Vec::new(),
        }
    }

    fn nbytes(&self) -> usize {
        match self {
            Command::Transfer(transfer) => transfer.nbytes(),
            Command::Call(call) => call.signature.nbytes(),
            Command::Join(_) | Command::Launch(_) => 0,
        }
    }
}

/// The runs that a queue operation waits for, each with its first failure. Such a failure goes to
/// the operation's signals, and nowhere else.
#[derive(Clone, Default)]
pub(super) struct Awaited(Arc<PerProcess<Mutex<FirstFailures>>>);

type FirstFailures = BTreeMap<u64, Option<Failure>>;

impl Awaited {
    /// For the failures of `run`. Without it, a call's failure knows its run, and a graph's
    /// transfer, which does not, fails the oldest.
    pub fn divert(&self, run: Option<u64>) -> Divert {
        let awaited = self.0.clone();
        Arc::new(move |failure| {
            let mut awaited = lock(awaited.get());
            let first = match run.or(failure.replay()) {
                Some(run) => awaited.get_mut(&run),
                None => awaited.values_mut().next(),
            };
            first.map(|first| first.get_or_insert_with(|| failure.clone())).is_some()
        })
    }
}

pub(super) struct Program {
    /// A graph only borrows other libraries' arrays, so these are kept on a GPU too.
    commands: Vec<Command>,
    /// The arrays that `queue_dealloca` can release.
    transient: Vec<View>,
    /// hostline's own memory on a GPU, whose exports are ordered after a run.
    on_gpu: Vec<Buffer>,
    nbytes: usize,
    can_fail: bool,
    may_notify: bool,
    /// With the stream of its capture, which its calls belong to.
    graph: Option<(Graph, Stream)>,
    awaited: Awaited,
    /// Runs started. Held while one is queued, so that it is the index that its calls see.
    runs: PerProcess<Mutex<u64>>,
    /// A graph's transfer cannot say which run failed, so with one, awaited runs take turns.
    turn: Option<Mutex<()>>,
}

/// Queues the run `index` on the CPU device, or adds all runs to the capture of a GPU's stream.
fn queue(commands: &[Command], stream: &Stream, index: u64, divert: Option<&Divert>) -> Result<()> {
    let mut joins = HashMap::new();
    commands.iter().enumerate().try_for_each(|(position, command)| match command {
        Command::Transfer(transfer) => stream.transfer_diverted(transfer, divert),
        Command::Call(call) => {
            call.queue(stream, index).map(|join| joins.extend(join.map(|it| (position, it))))
        }
        Command::Join(call) => {
            joins.remove(call).expect("its call came first").queue(stream, stream)
        }
        Command::Launch(launch) => stream.launching(divert, || launch.launch(stream)),
    })
}

impl Program {
    /// Takes the commands, unless it fails.
    pub(super) fn new(
        device: &Device,
        commands: &mut Vec<Command>,
        awaited: &Awaited,
    ) -> Result<Program> {
        let capture = |context| {
            // Other libraries remember the streams that they have seen: torch keeps a cuBLAS
            // workspace for each, and may wait for one when it frees memory.
            let is_shown = commands.iter().any(|command| matches!(command, Command::Launch(_)));
            let open = if is_shown { GpuStream::lasting } else { GpuStream::create };
            let stream = Stream::new(device.clone(), Backend::Gpu(open(context)?));
            let divert = awaited.divert(None);
            let record = || queue(commands, &stream, 0, Some(&divert));
            anyhow::Ok((
                Graph::capture(stream.gpu().expect("the device is a GPU"), record)?,
                stream.clone(),
            ))
        };
        let (views, mut seen) = (commands.iter().flat_map(Command::views), HashSet::new());
        let is_own = |it: &&Buffer| !it.is_host() && !it.is_foreign() && seen.insert(it.id());
        let may_fail = |it: &Command| match it {
            Command::Transfer(transfer) => transfer.can_fail(),
            _ => matches!(it, Command::Launch(_)),
        };
        let may_notify = |it: &Command| match it {
            Command::Call(call) => call.signature.options.mode == Mode::Notify,
            _ => matches!(it, Command::Launch(_)),
        };
        let may_fail_on_gpu = device.context().is_some() && commands.iter().any(may_fail);
        Ok(Program {
            graph: device.context().map(capture).transpose()?,
            transient: views.clone().filter(|view| view.buffer().is_deferred()).cloned().collect(),
            on_gpu: views.map(View::buffer).filter(is_own).cloned().collect(),
            nbytes: commands.iter().map(Command::nbytes).fold(0, usize::saturating_add),
            can_fail: may_fail_on_gpu
                || commands.iter().any(|it| !matches!(it, Command::Transfer(_))),
            turn: may_fail_on_gpu.then(Mutex::default),
            may_notify: commands.iter().any(may_notify),
            commands: std::mem::take(commands),
            awaited: awaited.clone(),
            runs: PerProcess::new(),
        })
    }

    /// Refuses to run with a buffer that has been released.
    pub fn check(&self, operation: &str) -> Result<()> {
        self.transient.iter().try_for_each(|view| view.check_transfer(operation))
    }

    /// Whether anything but its command buffer holds it, or one of its calls.
    pub fn is_running(self: &Arc<Self>) -> bool {
        let is_held =
            |command: &Command| matches!(command, Command::Call(call) if call.is_running());
        Arc::strong_count(self) > 1 || self.commands.iter().any(is_held)
    }

    /// Gives `queue` the index of the run that it queues.
    fn start(&self, queue: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        let mut runs = lock(self.runs.get());
        queue(*runs).map(|()| *runs += 1)
    }

    /// One run in the order of a stream, which nobody waits for.
    pub fn execute(self: Arc<Self>, stream: &Stream) -> Result<()> {
        let Some(stream) = stream.gpu() else {
            return self.start(|index| queue(&self.commands, stream, index, None));
        };
        let mut work = stream.enqueue()?;
        require!(
            !work.is_captured(),
            Value,
            "execute: the stream is being captured, and a graph cannot launch another; queue the \
             commands themselves in the capture"
        );
        self.launch(stream)?;
        self.on_gpu.iter().try_for_each(|buffer| work.keep_buffer(buffer))?;
        work.on_completion(move |_| drop(self));
        Ok(())
    }
}

impl Executable for Program {
    fn len(&self) -> usize {
        self.commands.len()
    }

    fn nbytes(&self) -> usize {
        self.nbytes
    }

    fn can_fail(&self) -> bool {
        self.can_fail
    }

    fn run_here(&self, device: &Device) -> Result<()> {
        self.check("queue_execute")?;
        let outcomes = self.commands.iter().map(|command| match command {
            Command::Transfer(transfer) => transfer.run_for_queue(device),
            _ => unreachable!("it has no calls"),
        });
        outcomes.fold(Ok(()), Result::and)
    }

    fn launch(&self, stream: &GpuStream) -> Result<()> {
        self.check("queue_execute")?;
        self.start(|_| self.graph.as_ref().expect("the device is a GPU").0.launch(stream))
    }

    fn run(&self, stream: &Stream) -> Result<()> {
        self.check("queue_execute")?;
        let (_turn, mut run) = (self.turn.as_ref().map(lock), 0);
        let queued = self.start(|index| {
            run = index;
            lock(self.awaited.0.get()).insert(index, None);
            match self.graph.as_ref().zip(stream.gpu()) {
                Some(((graph, _), stream)) => graph.launch(stream),
                None => {
                    queue(&self.commands, stream, index, Some(&self.awaited.divert(Some(index))))
                }
            }
        });
        let mut waited = stream.backend().wait(Deadline::NEVER);
        if self.may_notify {
            waited = waited.and_then(|_| stream.wait_for_background(Deadline::NEVER));
        }
        let failure = lock(self.awaited.0.get()).remove(&run).flatten();
        queued.and(waited).and(failure.map_or(Ok(()), |failure| Err(failure.to_error())))
    }
}
