//! `copy`, `convert`, `fill`, `transpose` and `contiguous`, and the checks of `select`.

use anyhow::Result;
use hostline_runtime::{Op, Place, Transfer, View};

use super::submit::{ran_briefly, submit_to_stream};
use crate::array::operands::{self, Imports};
use crate::array::{self, Array, Lease, dtype, results, target};
use crate::interpreter::convert;
use crate::streams::frameworks::Origin;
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
        fn copy(src: &Object, dst: &Object, name: &Object, target: &Target) -> Result<()>;
        fn convert_elements(
            src: &Object,
            dst: &Object,
            scale: &Object,
            bias: &Object,
            name: &Object,
            target: &Target,
        ) -> Result<()>;
        fn fill(dst: &Object, value: &Object, name: &Object, target: &Target) -> Result<()>;
        fn transpose(x: &Object, axes: &Object, out: &Object, stream: &Object) -> Result<Object>;
        fn contiguous(x: &Object, stream: &Object) -> Result<Object>;
        fn describe_selection(selection: &Object) -> Result<Object>;
    }
}

use bridge::Target;

/// Submits the transfer that `describe` builds from the caller's Python arrays.
fn submit(
    name: &Object,
    target: &Target,
    describe: impl FnOnce(&mut Imports) -> Result<Transfer>,
) -> Result<()> {
    let mut imports = target.imports();
    let transfer = describe(&mut imports)?.named(operands::name_of(name)?);
    let transfer = transfer.within(super::span::current(name.gil())?);
    target.submit(Op::Transfer(transfer), &mut imports).map(drop)
}

/// Submits the transfer that `describe` builds from two plain arrays. This usual case avoids the
/// cost of lists and selections.
#[inline(always)]
fn submit_pair(
    [src, dst]: [Array; 2],
    stream: &Object,
    describe: impl FnOnce(View, View) -> Result<Transfer>,
) -> Result<()> {
    let (gil, chosen) =
        (stream.gil(), target::resolve(stream, &[src.placement(), dst.placement()])?);
    match (super::span::current(gil)?, describe(src.view, dst.view)) {
        // For tiny arrays, moving the transfer into an `Op` would cost as much as the copy.
        (None, Ok(ref transfer)) if ran_briefly(gil, transfer, &chosen)? => Ok(()),
        (span, transfer) => {
            submit_to_stream(gil, Op::Transfer(transfer?.within(span)), &chosen).map(drop)
        }
    }
}

#[inline(always)]
fn import_pair(src: &Object, dst: &Object, stream: &Object) -> Result<[Array; 2]> {
    let lease = Lease::of(stream);
    Ok([array::require_for(src, "src", lease)?, array::require_for(dst, "dst", lease)?])
}

/// Whether these arguments are simple enough for [`submit_pair`].
#[inline]
fn is_pair(src: &Object, dst: &Object, name: &Object) -> Result<bool> {
    Ok(name.is_none() && operands::is_single(src)? && operands::is_single(dst)?)
}

fn copy(src: &Object, dst: &Object, name: &Object, target: &Target) -> Result<(), Raised> {
    target.guard(["copy", "Device.queue_copy", "CommandBuffer.copy"], |_| match target.stream() {
        Some(stream) if is_pair(src, dst, name)? => {
            submit_pair(import_pair(src, dst, stream)?, stream, Transfer::copy)
        }
        Some(_) => submit(name, target, |imports| imports.copy(src, dst)),
        None => submit(name, target, |imports| imports.copy_or_prefix(src, dst)),
    })
}

fn convert_elements(
    src: &Object,
    dst: &Object,
    scale: &Object,
    bias: &Object,
    name: &Object,
    target: &Target,
) -> Result<(), Raised> {
    let names = ["convert", "Device.queue_convert", "CommandBuffer.convert"];
    target.guard(names, |_| match target.stream() {
        Some(stream) if scale.is_none() && bias.is_none() && is_pair(src, dst, name)? => {
            let convert = |src, dst| Transfer::convert(src, dst, [None, None]);
            submit_pair(import_pair(src, dst, stream)?, stream, convert)
        }
        _ => submit(name, target, |imports| imports.convert(src, dst, scale, bias)),
    })
}

fn fill(dst: &Object, value: &Object, name: &Object, target: &Target) -> Result<(), Raised> {
    guard(if target.stream().is_some() { "fill" } else { "CommandBuffer.fill" }, |_| {
        submit(name, target, |imports| imports.fill(dst, value))
    })
}

fn transpose(x: &Object, axes: &Object, out: &Object, stream: &Object) -> Result<Object, Raised> {
    guard("transpose", |_| {
        let axes = convert::optional_integers(axes, "axes")?;
        let mut src = array::require_for(x, "x", Lease::of(stream))?;
        src.view = src.view.transposed(axes.as_deref())?;
        match out.optional() {
            Some(out) => {
                let dst = array::require_for(out, "out", Lease::of(stream))?;
                submit_pair([src, dst], stream, Transfer::copy).map(|()| out.clone())
            }
            None => copy_to_new(x, src, stream),
        }
    })
}

fn contiguous(x: &Object, stream: &Object) -> Result<Object, Raised> {
    guard("contiguous", |_| copy_to_new(x, array::require_for(x, "x", Lease::of(stream))?, stream))
}

/// Returns a dense copy of `src`, as an array of the same library and device as `original`.
fn copy_to_new(original: &Object, src: Array, stream: &Object) -> Result<Object> {
    let (gil, from, origin) = (original.gil(), &src.view, src.origin);
    if let Some(result) = results::empty_on_gpu(original, origin, from)? {
        let dst = array::require(&result, "the result")?;
        return submit_pair([src, dst], stream, Transfer::copy).map(|()| result);
    }
    let pinned = from.buffer().place() == Place::Pinned;
    let view =
        super::view::allocate(gil, from.device(), from.shape(), from.dtype(), pinned, false)?;
    let dst = Array::new(view, origin);
    let mut chosen = target::resolve(stream, &[src.placement(), dst.placement()])?;
    // JAX assumes that a host array is ready, and may read it at once.
    chosen.done_on_return |= origin == Origin::Jax && from.is_host();
    let transfer = Transfer::copy(src.view, dst.view.clone())?;
    submit_to_stream(gil, Op::Transfer(transfer.within(super::span::current(gil)?)), &chosen)?;
    results::adopt(dst.view, original, origin)
}

/// Checks a selection, and gives its shape and its dtype.
fn describe_selection(selection: &Object) -> Result<Object, Raised> {
    guard("select", |gil| {
        let operand = Imports::new(Lease::UntilReturn).operand(selection, "array")?;
        gil.tuple([
            convert::tuple_of(gil, &operand.shape()),
            dtype::to_public(gil, operand.dtype()),
        ])
    })
}
