//! Turning the arguments of `call` and its kin into a runtime [`Call`].

mod convention;
mod function;
pub mod isolated;
mod native;
pub mod wake;

use std::sync::Arc;

use anyhow::{Context, Result};
use hostline_runtime::calls::{Call, DEFAULT_MAX_STALL, Function, Mode, Output};
use hostline_runtime::{View, require};
use pyo3_ffi::{PyList_Check, PyLong_CheckExact, PyTuple_Check};
use smallvec::SmallVec;

pub use convention::{Answer, Convention, Outs};
pub use function::report;

use crate::array::{self, Array};
use crate::{Held, Object, numbers};

pub struct Options<'a> {
    pub mode: Mode,
    pub in_place: bool,
    pub on_error: Option<&'a Object>,
    pub max_stall: f64,
}

impl Options<'_> {
    pub fn of(mode: Mode) -> Self {
        Options { mode, in_place: false, on_error: None, max_stall: DEFAULT_MAX_STALL }
    }
}

pub struct Prepared {
    pub call: Call,
    /// The arguments, then the outputs, for [`crate::streams::resolve`].
    pub arrays: SmallVec<[Array; 4]>,
}

pub fn prepare(
    function: &Object,
    args: &[Object],
    out: &Object,
    options: Options,
) -> Result<Prepared> {
    let mut arrays = SmallVec::<[Array; 4]>::new();
    let mut slots = SmallVec::new();
    for (index, arg) in args.iter().enumerate() {
        match array::import(arg).with_context(|| format!("argument {index}"))? {
            Some(array) => {
                arrays.push(array);
                slots.push(None);
            }
            None => {
                array::refuse_nested_gpu_array(arg, index)?;
                slots.push(Some(Held::new(arg.clone())));
            }
        }
    }
    let arg_count = arrays.len();
    let outs = import_outs(out, &mut arrays)?;
    require!(
        !options.in_place || !matches!(outs, Outs::None),
        Value,
        "in_place=True needs out=; pass the arrays that the function writes"
    );
    let view = |array: &Array| array.view.clone();
    let outputs = outputs(arrays[arg_count..].iter().map(view), &outs, options.on_error)?;
    let convention = Convention { args: slots, outs, in_place: options.in_place };
    let call = Call {
        args: arrays[..arg_count].iter().map(view).collect(),
        outs: outputs,
        mode: options.mode,
        in_place: options.in_place || !is_in_process_python(function)?,
        max_stall: options.max_stall,
        ..Call::new(function_of(function, convention)?)
    };
    Ok(Prepared { call, arrays })
}

/// The others write their results straight into the call's staging.
fn is_in_process_python(function: &Object) -> Result<bool> {
    Ok(!native::is_native(function)? && !isolated::is_isolated(function)?)
}

pub fn function_of(function: &Object, convention: Convention) -> Result<Arc<dyn Function>> {
    if native::is_native(function)? {
        return Ok(Arc::new(native::Native::new(function, &convention)?));
    }
    if isolated::is_isolated(function)? {
        return Ok(Arc::new(isolated::function(function, &convention)?));
    }
    if !function.is_callable() {
        return Err(function.wrong_type("fn", "a callable or a hostline.Native"));
    }
    Ok(Arc::new(function::PythonFunction::new(function, convention)))
}

fn is_sequence(object: &Object) -> bool {
    object.passes(PyTuple_Check) || object.passes(PyList_Check)
}

fn import_outs(out: &Object, arrays: &mut SmallVec<[Array; 4]>) -> Result<Outs> {
    if out.is_none() {
        return Ok(Outs::None);
    }
    let mut import = |out: &Object| {
        let expected = || out.wrong_type("out", "an array, or a tuple of arrays and Nones");
        arrays.push(array::import(out).context("out")?.ok_or_else(expected)?);
        anyhow::Ok(())
    };
    if !is_sequence(out) {
        return import(out).map(|()| Outs::One);
    }
    let items = out.items()?;
    items.iter().filter_map(Object::optional).try_for_each(import)?;
    Ok(Outs::Tuple(items.iter().map(|item| !item.is_none()).collect()))
}

fn outputs(
    views: impl ExactSizeIterator<Item = View>,
    outs: &Outs,
    on_error: Option<&Object>,
) -> Result<Vec<Output>> {
    let values: SmallVec<[Object; 8]> = match on_error {
        Some(value) if is_sequence(value) => {
            let mut values = value.items()?;
            if let Outs::Tuple(is_array) = outs
                && is_array.len() == values.len()
            {
                let mut is_array = is_array.iter();
                values.retain(|_| is_array.next() == Some(&true));
            }
            require!(
                values.len() == views.len(),
                Value,
                "on_error has {} values for {} outputs; give one value, or one for each output",
                values.len(),
                views.len()
            );
            values
        }
        Some(value) if !value.passes(PyLong_CheckExact) || value.is_true()? => {
            std::iter::repeat_n(value.clone(), views.len()).collect()
        }
        _ => SmallVec::new(),
    };
    let output = |(index, view): (usize, View)| {
        let on_error =
            values.get(index).map(|value| numbers::element(value, view.dtype(), "on_error"));
        Output::new(view, on_error.transpose()?.as_deref())
    };
    views.enumerate().map(output).collect()
}
