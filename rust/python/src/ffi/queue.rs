//! A queue's allocations, and traces for the debug sink.

use anyhow::Result;
use hostline_runtime::calls::{Mode, Options};
use hostline_runtime::{Buffer, Op};
use smallvec::{SmallVec, smallvec};

use super::buffer;
use crate::array::operands::Imports;
use crate::array::{self, Lease, objects::unwrap_buffer};
use crate::calls::{Keywords, prepare};
use crate::interpreter::{convert, hooks};
use crate::streams::device_of;
use crate::{Object, Raised, guard};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        include!("hostline/python/submit.rs.h");
        type Object = crate::Object;
        type Target<'a> = crate::ffi::submit::Target<'a>;
    }

    extern "Rust" {
        fn queue_alloca(nbytes: &Object, queue: &Target) -> Result<Object>;
        fn queue_dealloca(buffer: &Object, queue: &Target) -> Result<()>;
        fn trace(device: &Object, key: &Object, arrays: &Object, target: &Target) -> Result<()>;
    }
}

use bridge::Target;

fn queue_alloca(nbytes: &Object, queue: &Target) -> Result<Object, Raised> {
    guard("Device.queue_alloca", |gil| {
        let buffer = Buffer::deferred(&device_of(queue.object)?, nbytes.to_int("nbytes")?)?;
        queue.submit_alone(Op::Allocate(buffer.clone()))?;
        buffer::wrap(gil, &buffer, false)
    })
}

fn queue_dealloca(buffer: &Object, queue: &Target) -> Result<(), Raised> {
    guard("Device.queue_dealloca", |_| {
        let expected = "a Buffer from queue_alloca";
        let bytes = unwrap_buffer(buffer).ok_or_else(|| buffer.wrong_type("buffer", expected))?;
        queue.submit_alone(Op::Release(bytes.buffer().clone()))
    })
}

/// A trace is a notification whose function passes its arrays to the debug sink of `device`.
fn trace(device: &Object, key: &Object, arrays: &Object, target: &Target) -> Result<(), Raised> {
    guard(if target.stream().is_some() { "Device.trace" } else { "CommandBuffer.trace" }, |gil| {
        convert::text(key, "key")?;
        let mut args: SmallVec<[Object; 8]> = smallvec![device.clone(), key.clone()];
        for traced in arrays.items()? {
            if array::import(&traced)?.is_none() {
                return Err(traced.wrong_type("what is traced", "an array"));
            }
            args.push(traced);
        }
        let deliver = hooks::DEBUG_SINK.get(gil)?;
        let options = Options { mode: Mode::Notify, ..Options::default() };
        let mut imports = Imports::new(Lease::Long);
        let call =
            prepare(deliver, &args, Keywords { options, ..Keywords::default() }, &mut imports)?;
        target.submit(Op::Call(call), &mut imports).map(drop)
    })
}
