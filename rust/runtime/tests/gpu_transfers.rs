//! Transfers on a GPU's stream. It needs a driver: `make test` supplies the stand-in.

use anyhow::Result;
use hostline_runtime::{
    DType, Deadline, Device, Layout, Op, Operand, Stream, Target, Transfer, View, gpu,
};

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

#[test]
fn a_zero_condition_moves_nothing_and_reads_no_index_in_every_memory() -> Result<()> {
    let (gpu, dtype) = (Device::gpu(0)?, DType::parse("int32")?);
    let stream = gpu.create_stream()?;
    let memories = [(&gpu, false), (&gpu, true), (Device::cpu(), false)];
    let place = |(device, pinned), values: &[i32]| {
        let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_ne_bytes()));
        let array = View::allocate(device, &[values.len()], dtype, pinned, false)?;
        let constant = View::constant(&bytes, &[values.len()], dtype)?;
        queue(&stream, Transfer::copy(constant, array.clone())?)?;
        anyhow::Ok(array)
    };
    for choice in 0..27 {
        let [source, target, control] = [1, 3, 9].map(|unit| memories[choice / unit % 3]);
        for (flag, index, expected) in [
            (0, None, [0, 0]),
            (0, Some([9, 0]), [0, 0]),
            (256, None, [5, 6]),
            (-1, Some([1, 0]), [6, 5]),
        ] {
            let (src, dst) = (place(source, &[5, 6])?, place(target, &[0, 0])?);
            let index = index.map(|index| place(control, &index)).transpose()?;
            let copy = Transfer::copy(Operand::select(src, index, None, 0)?, dst.clone())?;
            queue(&stream, copy.when(place(control, &[flag])?)?)?;
            let host = place(memories[2], &[-1, -1])?;
            queue(&stream, Transfer::copy(dst, host.clone())?)?;
            stream.synchronize(Deadline::NEVER)?;
            // SAFETY: the array is dense, in the host, and no work uses it.
            assert_eq!(unsafe { *(host.address() as *const [i32; 2]) }, expected, "{choice}");
        }
    }
    Ok(())
}
