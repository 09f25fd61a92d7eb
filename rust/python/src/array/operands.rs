//! Arrays, selections and lists of them, as the operands of a transfer.

use std::sync::Arc;

use anyhow::{Context, Result};
use hostline_layout::cpu::{DefaultFloatMode, HostMemory};
use hostline_runtime::{Buffer, Count, DType, Factor, Operand, Transfer, View, require};
use pyo3_ffi::{
    PyBool_Check, PyErr_CheckSignals, PyFloat_Check, PyList_Check, PyLong_Check, PyRange_Check,
    PyTuple_Check,
};
use smallvec::{SmallVec, smallvec};

use crate::array::target::{self, ChosenStream};
use crate::array::{self, Array, Lease, Placement, Producer, numbers, objects};
use crate::interpreter::object::status;
use crate::interpreter::{convert, hooks};
use crate::streams::frameworks::Origin;
use crate::{Object, imported, name};

/// The arrays of one operation, which [`crate::array::target::resolve`] must see.
pub struct Imports {
    lease: Lease,
    /// The parts of each array's [`Placement`]. Its view has gone to the operation.
    arrays: SmallVec<[(Buffer, Origin, Producer); 2]>,
    /// The latest indices and counts. The selections of a list tend to share theirs.
    controls: Vec<(Object, View)>,
    /// The first selections. A call often has one selection as both an argument and an output.
    selections: Vec<(Object, Operand)>,
}

const SHARED_CONTROLS: usize = 4;
const SHARED_SELECTIONS: usize = 8;
const LONG_LIST: usize = 1024;
/// Roughly how much memory a transfer needs for each pair of arrays.
const BYTES_PER_ITEM: usize = 2 << 10;

fn is_list(object: &Object) -> bool {
    object.passes(PyList_Check) || object.passes(PyTuple_Check)
}

pub fn is_selection(object: &Object) -> Result<bool> {
    let class = hooks::SELECTION.get(object.gil())?;
    Ok(object.type_ptr().cast() == class.as_ptr())
}

/// Whether it is neither a list nor a selection.
pub fn is_single(object: &Object) -> Result<bool> {
    Ok(!is_list(object) && !is_selection(object)?)
}

/// A `name=` argument.
pub fn name_of(name: &Object) -> Result<Option<Arc<str>>> {
    name.optional().map(|name| convert::text(name, "name").map(Arc::from)).transpose()
}

impl Imports {
    pub fn new(lease: Lease) -> Imports {
        Imports { lease, arrays: SmallVec::new(), controls: Vec::new(), selections: Vec::new() }
    }

    /// Chooses the stream for these arrays, as [`target::resolve`] does, and lets go of them. They
    /// would otherwise stay alive after the work has released them.
    pub fn choose_stream(&mut self, stream: &Object) -> Result<ChosenStream> {
        let mut placements = SmallVec::<[Placement; 4]>::new();
        for &(ref buffer, origin, ref producer) in &self.arrays {
            placements.push(Placement { buffer, origin, producer });
        }
        let chosen = target::resolve(stream, &placements);
        drop(placements);
        self.arrays.clear();
        self.controls.clear();
        self.selections.clear();
        chosen
    }

    #[inline]
    fn add(&mut self, Array { view, origin, producer }: Array) -> View {
        self.arrays.push((view.buffer().clone(), origin, producer));
        view
    }

    fn array(&mut self, object: &Object, what: &'static str) -> Result<View> {
        array::require_for(object, what, self.lease).map(|array| self.add(array))
    }

    /// An array, or a `Selection`. A selection's arrays are imported once for each operation. They
    /// cannot be kept from one to the next, since a tensor can be given other memory, and its
    /// producer another stream.
    pub fn operand(&mut self, object: &Object, what: &'static str) -> Result<Operand> {
        if !is_selection(object)? {
            return self.array(object, what).map(Operand::from);
        }
        if let Some((_, operand)) = self.selections.iter().find(|(known, _)| known.is(object)) {
            return Ok(operand.clone());
        }
        let [array, index, count, axis] =
            [name!(c"array"), name!(c"index"), name!(c"count"), name!(c"axis")];
        let (index, count) = (object.getattr(index)?, object.getattr(count)?);
        let view = self.array(&object.getattr(array)?, "array")?;
        let index = index.optional().map(|index| self.index(index)).transpose()?;
        let count = count.optional().map(|count| self.count(count)).transpose()?;
        let operand = Operand::select(view, index, count, object.getattr(axis)?.to_int("axis")?)?;
        if self.selections.len() < SHARED_SELECTIONS {
            self.selections.push((object.clone(), operand.clone()));
        }
        Ok(operand)
    }

    /// As [`Imports::operand`], but `None` for what is neither.
    #[inline]
    pub fn find_operand(&mut self, object: &Object) -> Result<Option<Operand>> {
        if is_selection(object)? {
            return self.operand(object, "array").map(Some);
        }
        Ok(array::import(object)?.map(|array| self.add(array).into()))
    }

    /// A `when=` argument.
    pub fn flag(&mut self, flag: &Object) -> Result<View> {
        if is_number(flag)? {
            let expected = "an array of one element, which is read when the call runs";
            return Err(flag.wrong_type("when", expected));
        }
        self.array(flag, "when")
    }

