//! Command buffers: work that is recorded once and run any number of times.

mod launch;
mod program;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use anyhow::Result;

pub use launch::Launch;
use program::AwaitedRuns;
pub use program::Program;

use super::Op;
use crate::calls::{Mode, Recorded, Task};
use crate::threads::lock;
use crate::threads::process::{LetGo, let_go_at_exit};
use crate::{Device, fail, require};

/// The most commands in one buffer.
const MAX_COMMANDS: usize = 1 << 20;

/// A shared handle to a command buffer. It keeps alive all that it has recorded, and any thread may
/// use it.
#[derive(Clone)]
pub struct CommandBuffer(Arc<Shared>);

struct Shared {
    device: Device,
    awaited: AwaitedRuns,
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
    commands: Vec<Op>,
    /// The positions of the calls with `join=False` that have no join yet.
    unjoined: BTreeSet<usize>,
}

impl Recording {
    fn call_at(&self, position: usize) -> &Recorded {
        self.commands[position].recorded().expect("the position is that of a call")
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
        let shared =
            Arc::new(Shared { device: self.clone(), awaited: AwaitedRuns::default(), state });
        let_go_at_exit(&shared);
        CommandBuffer(shared)
    }
}

impl CommandBuffer {
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Adds work that has been validated. A call's task stands for all its runs.
    pub(super) fn record(&self, work: Op) -> Result<Option<Task>> {
        let (name, device) = (work.name(), self.device());
        let call = match work {
            Op::Call(call) => call,
            Op::Launch(launch) if device.context().is_none() => {
                launch::as_call(launch, device, self.0.awaited.divert())
            }
            Op::Transfer(_) | Op::Launch(_) => return self.push(name, |_| Ok(work)).map(|()| None),
            other => return Err(other.not_for("a command buffer")),
        };
        let (call, task) = Recorded::new(call, device, self.0.awaited.divert())?;
        self.push(name, |recording| {
            if call.signature.options.mode == Mode::JoinLater {
                recording.unjoined.insert(recording.commands.len());
            }
            Ok(Op::Recorded(call))
        })?;
        Ok(Some(task))
    }

    /// Records the wait for one of this buffer's `join=False` calls, which then writes its outputs.
    pub fn join(&self, task: &Task) -> Result<()> {
        self.push("join", |recording| {
            let found =
                recording.unjoined.iter().copied().find(|&at| recording.call_at(at).is_of(task));
            let Some(position) = found else {
                fail!(
                    Value,
                    "join: this command buffer has no unjoined call of {}; record it here with \
                     join=False, and join it once",
                    task.name()
                );
            };
            recording.unjoined.remove(&position);
            Ok(Op::Join(position))
        })
    }

    /// Appends the command that `make` gives, unless the buffer has ended or is full.
    fn push(&self, operation: &str, make: impl FnOnce(&mut Recording) -> Result<Op>) -> Result<()> {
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
        // Python's cycle collector asks this, and must not wait for the lock.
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
        // Building the graph runs the launches, whose code may use this buffer.
        drop(state);
        let program = Program::new(self.device(), &mut recording.commands, &self.0.awaited);
        let (state, outcome) = match program {
            Ok(program) => (State::Ended(Arc::new(program)), Ok(())),
            Err(error) => (State::Recording(recording), Err(error)),
        };
        *lock(&self.0.state) = state;
        outcome
    }

    pub(super) fn program(&self) -> Result<Arc<Program>> {
        match &*lock(&self.0.state) {
            State::Ended(program) => Ok(program.clone()),
            _ => fail!(Value, "the command buffer is recording; call end() first"),
        }
    }
}
