//! A device's queue operations, `CommandBuffer`, and the debug sink.

use std::sync::Mutex;

use anyhow::Result;
use hostline_runtime::calls::{Call, Mode, Options, Task};
use hostline_runtime::threads::lock;
use hostline_runtime::{CommandBuffer, Order, Transfer, View};
use pyo3_ffi::{PyList_Check, PyTuple_Check};
use smallvec::SmallVec;

use super::timeline::{fence_of, queue_on};
use super::{buffer, call, span};
use crate::array::operands::{self, Imports};
use crate::array::{self, Lease, Writes};
use crate::calls::{Keywords, Prepared, prepare, show};
use crate::interpreter::collector::{Recorded, Traverse};
use crate::interpreter::convert;
use crate::streams::device_of;
use crate::streams::objects::OnDevice;
use crate::streams::objects::wrap_device;
use crate::{Gil, Object, Raised, collected, guard, imported, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        include!("hostline/python/call.rs.h");
        type Object = crate::Object;
        type CallKeywords<'a> = crate::ffi::call::CallKeywords<'a>;
        type NotifyKeywords<'a> = crate::ffi::call::NotifyKeywords<'a>;

        #[cxx_name = "unwrap"]
        fn unwrap_commands(object: &Object) -> *const PyCommandBuffer;
    }

    /// The keywords of every queue operation.
    struct OrderKeywords<'a> {
        wait: &'a Object,
        signal: &'a Object,
    }

    extern "Rust" {
        fn queue_copy(
            device: &Object,
            src: &Object,
            dst: &Object,
            order: OrderKeywords,
        ) -> Result<()>;
        fn queue_convert(
            device: &Object,
            src: &Object,
            dst: &Object,
            scale: &Object,
            bias: &Object,
            order: OrderKeywords,
        ) -> Result<()>;
        fn queue_call(
            device: &Object,
            function: &Object,
            args: &Object,
            keywords: CallKeywords,
            order: OrderKeywords,
        ) -> Result<()>;
        fn queue_execute(device: &Object, commands: &Object, order: OrderKeywords) -> Result<()>;
        fn queue_alloca(device: &Object, nbytes: &Object, order: OrderKeywords) -> Result<Object>;
        fn queue_dealloca(device: &Object, buffer: &Object, order: OrderKeywords) -> Result<()>;

        type PyCommandBuffer;
        #[cxx_name = "traverse"]
        unsafe fn traverse_commands(value: &PyCommandBuffer, visit: usize, argument: usize) -> i32;
        fn create_command_buffer(device: &Object) -> Result<Box<PyCommandBuffer>>;
        fn commands_device(commands: &PyCommandBuffer) -> Result<Object>;
        fn commands_copy(
            commands: &PyCommandBuffer,
            src: &Object,
            dst: &Object,
            name: &Object,
        ) -> Result<()>;
        fn commands_convert(
            commands: &PyCommandBuffer,
            src: &Object,
            dst: &Object,
            scale: &Object,
            bias: &Object,
            name: &Object,
        ) -> Result<()>;
        fn commands_fill(
            commands: &PyCommandBuffer,
            dst: &Object,
            value: &Object,
            name: &Object,
        ) -> Result<()>;
        fn commands_call(
            commands: &PyCommandBuffer,
            function: &Object,
            args: &Object,
            keywords: CallKeywords,
        ) -> Result<Object>;
        fn commands_notify(
            commands: &PyCommandBuffer,
            function: &Object,
            args: &Object,
            keywords: NotifyKeywords,
        ) -> Result<Object>;
        fn commands_trace(commands: &PyCommandBuffer, key: &Object, arrays: &Object) -> Result<()>;
        fn commands_end(commands: &PyCommandBuffer) -> Result<()>;
        fn commands_repr(commands: &PyCommandBuffer) -> String;

        fn device_trace(
            device: &Object,
            key: &Object,
            arrays: &Object,
            stream: &Object,
        ) -> Result<()>;
    }
}

use bridge::{CallKeywords, NotifyKeywords, OrderKeywords};

/// The lock is never held while Python code runs.
pub struct PyCommandBuffer(pub OnDevice<CommandBuffer>, Mutex<Writes>, pub Recorded);
collected!(traverse_commands, PyCommandBuffer);

impl Traverse for PyCommandBuffer {
    fn traverse(&self, gil: Gil, visit: &mut dyn FnMut(&Object)) {
        self.0.traverse(gil, visit);
        self.2.traverse(gil, self.0.is_shared(), visit);
    }
}

