//! Turning the arguments of `call` and its kin into a runtime [`Call`].

mod convention;
pub mod cpp;
pub mod feed;
mod function;
pub mod isolated;
mod later;
pub mod launch;
mod native;
pub mod wake;

use std::sync::Arc;

use anyhow::{Context, Result};
use hostline_runtime::calls::{Call, Function, OnError, Options, Output, Signature};
use hostline_runtime::{Operand, require};
use pyo3_ffi::{PyList_Check, PyLong_CheckExact, PyTuple_Check, PyUnicode_Check};
use smallvec::SmallVec;

pub use convention::{Convention, Outs, Target};
pub use function::{refuse_to_block_loop, report, show};

use crate::array::operands::Imports;
use crate::array::{self, numbers};
use crate::{Held, Object};

/// A call's keywords: those that name arrays, and the rest.
#[derive(Default)]
pub struct Keywords<'a> {
    pub out: Option<&'a Object>,
    pub on_error: Option<&'a Object>,
    pub when: Option<&'a Object>,
    pub options: Options,
}

/// Makes a call, whose arrays it adds to `imports`. Those must have [`array::Lease::Long`].
pub fn prepare(
    function: &Object,
    args: &[Object],
    keywords: Keywords,
    imports: &mut Imports,
) -> Result<Call> {
    let Keywords { out, on_error, when, mut options } = keywords;
    let mut operands = Vec::with_capacity(args.len());
    let mut slots = SmallVec::with_capacity(args.len());
    for (index, arg) in args.iter().enumerate() {
        let operand = imports.find_operand(arg).with_context(|| format!("argument {index}"))?;
        if operand.is_none() {
            array::refuse_nested_gpu_array(arg, index)?;
        }
        slots.push(operand.is_none().then(|| Held::new(arg.clone())));
        operands.extend(operand);
    }
    let (form, mut outs) =
        out.map_or(Ok((Outs::None, Vec::new())), |out| import_outs(out, imports))?;
    require!(
        !options.in_place || !matches!(form, Outs::None),
        Value,
        "in_place=True needs out=; pass the arrays that the function writes"
    );
    on_error.map_or(Ok(()), |on_error| set_on_error(&mut outs, &form, on_error))?;
    options.has_plan = on_error.is_some();
    options.when = when.map(|flag| imports.flag(flag).map(Arc::new)).transpose()?;
    let convention = Convention { args: slots, outs: form, in_place: options.in_place };
    let function = function_for_one_call(function, convention)?;
    // Any other function writes its results straight into the call's staging.
    options.in_place |= !function.needs_gil();
    Ok(Call { function, signature: Signature { args: operands, outs, options } })
}

/// A function that any number of calls may share.
pub fn function_of(function: &Object, convention: Convention) -> Result<Arc<dyn Function>> {
    function_for_one_call(function, convention).inspect(|function| function.note_capture())
}

fn function_for_one_call(function: &Object, convention: Convention) -> Result<Arc<dyn Function>> {
    if native::is_native(function)? {
        return Ok(native::Native::new(function, &convention)?.into_function());
    }
    if isolated::is_isolated(function)? {
        return Ok(Arc::new(isolated::function(function, &convention)?));
    }
    if !function.is_callable() {
        return Err(function.wrong_type("fn", "a callable or a hostline.Native"));
    }
    Ok(Arc::new(function::PythonFunction::new(function, convention)?))
}

fn is_sequence(object: &Object) -> bool {
    object.passes(PyTuple_Check) || object.passes(PyList_Check)
}

fn import_outs(out: &Object, imports: &mut Imports) -> Result<(Outs, Vec<Output>)> {
    let mut import = |out: &Object| {
        let expected =
            || out.wrong_type("out", "an array or a selection, or a tuple of those and Nones");
        let operand: Operand = imports.find_operand(out).context("out")?.ok_or_else(expected)?;
        anyhow::Ok(Output { operand, on_error: OnError::Unplanned })
    };
    if !is_sequence(out) {
        return Ok((Outs::One, vec![import(out)?]));
    }
    let items = out.items()?;
    let outs = items.iter().filter_map(Object::optional).map(import).collect::<Result<_>>()?;
    Ok((Outs::Tuple(items.iter().map(|item| !item.is_none()).collect()), outs))
}

fn set_on_error(outs: &mut [Output], form: &Outs, on_error: &Object) -> Result<()> {
    let set = |(out, value): (&mut Output, &Object)| {
        out.on_error = match value.passes(PyUnicode_Check) {
            true if value.as_str()? == "keep" => OnError::Keep,
            true => return Err(value.wrong_type("on_error", "a number or \"keep\"")),
            // A plain 0 works for every dtype, even one that has no zero of its own.
            false if value.passes(PyLong_CheckExact) && !value.is_true()? => OnError::Zero,
            false => {
                OnError::Fill(numbers::element(value, out.operand.dtype(), "on_error")?[..].into())
            }
        };
        anyhow::Ok(())
    };
    if !is_sequence(on_error) {
        return outs.iter_mut().zip(std::iter::repeat(on_error)).try_for_each(set);
    }
    let mut values = on_error.items()?;
    if let Outs::Tuple(is_array) = form
        && is_array.len() == values.len()
    {
        let mut is_array = is_array.iter();
        values.retain(|_| is_array.next() == Some(&true));
    }
    require!(
        values.len() == outs.len(),
        Value,
        "on_error has {} values, but the number of outputs is {}; give one value, or one for each \
         output",
        values.len(),
        outs.len()
    );
    outs.iter_mut().zip(&values).try_for_each(set)
}
