//! A command buffer that has ended, and the ways to run it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::backend::gpu::{GpuStream, Graph};
use crate::calls::{Join, Mode, Recorded};
use crate::failure::Divert;
use crate::memory::HostWrites;
use crate::ops::Op;
use crate::profile::{Label, Range};
use crate::stream::{Backend, FirstFailure, WeakFirstFailure};
use crate::threads::lock;
use crate::threads::process::PerProcess;
use crate::threads::queue::Queue;
use crate::{Buffer, Device, Stream, Transfer, View, require};

/// The runs that queue operations are waiting for, by their indices. Such a run's failure goes to
/// its operation's signals, and nowhere else.
#[derive(Clone, Default)]
pub(super) struct AwaitedRuns(Arc<PerProcess<Mutex<BTreeMap<u64, WeakFirstFailure>>>>);

impl AwaitedRuns {
    /// Takes the failures of awaited runs. A call's failure knows its run. That of a transfer in a
    /// graph does not, and goes to the oldest run.
    pub fn divert(&self) -> Divert {
        let runs = self.0.clone();
        Arc::new(move |failure| {
            let runs = lock(runs.get());
            match failure.replay() {
                Some(index) => runs.get(&index).is_some_and(|first| first.offer(failure)),
                None => runs.values().any(|first| first.offer(failure)),
            }
        })
    }

    fn add(&self, index: u64, first: &FirstFailure) {
        let mut runs = lock(self.0.get());
        runs.retain(|_, first| first.is_wanted());
        runs.insert(index, first.downgrade());
    }
}

/// The commands of a buffer that has ended. Any thread may run them.
pub struct Program {
    device: Device,
    /// A graph only borrows other libraries' arrays, so the commands are kept on a GPU too.
    commands: Vec<Op>,
    /// The arrays that `queue_dealloca` can release.
    transient: Vec<View>,
    /// hostline's own buffers on a GPU. Their exports must be ordered after each run.
    on_gpu: Vec<Buffer>,
    pub(in crate::ops) host_writes: HostWrites,
    nbytes: usize,
    needs_own_stream: bool,
    may_notify: bool,
    /// The graph, and the stream that it was captured on, to which its calls belong.
    graph: Option<(Graph, Stream)>,
    awaited: AwaitedRuns,
    /// How many runs have been queued. It stays locked while one is queued, so that the count is
    /// the index that the run's calls see.
    runs: PerProcess<Mutex<u64>>,
    turns: Option<Arc<Queue>>,
}

/// One run of the commands, while it is being queued on the CPU device or captured on a GPU.
struct Queuing<'a> {
    stream: &'a Stream,
    index: u64,
    divert: Option<&'a Divert>,
    /// The calls that are yet to be joined, by their positions.
    joins: HashMap<usize, Join>,
}

impl<'a> Queuing<'a> {
    fn new(stream: &'a Stream, index: u64, divert: Option<&'a Divert>) -> Queuing<'a> {
        Queuing { stream, index, divert, joins: HashMap::new() }
    }

    fn add(&mut self, position: usize, command: &Op) -> Result<()> {
        let Queuing { stream, index, divert, ref mut joins } = *self;
        match command {
            Op::Transfer(transfer) => stream.transfer_diverted(transfer, divert),
            Op::Recorded(call) => {
                call.queue(stream, index).map(|join| joins.extend(join.map(|it| (position, it))))
            }
            Op::Join(call) => {
                joins.remove(call).expect("its call came first").queue(stream, stream)
            }
            Op::Launch(launch) => stream.launching(divert, || launch.launch(stream)),
            _ => unreachable!("a command buffer refuses other work"),
        }
    }
}

fn is_blocking_call(command: &Op) -> bool {
    matches!(command, Op::Recorded(call) if call.signature.options.mode == Mode::Blocking)
}

fn views_of(command: &Op) -> Vec<&View> {
    match command {
        Op::Transfer(transfer) => transfer.views().collect(),
        Op::Recorded(call) => call.signature.views().collect(),
        _ => Vec::new(),
    }
}

impl Program {
    /// On a GPU it builds the graph. It takes the commands, unless it fails.
    pub(super) fn new(
        device: &Device,
        commands: &mut Vec<Op>,
        awaited: &AwaitedRuns,
    ) -> Result<Program> {
        // A launch can queue anything. Only a GPU has them: the CPU device records each as a call.
        let has_launch = commands.iter().any(|it| matches!(it, Op::Launch(_)));
        let capture = |context| {
            // Other libraries remember the streams that they have seen: torch keeps a cuBLAS
            // workspace for each, and may wait for one when it frees memory.
            let open = if has_launch { GpuStream::lasting } else { GpuStream::create };
            let gpu = open(context)?;
            let stream = Stream::new(device.clone(), Backend::Gpu(gpu.clone()));
            let record = || {
                let divert = awaited.divert();
                let mut queuing = Queuing::new(&stream, 0, Some(&divert));
                commands.iter().enumerate().try_for_each(|(at, command)| queuing.add(at, command))
            };
            anyhow::Ok((Graph::capture(&gpu, record)?, stream))
        };
        let (views, mut seen) = (commands.iter().flat_map(views_of), HashSet::new());
        let is_own = |it: &&Buffer| !it.is_host() && !it.is_foreign() && seen.insert(it.id());
        let reads_index = |it: &Op| matches!(it, Op::Transfer(transfer) if transfer.can_fail());
        let notifies = |it: &Op| matches!(it, Op::Recorded(call) if call.signature.options.mode == Mode::Notify);
        let kernel_can_fail =
            has_launch || device.context().is_some() && commands.iter().any(reads_index);
        Ok(Program {
            device: device.clone(),
            graph: device.context().map(capture).transpose()?,
            transient: views.clone().filter(|view| view.buffer().is_deferred()).cloned().collect(),
            on_gpu: views.map(View::buffer).filter(is_own).cloned().collect(),
            host_writes: HostWrites::of(commands.iter().flat_map(Op::destinations)),
            nbytes: commands.iter().map(Op::nbytes).fold(0, usize::saturating_add),
            needs_own_stream: kernel_can_fail
                || commands.iter().any(|it| !matches!(it, Op::Transfer(_))),
            turns: kernel_can_fail.then(Queue::new),
            may_notify: has_launch || commands.iter().any(notifies),
            commands: std::mem::take(commands),
            awaited: awaited.clone(),
            runs: PerProcess::new(),
        })
    }

