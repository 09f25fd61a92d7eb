//! Command buffers: work that is recorded once and run any number of times.

mod launch;
mod program;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use anyhow::Result;

pub use launch::Launch;
use program::{Awaited, Command, Program};

use crate::calls::{Call, Mode, Recorded, Task};
use crate::profile::{Label, Range};
use crate::threads::lock;
use crate::threads::process::{LetGo, let_go_at_exit};
use crate::timeline::{Executable, Work};
use crate::{Device, Kind, Order, Stream, Transfer, fail, require};

/// The most commands in one buffer.
const MAX_COMMANDS: usize = 1 << 20;

/// A shared handle. It keeps alive all that it has recorded, and any thread may use it.
#[derive(Clone)]
pub struct CommandBuffer(Arc<Shared>);

struct Shared {
    device: Device,
    awaited: Awaited,
    state: Mutex<State>,
}

enum State {
    Recording(Recording),
    /// Its graph is being captured, or the process is exiting.
    Ending,
    Ended(Arc<Program>),
}

#[derive(Default)]
struct Recording {
    commands: Vec<Command>,
    /// The positions of the deferred calls that have no join yet.
    unjoined: BTreeSet<usize>,
}

impl Recording {
    fn call_at(&self, position: usize) -> &Recorded {
        let Command::Call(call) = &self.commands[position] else { unreachable!("it is a call's") };
        call
    }
}

impl LetGo for Shared {
    fn let_go(self: Arc<Self>) {
        let _former = std::mem::replace(&mut *lock(&self.state), State::Ending);
    }
}

impl Device {
    pub fn create_command_buffer(&self) -> CommandBuffer {
        let state = Mutex::new(State::Recording(Recording::default()));
        let shared = Arc::new(Shared { device: self.clone(), awaited: Awaited::default(), state });
        let_go_at_exit(&shared);
        CommandBuffer(shared)
    }

    /// Runs ended command buffers of this device, one after another. With none it is a barrier. If
    /// a command fails, the rest of its buffer still runs, and then the signals fail. They wait for
    /// notifications too. Otherwise as [`Device::queue_transfer`].
    pub fn queue_execute(&self, commands: &[CommandBuffer], order: Order) -> Result<()> {
        let programs = commands.iter().map(|it| Ok(it.program_for("queue_execute", self)? as _));
        self.submit(Work::Execute(programs.collect::<Result<_>>()?), order)
    }
}

impl Stream {
    /// Queues one run of an ended command buffer, and keeps the buffer until that has ended. Its
    /// commands fail as they would if they were queued one by one. Any thread may call it, and it
    /// can block as queuing does.
    pub fn execute(&self, commands: &CommandBuffer) -> Result<()> {
        let program = commands.program_for("execute", self.device())?;
        let label = || Label::new("queue", "execute").moving(program.nbytes());
        let _range = Range::begin("execute");
        self.traced(label, || program.clone().execute(self))
    }
}

impl CommandBuffer {
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub fn transfer(&self, transfer: Transfer) -> Result<()> {
        transfer.check_reach(self.device())?;
        self.record(transfer.operation(), |_| Ok(Command::Transfer(transfer)))
    }

    /// The task stands for all runs, as a captured call's does.
    pub fn call(&self, call: Call) -> Result<Task> {
        let (call, task) = Recorded::new(call, self.device(), self.0.awaited.divert(None))?;
        let record = |recording: &mut Recording| {
            if call.signature.options.mode == Mode::Deferred {
                recording.unjoined.insert(recording.commands.len());
            }
            Ok(Command::Call(call))
        };
        self.record("call", record).map(|()| task)
    }

    /// Records the wait for a deferred call of this buffer, and the writing of its outputs.
    pub fn join(&self, task: &Task) -> Result<()> {
        self.record("join", |recording| {
            let found =
                recording.unjoined.iter().copied().find(|&at| recording.call_at(at).is_of(task));
            let Some(position) = found else {
                fail!(
                    Value,
                    "join: the call of {} awaits no join in this command buffer; record it here \
                     with join=False, and join it once",
                    task.name()
                );
            };
            recording.unjoined.remove(&position);
            Ok(Command::Join(position))
        })
    }

    /// Records whatever `launch` queues on the stream that it is given. For a GPU it is called once,
    /// by [`CommandBuffer::end`]. For the CPU device it is called in each run, on a worker.
    pub fn launch(&self, launch: Arc<dyn Launch>) -> Result<()> {
        match self.device().context() {
            Some(_) => self.record("launch", |_| Ok(Command::Launch(launch))),
            None => self.call(launch::as_call(launch, self.device())).map(drop),
        }
    }

    fn record(
        &self,
        operation: &str,
        make: impl FnOnce(&mut Recording) -> Result<Command>,
    ) -> Result<()> {
        let State::Recording(recording) = &mut *lock(&self.0.state) else {
            fail!(
                Value,
                "{operation}: the command buffer has ended and cannot change; record into a new one"
            );
        };
        require!(
            recording.commands.len() < MAX_COMMANDS,
            Memory,
            "{operation}: the command buffer is at its limit of {MAX_COMMANDS} commands; record \
             the rest into another"
        );
        let command = make(recording)?;
        recording.commands.push(command);
        Ok(())
    }

    pub fn is_ended(&self) -> bool {
        !matches!(*lock(&self.0.state), State::Recording(_))
    }

    /// Whether a queued run or another handle holds what it has recorded.
    pub fn is_shared(&self) -> bool {
        // A cycle collector asks, which must not wait while `end` builds a graph.
        let Ok(state) = self.0.state.try_lock() else { return true };
        Arc::strong_count(&self.0) > 1
            || matches!(&*state, State::Ended(program) if program.is_running())
    }

    /// Ends the recording, and on a GPU builds the graph. If that fails, it is still recording.
    pub fn end(&self) -> Result<()> {
        let mut state = lock(&self.0.state);
        let State::Recording(recording) = &mut *state else {
            fail!(Value, "end: the command buffer has already ended; end it once");
        };
        if let Some(call) = recording.unjoined.first().map(|&at| recording.call_at(at)) {
            fail!(
                Value,
                "end: the call of {} has join=False and no join; record commands.join(task)",
                call.name()
            );
        }
        let mut recording = std::mem::take(recording);
        *state = State::Ending;
        // A launch runs the user's code, which may use this buffer.
        drop(state);
        let program = Program::new(self.device(), &mut recording.commands, &self.0.awaited);
        let (state, outcome) = match program {
            Ok(program) => (State::Ended(Arc::new(program)), Ok(())),
            Err(error) => (State::Recording(recording), Err(error)),
        };
        *lock(&self.0.state) = state;
        outcome
    }

    fn program_for(&self, operation: &str, device: &Device) -> Result<Arc<Program>> {
        require!(
            device.same_hardware(self.device()),
            Value,
            "{operation}: the command buffer is for {} and cannot run on {device}; execute it on \
             its own device",
            self.device()
        );
        match &*lock(&self.0.state) {
            State::Ended(program) => program.check(operation).map(|()| program.clone()),
            _ => Err(Kind::Value.error(format_args!(
                "{operation}: the command buffer is recording; call end() first"
            ))),
        }
    }
}