    fn index(&mut self, index: &Object) -> Result<View> {
        if !is_list(index) && !index.passes(PyRange_Check) {
            return self.control(index, "index");
        }
        // A tensor of one bool passes for an integer, as Python's own does.
        let is_bool = |item: &Object| {
            let array = || array::import(item).ok().flatten();
            item.passes(PyBool_Check)
                || array().is_some_and(|it| it.view.dtype().name() == Some("bool"))
        };
        require!(
            !(is_list(index) && index.items()?.iter().any(is_bool)),
            Type,
            "the index holds bools, and masks are not supported; give integer positions"
        );
        let values = convert::integers::<i64>(index, "index")?;
        let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_ne_bytes()));
        View::constant(&bytes, &[values.len()], DType::parse("int64")?)
    }

    fn count(&mut self, count: &Object) -> Result<Count> {
        match is_number(count)? {
            true => count.to_int("count").map(Count::Fixed),
            false => self.control(count, "count").map(Count::Read),
        }
    }

    fn control(&mut self, object: &Object, what: &'static str) -> Result<View> {
        if let Some((_, view)) = self.controls.iter().find(|(known, _)| known.is(object)) {
            return Ok(view.clone());
        }
        let view = self.array(object, what)?;
        self.controls.truncate(SHARED_CONTROLS - 1);
        self.controls.insert(0, (object.clone(), view.clone()));
        Ok(view)
    }

    fn factor(&mut self, object: &Object, what: &'static str) -> Result<Option<Factor>> {
        Ok(Some(if object.is_none() {
            return Ok(None);
        } else if is_number(object)? {
            if object.is_instance(imported!(object.gil(), c"numpy", c"complexfloating")?) {
                return Err(object.wrong_type(what, "a real number"));
            }
            let _mode = DefaultFloatMode::enter();
            Factor::Number(object.to_float(what)?)
        } else if is_list(object) {
            let float64 = DType::parse("float64")?;
            let values =
                array::require(&numbers::convert(object, float64).context(what)?, what)?.view;
            // SAFETY: `convert` makes a dense array in host memory, and nobody else has it.
            let bytes =
                unsafe { std::slice::from_raw_parts(values.address() as _, values.nbytes()) };
            Factor::Array(View::constant(bytes, values.shape(), float64)?)
        } else {
            Factor::Array(self.array(object, what)?)
        }))
    }

    /// An operand, or a list of them.
    fn list(&mut self, object: &Object, what: &'static str) -> Result<SmallVec<[Operand; 1]>> {
        if !is_list(object) {
            return Ok(smallvec![self.operand(object, what)?]);
        }
        let items = object.items()?;
        // Rust aborts if a small allocation fails, so first check that there is room for them all.
        let nbytes = items.len().saturating_mul(BYTES_PER_ITEM);
        require!(
            items.len() < LONG_LIST || HostMemory::new(nbytes, false).is_ok(),
            Memory,
            "a list of {} arrays needs about {nbytes} bytes; free some, or split the list",
            items.len()
        );
        let operand = |(position, item): (usize, &Object)| {
            if position % LONG_LIST == LONG_LIST - 1 {
                // SAFETY: this thread holds the GIL.
                status(item.gil(), unsafe { PyErr_CheckSignals() })?;
            }
            self.operand(item, what).with_context(|| format!("item {position} of a list"))
        };
        items.iter().enumerate().map(operand).collect()
    }

    fn sides(&mut self, src: &Object, dst: &Object) -> Result<[SmallVec<[Operand; 1]>; 2]> {
        require!(
            is_list(src) == is_list(dst),
            Type,
            "src is of type {} and dst of type {}; give two arrays or selections, or two lists of \
             them",
            src.type_name(),
            dst.type_name()
        );
        Ok([self.list(src, "src")?, self.list(dst, "dst")?])
    }

    pub fn copy(&mut self, src: &Object, dst: &Object) -> Result<Transfer> {
        let [sources, destinations] = self.sides(src, dst)?;
        Transfer::copy_all(sources, destinations)
    }

    /// As [`Imports::copy`], but of two buffers the destination may be the larger.
    pub fn copy_or_prefix(&mut self, src: &Object, dst: &Object) -> Result<Transfer> {
        match (objects::unwrap_buffer(src), objects::unwrap_buffer(dst)) {
            (Some(src), Some(dst)) => Transfer::copy_to_start(src, dst),
            _ => self.copy(src, dst),
        }
    }

    pub fn convert(
        &mut self,
        src: &Object,
        dst: &Object,
        scale: &Object,
        bias: &Object,
    ) -> Result<Transfer> {
        let [sources, destinations] = self.sides(src, dst)?;
        Transfer::convert_all(
            sources,
            destinations,
            [self.factor(scale, "scale")?, self.factor(bias, "bias")?],
        )
    }

    pub fn fill(&mut self, dst: &Object, value: &Object) -> Result<Transfer> {
        let operand = self.operand(dst, "dst")?;
        let (view, element) = numbers::fill(dst, &operand.view, value)?;
        Transfer::fill(Operand { view, ..operand }, &element)
    }
}

fn is_number(object: &Object) -> Result<bool> {
    Ok(object.passes(PyFloat_Check)
        || object.passes(PyLong_Check)
        || array::is_numpy_scalar(object)?)
}
