//! Transfers on a GPU's stream. It needs a driver: `make test` supplies the stand-in.

use anyhow::Result;
use hostline_runtime::{DType, Deadline, Device, Layout, Op, Stream, Target, Transfer, View, gpu};

const SHAPE: [usize; 2] = [90, 131];

fn queue(stream: &Stream, transfer: Transfer) -> Result<()> {
    Op::Transfer(transfer).submit(Target::Stream(stream)).map(drop)
}

#[test]
fn a_fill_writes_every_element_and_no_gap_in_every_memory() -> Result<()> {
    let stream = Device::gpu(0)?.create_stream()?;
    let dtype = DType::parse("uint32")?;
    let last_gpu = Device::gpu(gpu::gpus()?.len() - 1)?;
    let memories =
        [(stream.device(), false), (&last_gpu, false), (&last_gpu, true), (Device::cpu(), false)];
    let windows = [(0, SHAPE, [524, 4]), (524, [40, 89], [12, 524]), (520, [90, 130], [524, -4])];
    for (device, pinned) in memories {
        for (shift, shape, strides) in windows {
            for element in [0x0707_0707u32, 0x0102_0304] {
                let whole = View::allocate(device, &SHAPE, dtype, pinned, true)?;
                let window = whole.with_layout(shift, Layout::new(&shape, &strides, 4)?)?;
                let host = View::allocate(Device::cpu(), &SHAPE, dtype, false, false)?;
                queue(&stream, Transfer::fill(window.clone(), &element.to_ne_bytes())?)?;
                queue(&stream, Transfer::copy(whole, host.clone())?)?;
                stream.synchronize(Deadline::NEVER)?;

                let mut expected = vec![0; host.layout().count()];
                for index in 0..window.layout().count() {
                    let (row, column) = ((index / shape[1]) as isize, (index % shape[1]) as isize);
                    expected[(shift + row * strides[0] + column * strides[1]) as usize / 4] =
                        element;
                }
                let first = host.address() as *const u32;
                // SAFETY: `host` is that many words of host memory, and the stream is done with it.
                let found = unsafe { std::slice::from_raw_parts(first, expected.len()) };
                assert!(found == expected, "{element:#x} over {window} with strides {strides:?}");
            }
        }
    }
    Ok(())
}
