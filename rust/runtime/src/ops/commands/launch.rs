//! Other libraries' work in a command buffer.

use std::sync::Arc;

use anyhow::Result;

use crate::calls::{Call, Function, LONGEST_STALL, Options, Run};
use crate::failure::{Divert, Severity, Submission};
use crate::{Deadline, Device, Stream};

/// A function that queues work on the stream that it is given. For a GPU it is called once, by
/// [`super::CommandBuffer::end`]. For the CPU device it is called in each run, on a worker. It is
/// dropped on any thread, so its drop must not block.
pub trait Launch: Send + Sync + 'static {
    /// What errors and traces call it.
    fn name(&self) -> Arc<str>;

    fn launch(&self, stream: &Stream) -> Result<()>;
}

/// On the CPU device a launch does the work itself, so it is a call with the longest time limit.
pub(super) fn as_call(launch: Arc<dyn Launch>, device: &Device, divert: Divert) -> Call {
    let options = Options { max_stall: LONGEST_STALL, ..Options::default() };
    let recorded = Submission::new(device.default_stream().clone(), true, Severity::Unplanned);
    Call::new(Arc::new(OnCpu { launch, device: device.clone(), recorded, divert }), options)
}

struct OnCpu {
    launch: Arc<dyn Launch>,
    device: Device,
    recorded: Submission,
    /// Where the failures of the command buffer's runs are offered first.
    divert: Divert,
}

impl Function for OnCpu {
    fn name(&self) -> Arc<str> {
        self.launch.name()
    }

    /// The run's own stream is waiting for this function, so the launch is given another.
    fn run(&self, run: &Run) -> Result<()> {
        let stream = self.device.create_stream()?;
        // What the launch queues fails as the buffer's own commands do, as it does in a GPU's graph.
        let (index, recorded, divert) = (run.index(), self.recorded.clone(), self.divert.clone());
        let to_buffer: Divert = Arc::new(move |failure| {
            failure.in_replay(index, &recorded).tell(Some(&divert));
            true
        });
        let launched = stream.launching(Some(&to_buffer), || self.launch.launch(&stream));
        stream.timepoint().wait(Deadline::NEVER)?;
        stream.state().end_of_calls().wait(Deadline::NEVER)?;
        launched
    }
}