impl PyCommandBuffer {
    fn record(&self, gil: Gil, call: Call) -> Result<Task> {
        let outs: Vec<_> = call.signature.destinations().cloned().collect();
        show(gil, &*call.function).inspect(|shown| self.2.add(shown));
        self.0.call(call).inspect(|_| self.will_write(gil, &outs))
    }

    fn will_write<'a>(&self, gil: Gil, views: impl IntoIterator<Item = &'a View>) {
        views.into_iter().for_each(|view| lock(&self.1).add(gil, view));
    }

    /// Call it each time that the buffer has been queued.
    pub fn note_writes(&self) -> Result<()> {
        let writes = lock(&self.1).clone();
        writes.note()
    }
}

pub fn commands_of(object: &Object) -> Result<&PyCommandBuffer> {
    // SAFETY: the result is null or lies in `object`.
    let commands = unsafe { bridge::unwrap_commands(object).as_ref() };
    commands.ok_or_else(|| object.wrong_type("commands", "a CommandBuffer"))
}

impl OrderKeywords<'_> {
    fn parse(&self) -> Result<Order> {
        Ok(Order { wait: fence_of(self.wait, "wait")?, signal: fence_of(self.signal, "signal")? })
    }
}

fn queue_transfer(
    device: &Object,
    order: OrderKeywords,
    describe: impl FnOnce(&mut Imports) -> Result<Transfer>,
) -> Result<()> {
    let (gil, device, order) = (device.gil(), device_of(device)?, order.parse()?);
    let transfer = describe(&mut Imports::new(Lease::Long))?.within(span::current(gil)?);
    let mut writes = Writes::default();
    transfer.destinations().for_each(|view| writes.add(gil, view));
    queue_on(gil, &device, || device.queue_transfer(transfer, order))?;
    writes.note()
}

fn queue_copy(
    device: &Object,
    src: &Object,
    dst: &Object,
    order: OrderKeywords,
) -> Result<(), Raised> {
    guard("Device.queue_copy", |_| queue_transfer(device, order, |it| it.copy_or_prefix(src, dst)))
}

fn queue_convert(
    device: &Object,
    src: &Object,
    dst: &Object,
    scale: &Object,
    bias: &Object,
    order: OrderKeywords,
) -> Result<(), Raised> {
    guard("Device.queue_convert", |_| {
        queue_transfer(device, order, |it| it.convert(src, dst, scale, bias))
    })
}

fn queue_call(
    device: &Object,
    function: &Object,
    args: &Object,
    keywords: CallKeywords,
    order: OrderKeywords,
) -> Result<(), Raised> {
    guard("Device.queue_call", |gil| {
        let call = prepare(function, &args.items()?, keywords.parse()?)?.call;
        let outs: Vec<_> = call.signature.destinations().cloned().collect();
        device_of(device)?.queue_call(call, order.parse()?)?;
        outs.iter().try_for_each(|out| array::note_write(gil, out))
    })
}

fn queue_execute(device: &Object, commands: &Object, order: OrderKeywords) -> Result<(), Raised> {
    guard("Device.queue_execute", |gil| {
        let items = match commands.passes(PyList_Check) || commands.passes(PyTuple_Check) {
            true => commands.items()?,
            false => [commands.clone()].into_iter().collect(),
        };
        let Ok(given) = items.iter().map(commands_of).collect::<Result<Vec<_>>>() else {
            return Err(commands.wrong_type("commands", "a CommandBuffer or a list of them"));
        };
        let commands: Vec<_> = given.iter().map(|commands| commands.0.clone()).collect();
        let (device, order) = (device_of(device)?, order.parse()?);
        queue_on(gil, &device, || device.queue_execute(&commands, order))?;
        given.iter().try_for_each(|commands| commands.note_writes())
    })
}

fn queue_alloca(device: &Object, nbytes: &Object, order: OrderKeywords) -> Result<Object, Raised> {
    guard("Device.queue_alloca", |gil| {
        let buffer = device_of(device)?.queue_alloca(nbytes.to_int("nbytes")?, order.parse()?)?;
        buffer::wrap(gil, &buffer, false)
    })
}

fn queue_dealloca(device: &Object, buffer: &Object, order: OrderKeywords) -> Result<(), Raised> {
    guard("Device.queue_dealloca", |_| {
        let expected = "a Buffer from queue_alloca";
        let bytes = array::objects::unwrap_buffer(buffer)
            .ok_or_else(|| buffer.wrong_type("buffer", expected))?;
        device_of(device)?.queue_dealloca(bytes.buffer(), order.parse()?)
    })
}

