//! How a run's views reach a Python function, and how its answer comes back.

use anyhow::{Context, Result};
use hostline_runtime::{DType, View, fail, require};
use pyo3_ffi::{PyComplex_CheckExact, PyFloat_CheckExact, PyLong_Check};
use smallvec::SmallVec;

use super::is_sequence;
use crate::array::lent::LentArray;
use crate::array::{self, Array, Lease, numbers, numpy};
use crate::{Gil, Held, Object, cached, imported, name};

/// The form of `out=`, which the function's answer repeats.
#[derive(Clone)]
pub enum Outs {
    None,
    One,
    /// For each entry, whether it is an array and not `None`.
    Tuple(SmallVec<[bool; 8]>),
}

pub struct Convention {
    /// An object that passes as it is, or `None` in the place of the next array.
    pub args: SmallVec<[Option<Held>; 4]>,
    pub outs: Outs,
    pub in_place: bool,
}

/// What is called.
pub struct Target<'a> {
    pub function: &'a Object,
    /// A `contextvars.Context` to run it in.
    pub context: Option<&'a Object>,
    /// A dictionary of keyword arguments.
    pub values: Option<&'a Object>,
}

/// A function that has returned.
pub struct Invocation<'a> {
    pub returned: Object,
    /// These are dropped after `returned`. A function often returns one of its arrays, which would
    /// otherwise count as kept, and could not be used again.
    _arrays: SmallVec<[LentArray<'a>; 4]>,
}

/// A function's results as views: one for each output.
#[derive(Default)]
pub struct Results {
    /// They are valid while `self` lives.
    pub views: SmallVec<[View; 2]>,
    lenders: SmallVec<[Object; 2]>,
}

impl Convention {
    pub fn has_outs(&self) -> bool {
        !matches!(self.outs, Outs::None)
    }

    /// The part of it that [`Convention::results`] needs.
    pub fn without_args(&self) -> Convention {
        Convention { args: SmallVec::new(), outs: self.outs.clone(), in_place: self.in_place }
    }

