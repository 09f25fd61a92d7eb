//! Showing Python's cycle collector the objects that hostline's classes hold.
//!
//! An instance may report a reference only if nothing can use it once the instance is garbage. So
//! what lies inside a shared runtime value is reported only while instances are its sole holders.

use std::ffi::{c_int, c_void};
use std::ops::Deref;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use hostline_runtime::threads::lock;
use hostline_runtime::{Device, View};
use pyo3_ffi::visitproc;

use crate::array::lender::Lender;
use crate::gil::Prompt;
use crate::{Gil, Held, Object, ffi};

/// The value of a class that is declared with the shim's `collected`.
pub trait Traverse {
    /// Visits each reference once. It must neither block nor run Python.
    fn traverse(&self, gil: Gil, visit: &mut dyn FnMut(&Object));
}

/// A class's `tp_traverse`.
///
/// # Safety
/// Python's collector calls it, with its `visitproc` and that function's argument.
pub unsafe fn traverse(value: &impl Traverse, visit: usize, argument: usize) -> c_int {
    let mut status = 0;
    // SAFETY: the caller's promise.
    unsafe {
        let visit = std::mem::transmute::<usize, visitproc>(visit);
        value.traverse(Gil::assume(), &mut |object| {
            if status == 0 {
                status = visit(object.as_ptr(), argument as *mut c_void);
            }
        });
    }
    status
}

/// Defines the function that a class's bridge declares as `traverse`, for the class's value or for
/// a field of it: `collected!(traverse_view, PyView => .0)`.
#[macro_export]
macro_rules! collected {
    ($name:ident, $class:ty $(=> .$field:tt)?) => {
        unsafe fn $name(value: &$class, visit: usize, argument: usize) -> i32 {
            // SAFETY: the shim passes on what the collector gave it.
            unsafe { $crate::collector::traverse(&(*value)$(.$field)?, visit, argument) }
        }
    };
}

/// A value that leads to a device, and so keeps that device's Python object and its `debug_sink`.
pub struct OnDevice<T> {
    value: Prompt<T>,
    device: Option<Object>,
}

// SAFETY: without a `Gil`, a reference reaches only the value.
unsafe impl<T: Sync> Sync for OnDevice<T> {}

impl<T> OnDevice<T> {
    #[inline]
    pub fn new(gil: Gil, value: T, device: impl FnOnce(&T) -> &Device) -> OnDevice<T> {
        let device = ffi::device::find_created(gil, device(&value));
        OnDevice { value: Prompt::new(gil, value), device }
    }
}

impl<T> Deref for OnDevice<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Traverse for OnDevice<T> {
    fn traverse(&self, _: Gil, visit: &mut dyn FnMut(&Object)) {
        self.device.iter().for_each(visit);
    }
}

/// The instances that share one [`Lender`].
#[derive(Default)]
pub struct Claims {
    count: AtomicUsize,
    /// The address of the one that reports the lender's own reference, or 0.
    reporter: AtomicUsize,
}

impl Claims {
    pub fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }
}

/// The view of a `BufferView` or `Buffer`. Each has a reference of its own to the array that lends
/// the memory, so that the array is reachable from all of them.
pub struct ClaimedView {
    view: OnDevice<View>,
    array: Option<Object>,
}

// SAFETY: without a `Gil`, a reference reaches only the view.
unsafe impl Sync for ClaimedView {}

impl ClaimedView {
    #[inline]
    pub fn new(gil: Gil, view: View) -> ClaimedView {
        let array = Lender::of(&view).map(|lender| {
            lender.claims.count.fetch_add(1, Relaxed);
            lender.array(gil).clone()
        });
        ClaimedView { view: OnDevice::new(gil, view, View::device), array }
    }

    /// It does not move, once the collector has seen it.
    fn id(&self) -> usize {
        std::ptr::from_ref(self) as usize
    }
}

impl Deref for ClaimedView {
    type Target = View;

    fn deref(&self) -> &View {
        &self.view
    }
}

impl Drop for ClaimedView {
    fn drop(&mut self) {
        if let Some(Lender { claims, .. }) = Lender::of(self) {
            claims.count.fetch_sub(1, Relaxed);
            _ = claims.reporter.compare_exchange(self.id(), 0, Relaxed, Relaxed);
        }
    }
}

impl Traverse for ClaimedView {
    fn traverse(&self, gil: Gil, visit: &mut dyn FnMut(&Object)) {
        self.view.traverse(gil, visit);
        let (Some(array), Some(Lender { claims, .. })) = (&self.array, Lender::of(self)) else {
            return;
        };
        visit(array);
        _ = claims.reporter.compare_exchange(0, self.id(), Relaxed, Relaxed);
        if claims.reporter.load(Relaxed) == self.id()
            && claims.count.load(Relaxed) == self.buffer().holders()
        {
            visit(array);
        }
    }
}

/// A second reference to each object that a recorded function holds. Its command buffer always
/// reports these, so the objects stay reachable if a run starts between the collector's passes.
pub struct Shown(Vec<Held>);

impl Shown {
    /// The function keeps the result, and its own references to `objects`, for as long as it lives.
    pub fn new<'a>(objects: impl IntoIterator<Item = &'a Object>) -> Arc<Shown> {
        Arc::new(Shown(objects.into_iter().cloned().map(Held::new).collect()))
    }
}

/// The functions of a command buffer.
#[derive(Default)]
pub struct Recorded(Mutex<Vec<Weak<Shown>>>);

impl Recorded {
    pub fn add(&self, shown: &Arc<Shown>) {
        lock(&self.0).push(Arc::downgrade(shown));
    }

    /// As [`Traverse::traverse`]. With `is_shared`, something else may yet call the functions.
    pub fn traverse(&self, gil: Gil, is_shared: bool, visit: &mut dyn FnMut(&Object)) {
        for shown in lock(&self.0).iter().filter_map(Weak::upgrade) {
            for object in shown.0.iter().map(|held| held.get(gil)) {
                visit(object);
                if !is_shared {
                    visit(object);
                }
            }
        }
    }
}