fn create_command_buffer(device: &Object) -> Result<Box<PyCommandBuffer>, Raised> {
    guard("Device.create_command_buffer", |gil| {
        Ok(Box::new(PyCommandBuffer(
            OnDevice::new(gil, device_of(device)?.create_command_buffer(), CommandBuffer::device),
            Mutex::default(),
            Recorded::default(),
        )))
    })
}

fn commands_device(commands: &PyCommandBuffer) -> Result<Object, Raised> {
    guard("CommandBuffer.device", |gil| wrap_device(gil, commands.0.device()))
}

fn record_transfer(
    commands: &PyCommandBuffer,
    name: &Object,
    describe: impl FnOnce(&mut Imports) -> Result<Transfer>,
) -> Result<()> {
    let transfer = describe(&mut Imports::new(Lease::Long))?.named(operands::name_of(name)?);
    let transfer = transfer.within(span::current(name.gil())?);
    commands
        .0
        .transfer(transfer.clone())
        .map(|()| commands.will_write(name.gil(), transfer.destinations()))
}

fn commands_copy(
    commands: &PyCommandBuffer,
    src: &Object,
    dst: &Object,
    name: &Object,
) -> Result<(), Raised> {
    guard("CommandBuffer.copy", |_| {
        record_transfer(commands, name, |it| it.copy_or_prefix(src, dst))
    })
}

fn commands_convert(
    commands: &PyCommandBuffer,
    src: &Object,
    dst: &Object,
    scale: &Object,
    bias: &Object,
    name: &Object,
) -> Result<(), Raised> {
    guard("CommandBuffer.convert", |_| {
        record_transfer(commands, name, |it| it.convert(src, dst, scale, bias))
    })
}

fn commands_fill(
    commands: &PyCommandBuffer,
    dst: &Object,
    value: &Object,
    name: &Object,
) -> Result<(), Raised> {
    guard("CommandBuffer.fill", |_| record_transfer(commands, name, |it| it.fill(dst, value)))
}

fn commands_call(
    commands: &PyCommandBuffer,
    function: &Object,
    args: &Object,
    keywords: CallKeywords,
) -> Result<Object, Raised> {
    guard("CommandBuffer.call", |_| record_call(commands, function, args, keywords.parse()?))
}

fn commands_notify(
    commands: &PyCommandBuffer,
    function: &Object,
    args: &Object,
    keywords: NotifyKeywords,
) -> Result<Object, Raised> {
    guard("CommandBuffer.notify", |_| record_call(commands, function, args, keywords.parse()?))
}

fn record_call(
    commands: &PyCommandBuffer,
    function: &Object,
    args: &Object,
    keywords: Keywords,
) -> Result<Object> {
    let (gil, call) = (function.gil(), prepare(function, &args.items()?, keywords)?.call);
    call::wrap_recorded(gil, commands.record(gil, call)?)
}

fn commands_trace(commands: &PyCommandBuffer, key: &Object, arrays: &Object) -> Result<(), Raised> {
    guard("CommandBuffer.trace", |gil| {
        let device = wrap_device(gil, commands.0.device())?;
        commands.record(gil, prepare_trace(&device, key, arrays)?.call).map(drop)
    })
}

fn commands_end(commands: &PyCommandBuffer) -> Result<(), Raised> {
    let commands = &*commands.0;
    guard("CommandBuffer.end", |gil| without_gil(gil, || commands.end()))
}

fn commands_repr(commands: &PyCommandBuffer) -> String {
    let state = if commands.0.is_ended() { "ended" } else { "recording" };
    format!("<hostline.CommandBuffer on {}: {state}>", commands.0.device())
}

fn prepare_trace(device: &Object, key: &Object, arrays: &Object) -> Result<Prepared> {
    let gil = device.gil();
    convert::text(key, "key")?;
    let mut args: SmallVec<[Object; 8]> = [device.clone(), key.clone()].into_iter().collect();
    for traced in arrays.items()? {
        if array::import(&traced)?.is_none() {
            return Err(traced.wrong_type("what is traced", "an array"));
        }
        args.push(traced);
    }
    let deliver = imported!(gil, c"hostline._trace", c"debug_sink")?;
    let options = Options { mode: Mode::Notify, ..Options::default() };
    prepare(deliver, &args, Keywords { options, ..Keywords::default() })
}

fn device_trace(
    device: &Object,
    key: &Object,
    arrays: &Object,
    stream: &Object,
) -> Result<(), Raised> {
    guard("Device.trace", |_| call::queue(prepare_trace(device, key, arrays)?, stream).map(drop))
}
