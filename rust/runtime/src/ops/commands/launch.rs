//! Other libraries' work in a command buffer.

use std::sync::Arc;

use anyhow::Result;

use crate::calls::{Call, Function, LONGEST_STALL, Options, Run};
use crate::{Deadline, Device, Stream, failure};

/// A function that queues work on the stream that it is given. For a GPU it is called once, by
/// [`super::CommandBuffer::end`]. For the CPU device it is called in each run, on a worker. It is
/// dropped on any thread, so its drop must not block.
pub trait Launch: Send + Sync + 'static {
    /// What errors and traces call it.
    fn name(&self) -> Arc<str>;

    fn launch(&self, stream: &Stream) -> Result<()>;
}

/// On the CPU device a launch does the work itself, so it is a call with the longest time limit.
pub(super) fn as_call(launch: Arc<dyn Launch>, device: &Device) -> Call {
    let options = Options { max_stall: LONGEST_STALL, ..Options::default() };
    Call::new(Arc::new(OnCpu { launch, device: device.clone() }), options)
}

struct OnCpu {
    launch: Arc<dyn Launch>,
    device: Device,
}

impl Function for OnCpu {
    fn name(&self) -> Arc<str> {
        self.launch.name()
    }

    /// The run's own stream is waiting for this function, so the launch is given another.
    fn run(&self, _run: &Run) -> Result<()> {
        let stream = self.device.create_stream()?;
        let launched = stream.launching(None, || self.launch.launch(&stream));
        let state = stream.state();
        stream.timepoint().wait(Deadline::NEVER)?;
        state.background().timeline().latest().wait(Deadline::NEVER)?;
        launched.and_then(|()| failure::check_eager(state))
    }
}
