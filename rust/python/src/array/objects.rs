//! The Python objects of hostline's own arrays: `BufferView` and `Buffer`.

use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use hostline_runtime::View;

use super::lender::Lender;
use crate::interpreter::class::Class;
use crate::interpreter::collector::Traverse;
use crate::streams::objects::OnDevice;
use crate::{Gil, Object};

pub static VIEW: Class<PyView> = Class::new();
pub static BUFFER: Class<PyBuffer> = Class::new();

pub struct PyView(pub ClaimedView);

/// All of a buffer as bytes. It is read-only if the buffer came from a read-only array.
pub struct PyBuffer(pub ClaimedView);

pub fn wrap_view(gil: Gil, view: View) -> Result<Object> {
    VIEW.wrap(PyView(ClaimedView::new(gil, view)))
}

/// The bytes of a `Buffer`.
pub fn unwrap_buffer(object: &Object) -> Option<&View> {
    BUFFER.unwrap(object).map(|buffer| &*buffer.0)
}

/// The view of a `BufferView`, or the bytes of a `Buffer`.
pub fn unwrap_memory(object: &Object) -> Option<&View> {
    VIEW.unwrap(object).map(|view| &*view.0).or_else(|| unwrap_buffer(object))
}

/// The view inside a `BufferView` or a `Buffer`.
///
/// If the memory is a Python array's, each has its own reference to that array for the cycle
/// collector. One of them also reports the lender's reference, while no work holds the buffer.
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

    /// Its address, which no longer changes once the collector has seen it.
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