    /// How many commands it has.
    pub(in crate::ops) fn len(&self) -> usize {
        self.commands.len()
    }

    pub(in crate::ops) fn nbytes(&self) -> usize {
        self.nbytes
    }

    pub(in crate::ops) fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        self.commands
            .iter()
            .filter_map(|it| if let Op::Transfer(it) = it { Some(it) } else { None })
    }

    /// Whether it has calls, or on a GPU transfers that read an index or a count.
    pub(in crate::ops) fn needs_own_stream(&self) -> bool {
        self.needs_own_stream
    }

    /// Whether a run can leave functions running behind its stream.
    pub(in crate::ops) fn may_notify(&self) -> bool {
        self.may_notify
    }

    /// The queue in which awaited runs must take turns, if the graph has a transfer that can fail.
    /// Such a transfer cannot say which run it failed in.
    pub(in crate::ops) fn turns(&self) -> Option<&Arc<Queue>> {
        self.turns.as_ref()
    }

    /// Refuses to run on another device, or with a buffer that has been released.
    pub(in crate::ops) fn check(&self, operation: &str, device: &Device) -> Result<()> {
        require!(
            device.same_hardware(&self.device),
            Value,
            "{operation}: the command buffer is for {} and cannot run on {device}; execute it on \
             its own device",
            self.device
        );
        self.check_buffers(operation)
    }

    /// Refuses to run with a buffer that has been released. That can happen while a run is held.
    pub(in crate::ops) fn check_buffers(&self, operation: &str) -> Result<()> {
        self.transient.iter().try_for_each(|view| view.check_transfer(operation))
    }

    /// Whether anything but its command buffer holds it, or holds one of its calls.
    pub(super) fn is_running(self: &Arc<Self>) -> bool {
        let is_held = |command: &Op| matches!(command, Op::Recorded(call) if call.is_running());
        Arc::strong_count(self) > 1 || self.commands.iter().any(is_held)
    }

    fn calls(&self) -> impl Iterator<Item = &Recorded> {
        self.commands.iter().filter_map(Op::recorded)
    }

    fn call_at(&self, position: usize) -> &Recorded {
        self.commands[position].recorded().expect("a series has only calls")
    }

    /// Launches the graph, or on the CPU device queues the commands.
    fn queue_run(
        self: &Arc<Self>,
        stream: &Stream,
        index: u64,
        divert: Option<&Divert>,
    ) -> Result<()> {
        if let Some(((graph, _), stream)) = self.graph.as_ref().zip(stream.gpu()) {
            return graph.launch(stream);
        }
        let (mut queuing, mut end) = (Queuing::new(stream, index, divert), 0);
        for group in self.commands.chunk_by(|a, b| is_blocking_call(a) && is_blocking_call(b)) {
            let positions = end..end + group.len();
            end = positions.end;
            match group {
                [command] => queuing.add(positions.start, command)?,
                _ => Recorded::queue_series(self.clone(), positions, Self::call_at, stream, index)?,
            }
        }
        Ok(())
    }

    /// Counts a run, and gives its index to the function that queues it.
    fn start(&self, queue: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        let mut runs = lock(self.runs.get());
        queue(*runs).map(|()| *runs += 1)
    }

    /// Queues one run, whose commands fail as they would if they were queued one by one.
    pub(in crate::ops) fn execute(self: Arc<Self>, stream: &Stream) -> Result<()> {
        let (_range, nbytes) = (Range::begin("execute"), self.nbytes);
        let queue_run = || {
            let mut run = 0;
            let work = stream.gpu().map(GpuStream::enqueue).transpose()?;
            self.start(|index| {
                run = index;
                self.calls().for_each(|call| call.promise_values(index, stream));
                self.queue_run(stream, index, None)
            })?;
            let Some(mut work) = work else { return Ok(()) };
            self.on_gpu.iter().try_for_each(|buffer| work.keep_buffer(buffer))?;
            work.on_completion(move |_| {
                self.calls().for_each(|call| call.forget_values_if_skipped(run));
            });
            Ok(())
        };
        stream.traced(|| Label::new("queue", "execute").moving(nbytes), queue_run)
    }

    /// Queues one replay of the graph. The caller keeps the program until that has ended.
    pub(in crate::ops) fn launch(&self, stream: &GpuStream) -> Result<()> {
        self.start(|_| self.graph.as_ref().expect("the device is a GPU").0.launch(stream))
    }

    /// Queues one run whose failure goes to `first` alone. The caller keeps the program until that
    /// run has ended.
    pub(in crate::ops) fn queue_awaited(
        self: &Arc<Self>,
        stream: &Stream,
        first: &FirstFailure,
    ) -> Result<()> {
        self.check_buffers("queue_execute")?;
        self.start(|index| {
            self.awaited.add(index, first);
            self.queue_run(stream, index, Some(&first.divert()))
        })
    }
}
