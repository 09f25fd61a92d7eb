//! torch's private memory layout. No Rust code outside this folder depends on it.
//!
//! hostline needs it for two things. torch has no public way to keep a storage's memory through a
//! `resize_` (see [`retention`]). And asking a tensor about itself through Python costs more than
//! the rest of queuing a call.
//!
//! The layout is used only if [`Internals::get`] gives it, which takes two checks: torch's version
//! is one that hostline is tested with, and every field of a sample tensor holds what torch's own
//! methods say that it should. Otherwise the parent module uses those methods.

pub mod retention;

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use anyhow::Result;

use crate::interpreter::hooks;
use crate::{Gil, Object};

/// The start of `c10::StorageImpl`. The fields are atomic because torch's methods let go of the
/// GIL, so another thread may be changing them.
#[repr(C)]
pub struct Storage {
    _header: [AtomicUsize; 2],
    /// These three are its `DataPtr`. To free the memory, torch calls `deleter(context)`, unless
    /// the context is null.
    data: AtomicUsize,
    deleter: AtomicUsize,
    context: AtomicUsize,
    _device: AtomicUsize,
    nbytes: AtomicUsize,
    _is_size_symbolic: AtomicBool,
    is_resizable: AtomicBool,
}

impl Storage {
    /// The address and the size of the memory, if that is a plain allocation of torch's own. Any
    /// other storage may be a lazy clone, which gets its memory only when torch is asked for it.
    pub fn plain_memory(&self) -> Option<(usize, usize)> {
        let data = self.data.load(Relaxed);
        (data == self.context.load(Relaxed)).then(|| (data, self.nbytes.load(Relaxed)))
    }
}

/// The start of `c10::TensorImpl`.
#[repr(C)]
struct Tensor {
    _header: [AtomicUsize; 2],
    _storage_and_metadata: [AtomicUsize; 3],
    /// It is null in an inference tensor.
    version: *const VersionCounter,
}

#[repr(C)]
struct VersionCounter {
    _header: [AtomicUsize; 2],
    value: AtomicU32,
}

/// The offsets that differ between the supported versions of torch.
pub struct Internals {
    /// In the Python object of a tensor or a storage: the pointer to its C++ object.
    payload: usize,
    /// In `TensorImpl`: its dispatch keys.
    keys: usize,
    /// Sets of dispatch keys that have been found to mean an ordinary tensor, or 0.
    ordinary_keys: [AtomicU64; 8],
}

impl Internals {
    /// `None` if this torch's layout is not known.
    #[inline]
    pub fn get(gil: Gil) -> Result<Option<&'static Internals>> {
        static FOUND: OnceLock<Option<Internals>> = OnceLock::new();
        if let Some(found) = FOUND.get() {
            return Ok(found.as_ref());
        }
        let sample = hooks::TORCH_SAMPLE.get(gil)?.call(&[])?;
        let found = sample.optional().map(Internals::matching).transpose()?.flatten();
        Ok(FOUND.get_or_init(|| found).as_ref())
    }

    /// The offsets that agree with `sample`, which holds a tensor, its storage, and what torch says
    /// about them.
    #[cold]
    fn matching(sample: &Object) -> Result<Option<Internals>> {
        let field = |name| sample.item(&sample.gil().str(name)?);
        let number = |name| field(name)?.to_int::<usize>(name);
        let (tensor, storage) = (field("tensor")?, field("storage")?);
        let (tensor_impl, keys) = (number("tensor_impl")?, number("keys")?);
        // SAFETY: in every supported version, the objects are longer than these offsets.
        let word = |object: usize, offset: usize| unsafe { *((object + offset) as *const usize) };
        // Before torch 2.10 a flag precedes the pointer, and `TensorImpl` has one more word.
        let holds_tensor = |&at: &usize| word(tensor.as_ptr() as usize, at) == tensor_impl;
        let payload = [0, 8].map(|at| size_of::<pyo3_ffi::PyObject>() + at).into_iter();
        let (Some(payload), Some(keys)) = (
            { payload }.find(holds_tensor),
            [168, 176].into_iter().find(|&at| word(tensor_impl, at) == keys),
        ) else {
            return Ok(None);
        };
        if word(storage.as_ptr() as usize, payload) != number("storage_impl")? {
            return Ok(None);
        }
        let internals = Internals { payload, keys, ordinary_keys: Default::default() };
        // SAFETY: they are a tensor and a storage, and `payload` is right for both.
        let (storage, version) =
            unsafe { (internals.storage(&storage), internals.version(&tensor)) };
        let agrees = storage.plain_memory() == Some((number("data")?, number("nbytes")?))
            && storage.is_resizable.load(Relaxed)
            && version.map(|it| it.load(Relaxed) as usize) == Some(number("version")?);
        Ok(agrees.then_some(internals))
    }

    /// # Safety
    /// `object` is a tensor or a storage, and `T` is the type of its C++ object.
    unsafe fn payload<T>(&self, object: &Object) -> *const T {
        // SAFETY: the caller's promise, and `matching` has checked the offset.
        unsafe { *object.as_ptr().byte_add(self.payload).cast() }
    }

    /// # Safety
    /// `storage` is a `torch.UntypedStorage`.
    pub unsafe fn storage<'a>(&self, storage: &'a Object) -> &'a Storage {
        // SAFETY: the Python object owns its `StorageImpl`.
        unsafe { &*self.payload(storage) }
    }

    /// The count of writes that autograd checks. An inference tensor has none.
    ///
    /// # Safety
    /// `tensor` is a `torch.Tensor`.
    pub unsafe fn version<'a>(&self, tensor: &'a Object) -> Option<&'a AtomicU32> {
        // SAFETY: the Python object owns its `TensorImpl`, which owns the counter.
        unsafe { (*self.payload::<Tensor>(tensor)).version.as_ref().map(|counter| &counter.value) }
    }

    /// Runs `check`, unless a tensor with the same dispatch keys has passed it. The keys say
    /// whether a tensor is negated or conjugated, so one answer holds for all that share them.
    ///
    /// # Safety
    /// `tensor` is a `torch.Tensor`.
    #[inline]
    pub unsafe fn check_once_for_keys(
        &self,
        tensor: &Object,
        check: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and `matching` has checked the offset.
        let keys = unsafe { *self.payload::<u64>(tensor).byte_add(self.keys) };
        if self.ordinary_keys.iter().all(|known| known.load(Relaxed) != keys) {
            check()?;
            let mut slots = self.ordinary_keys.iter();
            slots.any(|slot| slot.compare_exchange(0, keys, Relaxed, Relaxed).is_ok());
        }
        Ok(())
    }
}
