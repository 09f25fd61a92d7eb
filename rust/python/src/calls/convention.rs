//! How a run's views reach a Python function, and how its answer comes back.

use anyhow::{Context, Result};
use hostline_runtime::{DType, View, fail, require};
use pyo3_ffi::{PyComplex_CheckExact, PyFloat_CheckExact, PyLong_Check};
use smallvec::SmallVec;

use super::is_sequence;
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
pub struct Invocation {
    pub returned: Object,
    /// The arrays that the function was given, in the order of their views.
    pub arrays: SmallVec<[Object; 4]>,
}

/// A function's results as views: one for each output, or none in place.
#[derive(Default)]
pub struct Results {
    /// They are valid while `self` lives.
    pub views: SmallVec<[View; 2]>,
    lenders: SmallVec<[Object; 2]>,
}

impl Results {
    /// Whether dropping them lets go of the result objects at once. The view of an array that is
    /// not NumPy's lets go a little later.
    pub fn are_borrowed(&self) -> bool {
        self.lenders.len() == self.views.len()
    }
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
    pub fn invoke(&self, target: Target, args: &[View], outs: &[View]) -> Result<Invocation> {
        let (Target { function, context, values }, gil) = (&target, target.function.gil());
        let arrays = args.iter().map(|view| numpy::from_view(gil, view, false));
        let arrays: SmallVec<[Object; 4]> = arrays.collect::<Result<_>>()?;
        let keywords =
            self.in_place.then(|| gil.dict([("out", self.writable(gil, outs)?)])).transpose()?;
        keywords
            .as_ref()
            .zip(*values)
            .map(|(all, more)| all.call_method(name!(c"update"), &[more]))
            .transpose()?;
        let mut next_array = arrays.iter();
        let slots = self.args.iter().map(|slot| slot.as_ref().map(|held| held.get(gil)));
        let positional = slots.filter_map(|slot| slot.or_else(|| next_array.next()));
        let (callee, first) = match context {
            Some(context) => (
                cached!(gil, imported!(gil, c"contextvars", c"Context")?.getattr(name!(c"run")))?,
                &[*context, *function][..],
            ),
            None => (*function, &[][..]),
        };
        let positional = first.iter().copied().chain(positional);
        let returned = match keywords.as_ref().or(*values) {
            None => callee.call(&positional.collect::<SmallVec<[_; 8]>>())?,
            keywords => callee.call_with(&gil.tuple(positional.cloned().map(Ok))?, keywords)?,
        };
        if returned.type_ptr().cast() == imported!(gil, c"types", c"CoroutineType")?.as_ptr() {
            returned.call_method(name!(c"close"), &[])?;
            fail!(
                Type,
                "it returned a coroutine, which nothing would await; pass the async def function \
                 itself, with its arguments after it, and not from an Isolated object"
            );
        }
        Ok(Invocation { returned, arrays })
    }

    /// Reads what a function returned, or what its future gave.
    pub fn results(&self, returned: &Object, outs: &[View]) -> Result<Results> {
        let mut results = Results::default();
        if self.in_place {
            return check_in_place(returned, outs).map(|()| results);
        }
        for (index, (result, out)) in self.split(returned)?.iter().zip(outs).enumerate() {
            results.add(result, out.dtype()).with_context(|| format!("result {index}"))?;
        }
        Ok(results)
    }

    fn writable(&self, gil: Gil, outs: &[View]) -> Result<Object> {
        let mut arrays = outs.iter().map(|view| numpy::from_view(gil, view, true));
        let mut next = || arrays.next().expect("a view for each array of out=");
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
            let expected = format!("a tuple of {}, as out= is", is_array.len());
            return Err(returned.wrong_type("its result", &expected));
        }
        let items = returned.items()?;
        require!(
            items.len() == is_array.len(),
            Value,
            "it returned {} results for the {} entries of out=; return one for each",
            items.len(),
            is_array.len()
        );
        let mut results = SmallVec::new();
        for (index, (item, &is_array)) in items.into_iter().zip(is_array).enumerate() {
            if is_array {
                results.push(item);
            } else if !item.is_none() {
                return Err(item.wrong_type(&format!("result {index}"), "None, as in out="));
            }
        }
        Ok(results)
    }
}

/// Refuses an array that a function in place has computed and returned, instead of writing it. An
/// array in the outputs' own memory is fine, since `np.add(a, b, out=out)` returns `out`.
fn check_in_place(returned: &Object, outs: &[View]) -> Result<()> {
    let check = |value: &Object| {
        let Some(Array { view, .. }) = array::import_for(value, Lease::UntilReturn)? else {
            return Ok(());
        };
        let holds_it = |out: &View| view.address().wrapping_sub(out.address()) < out.nbytes();
        require!(
            view.nbytes() == 0 || view.is_host() && outs.iter().any(holds_it),
            Value,
            "it has in_place=True, but returned an array that is not its out; write the result \
             with out[...] = result, or leave out in_place"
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
                let array = array::require_for(&result, "its value", Lease::UntilReturn)?;
                self.views.push(array.view.resolved()?.into_owned());
            }
        }
        Ok(())
    }
}
