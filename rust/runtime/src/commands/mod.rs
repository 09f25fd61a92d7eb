//! Command buffers: work that is recorded once and run any number of times.

mod program;

use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::calls::{Call, LetGo, Mode, let_go_at_exit};
use crate::threads::lock;
use crate::timeline::{Executable, Work};
use crate::{Device, Order, Transfer, fail, require};
use program::{Command, Program};

/// The most commands in one buffer.
const MAX_COMMANDS: usize = 1 << 20;

/// A shared handle. It keeps alive all that it has recorded, and any thread may use it.
#[derive(Clone)]
pub struct CommandBuffer(Arc<Shared>);

struct Shared {
    device: Device,
    /// Empty once there is a program.
    recorded: Mutex<Vec<Command>>,
    program: Mutex<Option<Arc<Program>>>,
}

impl LetGo for Shared {
    fn let_go(self: Arc<Self>) {
        lock(&self.recorded).clear();
        let _program = lock(&self.program).take();
    }
}

impl Device {
    pub fn create_command_buffer(&self) -> CommandBuffer {
        let (recorded, program) = Default::default();
        let shared = Arc::new(Shared { device: self.clone(), recorded, program });
        let_go_at_exit(&shared);
        CommandBuffer(shared)
    }

    /// Runs ended command buffers of this device, one after another. With none it is a barrier.
    /// Otherwise as [`Device::queue_transfer`].
    pub fn queue_execute(&self, commands: &[CommandBuffer], order: Order) -> Result<()> {
        let programs = commands.iter().map(|buffer| buffer.program_for(self));
        self.submit(Work::Execute(programs.collect::<Result<_>>()?), order)
    }
}

impl CommandBuffer {
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// If it fails when it runs, the rest of the buffer still runs, and then the signals fail.
    pub fn transfer(&self, transfer: Transfer) -> Result<()> {
        transfer.check_reach(self.device())?;
        self.record(transfer.operation(), Command::Transfer(transfer))
    }

    /// Records a blocking call or a notification. If it fails, the rest of the buffer still runs,
    /// and then the signals fail. They wait for notifications too.
    pub fn call(&self, call: Call) -> Result<()> {
        require!(
            call.mode != Mode::Deferred,
            Value,
            "call: a command buffer has no place for a join; record a blocking call"
        );
        self.device().check_call("call", &call)?;
        call.function.note_capture();
        self.record("call", Command::Call(call))
    }

    fn record(&self, operation: &str, command: Command) -> Result<()> {
        let mut recorded = lock(&self.0.recorded);
        require!(
            !self.is_ended(),
            Value,
            "{operation}: the command buffer has ended and cannot change; record into a new one"
        );
        require!(
            recorded.len() < MAX_COMMANDS,
            Memory,
            "{operation}: the command buffer is at its limit of {MAX_COMMANDS} commands; record \
             the rest into another"
        );
        recorded.push(command);
        Ok(())
    }

    pub fn is_ended(&self) -> bool {
        lock(&self.0.program).is_some()
    }

    /// Ends the recording, and on a GPU builds the graph. If that fails, it is still recording.
    pub fn end(&self) -> Result<()> {
        let mut recorded = lock(&self.0.recorded);
        require!(!self.is_ended(), Value, "end: the command buffer has already ended; end it once");
        let program = Program::new(self.device(), &mut recorded)?;
        *lock(&self.0.program) = Some(Arc::new(program));
        Ok(())
    }

    fn program_for(&self, device: &Device) -> Result<Arc<dyn Executable>> {
        require!(
            device.same_hardware(self.device()),
            Value,
            "queue_execute: the command buffer is for {} and cannot run on {device}; execute it \
             on its own device",
            self.device()
        );
        match &*lock(&self.0.program) {
            Some(program) => program.check().map(|()| program.clone() as _),
            None => {
                fail!(Value, "queue_execute: the command buffer is recording; call end() first")
            }
        }
    }
}
