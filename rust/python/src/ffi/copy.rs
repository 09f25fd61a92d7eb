//! `copy`, `convert`, `fill`, `transpose` and `contiguous`, and the checks of `select`.

use anyhow::Result;
use hostline_runtime::{Place, Transfer};

use crate::array::operands::{self, Imports};
use crate::array::target::{self, Target};
use crate::array::{self, Array, Lease, dtype, results};
use crate::interpreter::convert;
use crate::streams::frameworks::Origin;
use crate::{Gil, Object, Raised, guard, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;
    }

    extern "Rust" {
        fn copy(src: &Object, dst: &Object, stream: &Object, name: &Object) -> Result<()>;
        fn convert_elements(
            src: &Object,
            dst: &Object,
            scale: &Object,
            bias: &Object,
            stream: &Object,
            name: &Object,
        ) -> Result<()>;
        fn fill(dst: &Object, value: &Object, stream: &Object, name: &Object) -> Result<()>;
        fn transpose(x: &Object, axes: &Object, out: &Object, stream: &Object) -> Result<Object>;
        fn contiguous(x: &Object, stream: &Object) -> Result<Object>;
        fn describe_selection(selection: &Object) -> Result<Object>;
    }
}

#[inline]
fn run(gil: Gil, transfer: &Transfer, Target { stream, done_on_return }: &Target) -> Result<()> {
    let ran = if !done_on_return {
        without_gil(gil, || stream.transfer(transfer))?;
        Ok(())
    } else if stream.transfer_if_brief(transfer)? {
        Ok(())
    } else {
        // It may be interrupted, or fail on a GPU, when it has written a part.
        without_gil(gil, || stream.transfer_now(transfer))
    };
    operands::note_writes(gil, transfer).and(ran)
}

/// Runs what `describe` makes of its arguments.
fn run_described(
    stream: &Object,
    name: &Object,
    describe: impl FnOnce(&mut Imports) -> Result<Transfer>,
) -> Result<()> {
    let mut imports = Imports::new(Lease::of(stream));
    let transfer = describe(&mut imports)?.named(operands::name_of(name)?);
    let transfer = transfer.within(super::span::current(name.gil())?);
    run(stream.gil(), &transfer, &target::resolve(stream, &imports.arrays())?)
}

/// The usual case, with none of the cost of lists and selections.
#[inline(always)]
fn copy_arrays(src: Array, dst: Array, stream: &Object) -> Result<()> {
    let target = target::resolve(stream, &[&src, &dst])?;
    match (super::span::current(stream.gil())?, Transfer::copy(src.view, dst.view)) {
        (None, Ok(ref transfer)) => run(stream.gil(), transfer, &target),
        (span, transfer) => run(stream.gil(), &transfer?.within(span), &target),
    }
}

fn copy(src: &Object, dst: &Object, stream: &Object, name: &Object) -> Result<(), Raised> {
    guard("copy", |_| {
        if !(name.is_none() && operands::is_single(src)? && operands::is_single(dst)?) {
            return run_described(stream, name, |imports| imports.copy(src, dst));
        }
        let import = |array, what| array::require_for(array, what, Lease::of(stream));
        copy_arrays(import(src, "src")?, import(dst, "dst")?, stream)
    })
}

fn convert_elements(
    src: &Object,
    dst: &Object,
    scale: &Object,
    bias: &Object,
    stream: &Object,
    name: &Object,
) -> Result<(), Raised> {
    guard("convert", |_| run_described(stream, name, |it| it.convert(src, dst, scale, bias)))
}

fn fill(dst: &Object, value: &Object, stream: &Object, name: &Object) -> Result<(), Raised> {
    guard("fill", |_| run_described(stream, name, |imports| imports.fill(dst, value)))
}

fn transpose(x: &Object, axes: &Object, out: &Object, stream: &Object) -> Result<Object, Raised> {
    guard("transpose", |_| {
        let axes = convert::optional_integers(axes, "axes")?;
        let mut src = array::require_for(x, "x", Lease::of(stream))?;
        src.view = src.view.transposed(axes.as_deref())?;
        match out.optional() {
            Some(out) => {
                copy_arrays(src, array::require_for(out, "out", Lease::of(stream))?, stream)
                    .map(|()| out.clone())
            }
            None => copy_to_new(x, src, stream),
        }
    })
}

fn contiguous(x: &Object, stream: &Object) -> Result<Object, Raised> {
    guard("contiguous", |_| copy_to_new(x, array::require_for(x, "x", Lease::of(stream))?, stream))
}

/// A dense copy of `src`, of the same kind as `original` and on its device.
fn copy_to_new(original: &Object, src: Array, stream: &Object) -> Result<Object> {
    let (gil, from, origin) = (original.gil(), &src.view, src.origin);
    if let Some(result) = results::empty_on_gpu(original, origin, from)? {
        return copy_arrays(src, array::require(&result, "the result")?, stream).map(|()| result);
    }
    let pinned = from.buffer().place() == Place::Pinned;
    let view =
        super::view::allocate(gil, from.device(), from.shape(), from.dtype(), pinned, false)?;
    let dst = Array::new(view, origin);
    let mut target = target::resolve(stream, &[&src, &dst])?;
    // JAX takes a host array for ready, and may copy it at once.
    target.done_on_return |= origin == Origin::Jax && from.is_host();
    let transfer = Transfer::copy(src.view, dst.view.clone())?;
    run(gil, &transfer.within(super::span::current(gil)?), &target)?;
    results::adopt(dst.view, original, origin)
}

/// Its shape and its dtype.
fn describe_selection(selection: &Object) -> Result<Object, Raised> {
    guard("select", |gil| {
        let operand = Imports::new(Lease::UntilReturn).operand(selection, "array")?;
        gil.tuple([
            convert::tuple_of(gil, &operand.shape()),
            dtype::to_public(gil, operand.dtype()),
        ])
    })
}
