//! What queued GPU work keeps alive. It needs a driver, real or stand-in.

use hostline_runtime::{Buffer, Deadline, Device};

#[test]
fn a_host_step_does_not_release_what_later_work_uses() -> anyhow::Result<()> {
    let device = Device::gpu(0)?;
    let (stream, buffer) = (device.create_stream()?, Buffer::allocate(&device, 8, false, false)?);
    let mut work = stream.gpu().expect("it is a GPU's").enqueue()?;
    work.keep_buffer(&buffer)?;
    let holders = buffer.holders();
    work.on_host(|| Ok(()))?;
    stream.synchronize(Deadline::NEVER)?;
    assert_eq!(buffer.holders(), holders);
    Ok(())
}
