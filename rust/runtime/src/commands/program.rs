//! An ended command buffer, and one run of it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::calls::{Call, Failure, Mode, Task};
use crate::copy::FirstFailure;
use crate::cuda::{CudaStream, Graph};
use crate::threads::lock;
use crate::timeline::Executable;
use crate::{Deadline, Device, Stream, Transfer, View};

#[allow(
    clippy::large_enum_variant,
    reason = "copies are the common case, and a box would cost them"
)]
pub(super) enum Command {
    Transfer(Transfer),
    Call(Call),
}

impl Command {
    fn queue(
        &self,
        stream: &Stream,
        run_index: u64,
        failure: &FirstFailure,
    ) -> Result<Option<Task>> {
        match self {
            Command::Transfer(transfer) => {
                stream.transfer_keeping(transfer, failure).map(|()| None)
            }
            Command::Call(call) => Call { run_index, ..call.clone() }.queue(stream).map(Some),
        }
    }

    fn views(&self) -> Vec<&View> {
        match self {
            Command::Transfer(transfer) => transfer.views().collect(),
            Command::Call(call) => {
                call.args.iter().chain(call.outs.iter().map(|it| &it.view)).collect()
            }
        }
    }

    fn nbytes(&self) -> usize {
        match self {
            Command::Transfer(transfer) => transfer.nbytes(),
            Command::Call(call) => call.args.iter().map(View::nbytes).sum(),
        }
    }

    fn mode(&self) -> Option<Mode> {
        if let Command::Call(call) = self { Some(call.mode) } else { None }
    }
}

pub(super) struct Program {
    /// A graph only borrows other libraries' arrays, so these are kept on a GPU too.
    commands: Vec<Command>,
    /// The arrays that `queue_dealloca` can release.
    transient: Vec<View>,
    nbytes: usize,
    can_fail: bool,
    has_notifications: bool,
    graph: Option<Captured>,
    /// Runs started. Held while one is launched, so that it is the index that its calls see.
    runs: Mutex<u64>,
}

struct Captured {
    graph: Graph,
    /// The first failure of each run, until that run collects it.
    failures: Arc<Mutex<HashMap<u64, Failure>>>,
    transfer_failure: FirstFailure,
    /// Held for the whole of a run if a transfer can fail, since a kernel's word names no run.
    /// A graph's launches follow one another in any case.
    turn: Option<Mutex<()>>,
    /// The calls belong to the stream of their capture.
    _stream: Stream,
}

impl Captured {
    fn new(device: &Device, commands: &[Command]) -> Result<Captured> {
        let (stream, failures) = (device.create_stream()?, Arc::new(Mutex::new(HashMap::new())));
        let transfer_failure = FirstFailure::default();
        let record = |command: &Command| {
            let failures = failures.clone();
            let keep = move |it: Failure| _ = lock(&failures).entry(it.run()).or_insert(it);
            command
                .queue(&stream, 0, &transfer_failure)?
                .inspect(|task| task.divert_failures(keep));
            Ok(())
        };
        let on_gpu = stream.cuda().expect("the device is a GPU");
        let graph = Graph::capture(on_gpu, || commands.iter().try_for_each(record))?;
        let can_fail = |it: &Command| matches!(it, Command::Transfer(it) if it.can_fail());
        let turn = commands.iter().any(can_fail).then(Mutex::default);
        Ok(Captured { graph, failures, transfer_failure, turn, _stream: stream })
    }
}

impl Program {
    /// Takes the commands, unless it fails.
    pub(super) fn new(device: &Device, commands: &mut Vec<Command>) -> Result<Program> {
        let views = commands.iter().flat_map(Command::views);
        Ok(Program {
            transient: views.filter(|view| view.buffer().address() == 0).cloned().collect(),
            graph: device.cuda().map(|_| Captured::new(device, commands)).transpose()?,
            nbytes: commands.iter().map(Command::nbytes).fold(0, usize::saturating_add),
            can_fail: commands.iter().any(|command| match command {
                Command::Transfer(transfer) => device.cuda().is_some() && transfer.can_fail(),
                Command::Call(_) => true,
            }),
            has_notifications: commands.iter().any(|it| it.mode() == Some(Mode::Notify)),
            commands: std::mem::take(commands),
            runs: Mutex::new(0),
        })
    }

    /// Refuses to run with a buffer that has been released.
    pub fn check(&self) -> Result<()> {
        self.transient.iter().try_for_each(|view| view.check_transfer("queue_execute"))
    }

    fn start(&self, launch: impl FnOnce() -> Result<()>) -> Result<u64> {
        self.check()?;
        let mut runs = lock(&self.runs);
        launch()?;
        *runs += 1;
        Ok(*runs - 1)
    }

    fn run_on_cpu(&self, stream: &Stream) -> Result<()> {
        let (run, mut tasks) = (self.start(|| Ok(()))?, Vec::new());
        let transfer_failure = FirstFailure::default();
        let queue = |command: &Command| {
            let task = command.queue(stream, run, &transfer_failure)?;
            // Nobody else is to see a failure while the rest of the buffer runs.
            tasks.extend(task.inspect(|task| task.divert_failures(drop)));
            anyhow::Ok(())
        };
        let queued = self.commands.iter().try_for_each(queue);
        self.wait(stream)?;
        tasks
            .iter()
            .map(|task| task.result(Deadline::NEVER))
            .fold(queued.and(transfer_failure.take()), Result::and)
    }

    fn wait(&self, stream: &Stream) -> Result<()> {
        stream.backend().wait(Deadline::NEVER)?;
        if self.has_notifications {
            stream.backend().wait_for_lane(Deadline::NEVER)?;
        }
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
        self.check()?;
        let outcomes = self.commands.iter().map(|command| match command {
            Command::Transfer(transfer) => transfer.run_on_worker(device),
            Command::Call(_) => unreachable!("it has no calls"),
        });
        outcomes.fold(Ok(()), Result::and)
    }

    fn launch(&self, stream: &CudaStream) -> Result<u64> {
        let captured = self.graph.as_ref().expect("the device is a GPU");
        self.start(|| captured.graph.launch(stream))
    }

    fn run(&self, stream: &Stream) -> Result<()> {
        let (Some(captured), Some(on_gpu)) = (&self.graph, stream.cuda()) else {
            return self.run_on_cpu(stream);
        };
        let _turn = captured.turn.as_ref().map(lock);
        let run = self.launch(on_gpu)?;
        self.wait(stream)?;
        let failure = lock(&captured.failures).remove(&run);
        captured.transfer_failure.take().and(failure.map_or(Ok(()), |it| Err(it.to_error())))
    }
}