    /// Calls a function with host views as arrays.
    pub fn invoke<'a>(
        &self,
        target: Target,
        args: &'a [View],
        outs: &'a [View],
    ) -> Result<Invocation<'a>> {
        let (Target { function, context, values }, gil) = (&target, target.function.gil());
        let mut arrays = SmallVec::<[LentArray; 4]>::new();
        for view in args {
            arrays.push(LentArray::new(gil, view, false)?);
        }
        for view in outs.iter().filter(|_| self.in_place) {
            arrays.push(LentArray::new(gil, view, true)?);
        }
        let returned = {
            let mut lent = arrays.iter().map(LentArray::array);
            let mut stack = SmallVec::<[&Object; 8]>::new();
            let callee = match context {
                Some(context) => {
                    stack.extend_from_slice(&[context, function]);
                    let class = || imported!(gil, c"contextvars", c"Context");
                    cached!(gil, class()?.getattr(name!(c"run")))?
                }
                None => function,
            };
            for slot in &self.args {
                stack.extend(slot.as_ref().map(|held| held.get(gil)).or_else(|| lent.next()));
            }
            let out = self.in_place.then(|| self.out_keyword(gil, lent)).transpose()?;
            match (values, out) {
                (None, None) => callee.call(&stack)?,
                (None, Some(out)) => {
                    let mut stack = SmallVec::<[&Object; 8]>::from_slice(&stack);
                    stack.push(&out);
                    let names = cached!(gil, gil.tuple([gil.interned(c"out")]))?;
                    callee.call_named(&stack, names)?
                }
                (Some(values), out) => {
                    let keywords = gil.dict(out.map(|out| ("out", out)))?;
                    keywords.call_method(name!(c"update"), &[values])?;
                    let positional = gil.tuple(stack.into_iter().cloned().map(Ok))?;
                    callee.call_with(&positional, Some(&keywords))?
                }
            }
        };
        if returned.type_ptr().cast() == imported!(gil, c"types", c"CoroutineType")?.as_ptr() {
            returned.call_method(name!(c"close"), &[])?;
            fail!(
                Type,
                "it returned a coroutine, which nothing would await; pass the async def function \
                 itself, with its arguments after it. A method of an Isolated object cannot be \
                 async"
            );
        }
        Ok(Invocation { returned, _arrays: arrays })
    }

    /// Reads what a function returned, or what its future gave. The call is not in place.
    pub fn results(&self, returned: &Object, outs: &[View]) -> Result<Results> {
        let mut results = Results::default();
        if let (Outs::One, [out]) = (&self.outs, outs) {
            return results.add(returned, out.dtype()).context("result 0").map(|()| results);
        }
        for (index, (result, out)) in self.split(returned)?.iter().zip(outs).enumerate() {
            results.add(result, out.dtype()).with_context(|| format!("result {index}"))?;
        }
        Ok(results)
    }

    /// What a function in place gets as `out`: its arrays, in the form that the call was given.
    fn out_keyword<'a>(
        &self,
        gil: Gil,
        mut arrays: impl Iterator<Item = &'a Object>,
    ) -> Result<Object> {
        let mut next = || Ok(arrays.next().expect("each array of out= has a view").clone());
        match &self.outs {
            Outs::Tuple(is_array) => {
                gil.tuple(is_array.iter().map(|&is| if is { next() } else { Ok(gil.none()) }))
            }
            _ => next(),
        }
    }

    /// The objects that stand in the places of the output arrays.
    fn split(&self, returned: &Object) -> Result<SmallVec<[Object; 8]>> {
        let is_array = match &self.outs {
            Outs::None => return Ok(SmallVec::new()),
            Outs::One => return Ok([returned.clone()].into_iter().collect()),
            Outs::Tuple(is_array) if !is_array.contains(&true) && returned.is_none() => {
                return Ok(SmallVec::new());
            }
            Outs::Tuple(is_array) => is_array,
        };
        if !is_sequence(returned) {
            let expected =
                format!("a tuple of {} items, one for each entry of out=", is_array.len());
            return Err(returned.wrong_type("the function's result", &expected));
        }
        let items = returned.items()?;
        require!(
            items.len() == is_array.len(),
            Value,
            "it returned a tuple of length {}, but out= has length {}; return one for each entry \
             of out=",
            items.len(),
            is_array.len()
        );
        let mut results = SmallVec::new();
        for (index, (item, &is_array)) in items.into_iter().zip(is_array).enumerate() {
            if is_array {
                results.push(item);
            } else if !item.is_none() {
                return Err(item.wrong_type(
                    &format!("result {index}"),
                    "None, because that entry of out= is None",
                ));
            }
        }
        Ok(results)
    }
}

/// Refuses an array that a function in place has computed and returned, instead of writing it. An
/// array in the outputs' own memory is fine, since `np.add(a, b, out=out)` returns `out`.
pub(super) fn check_in_place(returned: &Object, outs: &[View]) -> Result<()> {
    let check = |value: &Object| {
        let is_in_outs = |address: usize| {
            outs.iter().any(|out| address.wrapping_sub(out.address()) < out.nbytes())
        };
        if numpy::address_of(value)?.is_some_and(is_in_outs) {
            return Ok(());
        }
        let Some(Array { view, .. }) = array::import_for(value, Lease::UntilReturn)? else {
            return Ok(());
        };
        require!(
            view.nbytes() == 0 || view.is_host() && is_in_outs(view.address()),
            Value,
            "it has in_place=True, but returned an array that is not its out; write the result \
             with out[...] = result, or drop in_place=True"
        );
        Ok(())
    };
    match returned.optional() {
        Some(values) if is_sequence(values) => values.items()?.iter().try_for_each(check),
        value => value.map_or(Ok(()), check),
    }
}

impl Results {
    fn add(&mut self, result: &Object, dtype: DType) -> Result<()> {
        let is_plain = is_sequence(result)
            || [PyLong_Check, PyFloat_CheckExact, PyComplex_CheckExact]
                .into_iter()
                .any(|check| result.passes(check));
        let result = if is_plain { numbers::convert(result, dtype)? } else { result.clone() };
        // SAFETY: `lenders` keeps the array for as long as `views` has its view. Freeing it here,
        // not on the reaper, lets the next run reuse its memory while that is still in cache.
        match unsafe { numpy::lend(&result)? } {
            Some(view) => {
                self.views.push(view);
                self.lenders.push(result);
            }
            None => {
                let array = array::require_for(&result, "the returned value", Lease::UntilReturn)?;
                self.views.push(array.view.resolved()?.into_owned());
            }
        }
        Ok(())
    }
}
