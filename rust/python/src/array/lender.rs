//! What keeps the memory of a Python array where it is.

use std::sync::atomic::AtomicUsize;

use hostline_runtime::{Owner, View};

use super::torch::Retention;
use crate::{Gil, NeedsGil, Object};

/// How long an array's memory is used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lease {
    /// A pageable array is used only until the operation returns, so its owner cannot resize it.
    UntilReturn,
    /// It must outlive whatever its owner does next.
    Long,
}

impl Lease {
    /// For the arrays of an operation that is done on return if it names no `stream`.
    pub fn of(stream: &Object) -> Lease {
        if stream.is_none() { Lease::UntilReturn } else { Lease::Long }
    }
}

/// What an array alone does not keep alive.
pub enum Anchor {
    None,
    /// An object whose presence makes the memory's owner refuse to resize or close.
    Lock {
        _lock: Object,
    },
    /// `tensor.data = other` and `set_` give a tensor another storage.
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

/// The instances that share one [`Lender`].
#[derive(Default)]
pub struct Claims {
    pub count: AtomicUsize,
    /// The address of the one that reports the lender's own reference, or 0.
    pub reporter: AtomicUsize,
}
