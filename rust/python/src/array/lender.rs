//! What keeps the memory of a Python array where it is.

use std::sync::atomic::AtomicUsize;

use hostline_runtime::{Owner, View};

use super::torch::Retention;
use crate::{Gil, NeedsGil, Object};

/// How long an operation will use an array's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lease {
    /// An ordinary host array is used only until the operation returns, so it needs no lock against
    /// resizing.
    UntilReturn,
    /// The work may run later, so the memory must survive whatever the caller does to the array.
    Long,
}

impl Lease {
    /// The lease for an operation that, with no `stream`, finishes with host arrays before it
    /// returns.
    pub fn of(stream: &Object) -> Lease {
        if stream.is_none() { Lease::UntilReturn } else { Lease::Long }
    }
}

/// What must be kept, besides the array object, so that its memory stays in place.
pub enum Anchor {
    None,
    /// An object whose presence makes the memory's owner refuse to resize or close.
    Lock {
        _lock: Object,
    },
    /// A tensor's storage, since `tensor.data = other` and `set_` give the tensor another one.
    Storage {
        _retention: Option<Retention>,
        _storage: Object,
    },
}

/// The owner of a buffer that is a Python array's memory.
pub struct Lender {
    lent: NeedsGil<(Anchor, Object)>,
    pub claims: Claims,
}

impl Lender {
    #[inline]
    pub fn owner(array: &Object, anchor: Anchor) -> Owner {
        Box::new(Lender { lent: NeedsGil::new((anchor, array.clone())), claims: Claims::default() })
    }

    #[inline]
    pub fn of(view: &View) -> Option<&Lender> {
        view.buffer().owner().downcast_ref()
    }

    pub fn array(&self, gil: Gil) -> &Object {
        &self.lent.get(gil).1
    }

    /// The array, if it is a torch tensor.
    #[inline]
    pub fn tensor(&self, gil: Gil) -> Option<&Object> {
        let (anchor, array) = self.lent.get(gil);
        matches!(anchor, Anchor::Storage { .. }).then_some(array)
    }
}

/// The `Buffer` and `BufferView` objects that share one [`Lender`], as the cycle collector needs
/// them.
#[derive(Default)]
pub struct Claims {
    pub count: AtomicUsize,
    /// The address of the object that reports the lender's reference to the collector, or 0.
    pub reporter: AtomicUsize,
}
