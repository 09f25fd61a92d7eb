//! Selections, and copies, conversions and fills.

use anyhow::Result;
use hostline_runtime as runtime;
use hostline_runtime::{Count, Place};

use super::cause::make;
use super::device::Stream;
use super::dtype::Scalar;
use super::view::View;
use crate::CxxError;
use crate::foreign::share;

#[cxx::bridge(namespace = "hostline::bridge")]
mod bridge {
    unsafe extern "C++" {
        include!("hostline/bridge/view.rs.h");
        type Scalar = super::Scalar;
        type Stream = super::Stream;
        type View = super::View;
    }

    /// An array if that is not null, else a number if there is one, else nothing.
    struct Factor {
        array: *const View,
        has_number: bool,
        number: f64,
    }

    extern "Rust" {
        type Operand;
        fn whole(view: &View) -> Box<Operand>;
        /// `index`, `count` and `fixed_count` are null or valid.
        unsafe fn take(
            view: &View,
            index: *const View,
            count: *const View,
            fixed_count: *const i64,
            axis: i64,
        ) -> Result<Box<Operand>>;
        /// Another handle of the same operand.
        fn share(self: &Operand) -> Box<Operand>;
        fn shape(self: &Operand) -> Vec<usize>;
        fn array(self: &Operand) -> Box<View>;
    }

    extern "Rust" {
        type Transfer;
        fn copy(src: &[Box<Operand>], dst: &[Box<Operand>]) -> Result<Box<Transfer>>;
        /// The factors' arrays are null or valid.
        unsafe fn convert(
            src: &[Box<Operand>],
            dst: &[Box<Operand>],
            scale: Factor,
            bias: Factor,
        ) -> Result<Box<Transfer>>;
        fn fill(dst: &Operand, value: &Scalar) -> Result<Box<Transfer>>;
        fn named(self: &Transfer, name: &str) -> Box<Transfer>;
        /// Where it runs if no stream is named: the default stream of its GPU, else of the CPU.
        fn default_stream(self: &Transfer) -> Box<Stream>;
        /// A new dense array of the same shape and type, in the same kind of memory.
        fn empty_like(view: &View) -> Result<Box<View>>;
    }
}

pub struct Operand(pub runtime::Operand);
share!(Opaque Operand = "hostline::bridge::Operand");

pub struct Transfer(pub runtime::Transfer);
share!(Opaque Transfer = "hostline::bridge::Transfer");

fn whole(view: &View) -> Box<Operand> {
    Box::new(Operand(view.0.clone().into()))
}

unsafe fn take(
    view: &View,
    index: *const View,
    count: *const View,
    fixed_count: *const i64,
    axis: i64,
) -> Result<Box<Operand>, CxxError> {
    // SAFETY: the caller passes pointers that are null or valid.
    let (index, count, fixed) = unsafe { (index.as_ref(), count.as_ref(), fixed_count.as_ref()) };
    let count = count.map(|it| Count::Read(it.0.clone())).or(fixed.copied().map(Count::Fixed));
    let (view, index) = (view.0.clone(), index.map(|index| index.0.clone()));
    make("take", || runtime::Operand::select(view, index, count, axis as isize).map(Operand))
}

impl Operand {
    fn share(&self) -> Box<Operand> {
        Box::new(Operand(self.0.clone()))
    }

    fn shape(&self) -> Vec<usize> {
        self.0.shape().into()
    }

    fn array(&self) -> Box<View> {
        Box::new(View(self.0.view.clone()))
    }
}

fn operands(list: &[Box<Operand>]) -> Vec<runtime::Operand> {
    list.iter().map(|operand| operand.0.clone()).collect()
}

fn copy(src: &[Box<Operand>], dst: &[Box<Operand>]) -> Result<Box<Transfer>, CxxError> {
    make("copy", || runtime::Transfer::copy_all(operands(src), operands(dst)).map(Transfer))
}

unsafe fn convert(
    src: &[Box<Operand>],
    dst: &[Box<Operand>],
    scale: bridge::Factor,
    bias: bridge::Factor,
) -> Result<Box<Transfer>, CxxError> {
    // SAFETY: the caller passes pointers that are null or valid.
    let factors = [scale, bias].map(|factor| match unsafe { factor.array.as_ref() } {
        Some(array) => Some(runtime::Factor::Array(array.0.clone())),
        None => factor.has_number.then_some(runtime::Factor::Number(factor.number)),
    });
    make("convert", || {
        runtime::Transfer::convert_all(operands(src), operands(dst), factors).map(Transfer)
    })
}

fn fill(Operand(dst): &Operand, value: &Scalar) -> Result<Box<Transfer>, CxxError> {
    make("fill", || {
        runtime::Transfer::fill(dst.clone(), &value.element_of(&dst.view)?).map(Transfer)
    })
}

impl Transfer {
    fn named(&self, name: &str) -> Box<Transfer> {
        Box::new(Transfer(self.0.clone().named(Some(name.into()))))
    }

    fn default_stream(&self) -> Box<Stream> {
        let on_gpu = self.0.views().find(|view| !view.is_host());
        let view = on_gpu.or(self.0.destinations().next());
        Box::new(Stream(view.map_or(runtime::Device::cpu(), runtime::View::device).stream()))
    }
}

fn empty_like(View(view): &View) -> Result<Box<View>, CxxError> {
    let pinned = view.buffer().place() == Place::Pinned;
    make("empty_like", || {
        runtime::View::allocate(view.device(), view.shape(), view.dtype(), pinned, false).map(View)
    })
}
