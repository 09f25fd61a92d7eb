//! `copy`, `transpose` and `contiguous`.

use anyhow::Result;
use hostline_runtime::{Place, View, copy_if_brief, copy_now};

use crate::array::{self, Array, Hold};
use crate::frameworks::{self, Origin};
use crate::streams::{self, Target};
use crate::{Gil, Object, Raised, convert, guard, without_gil};

#[cxx::bridge(namespace = "hostline::python")]
mod bridge {
    unsafe extern "C++" {
        include!("shim.hpp");
        type Object = crate::Object;
    }

    extern "Rust" {
        fn copy(src: &Object, dst: &Object, stream: &Object) -> Result<()>;
        fn transpose(x: &Object, axes: &Object, out: &Object, stream: &Object) -> Result<Object>;
        fn contiguous(x: &Object, stream: &Object) -> Result<Object>;
    }
}

fn run(gil: Gil, src: &View, dst: &View, target: &Target) -> Result<()> {
    if !target.done_on_return {
        without_gil(gil, || hostline_runtime::copy(src, dst, &target.stream))
    } else if copy_if_brief(src, dst, &target.stream)? {
        Ok(())
    } else {
        without_gil(gil, || copy_now(src, dst, &target.stream))
    }
}

fn copy_arrays(src: &Array, dst: &Array, stream: &Object) -> Result<()> {
    run(stream.gil(), &src.view, &dst.view, &streams::resolve(stream, &[src, dst])?)?;
    array::note_write(stream.gil(), &dst.view)
}

fn copy(src: &Object, dst: &Object, stream: &Object) -> Result<(), Raised> {
    guard("copy", |_| {
        let import = |array, what| array::require_for(array, what, Hold::of(stream));
        copy_arrays(&import(src, "src")?, &import(dst, "dst")?, stream)
    })
}

fn transpose(x: &Object, axes: &Object, out: &Object, stream: &Object) -> Result<Object, Raised> {
    guard("transpose", |_| {
        let axes = convert::optional_integers(axes, "axes")?;
        let mut src = array::require_for(x, "x", Hold::of(stream))?;
        src.view = src.view.transposed(axes.as_deref())?;
        match out.optional() {
            Some(out) => {
                copy_arrays(&src, &array::require_for(out, "out", Hold::of(stream))?, stream)
                    .map(|()| out.clone())
            }
            None => copy_to_new(x, &src, stream),
        }
    })
}

fn contiguous(x: &Object, stream: &Object) -> Result<Object, Raised> {
    guard("contiguous", |_| copy_to_new(x, &array::require_for(x, "x", Hold::of(stream))?, stream))
}

/// A dense copy of `src`, of the same kind as `original` and on its device.
fn copy_to_new(original: &Object, src: &Array, stream: &Object) -> Result<Object> {
    let gil = original.gil();
    let from = &src.view;
    if let Some(result) = frameworks::empty_on_gpu(original, src.origin, from)? {
        return copy_arrays(src, &array::require(&result, "the result")?, stream).map(|()| result);
    }
    let pinned = from.buffer().place() == Place::Pinned;
    let view =
        super::view::allocate(gil, from.device(), from.shape(), from.dtype(), pinned, false)?;
    let dst = Array::new(view, src.origin);
    let mut target = streams::resolve(stream, &[src, &dst])?;
    // JAX takes a host array for ready, and may copy it at once.
    target.done_on_return |= src.origin == Origin::Jax && from.is_host();
    run(gil, from, &dst.view, &target)?;
    frameworks::adopt(dst.view, original, src.origin)
}
