//! torch tensors, which are more than their DLPack description says.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering};

use anyhow::{Context, Result};
use hostline_runtime::{Fault, Kind, View, fail};

use super::dtype;
use super::lender::{Anchor, Lease, Lender};
use super::{Producer, dlpack, exchange, redescribed};
use crate::interpreter::hooks;
use crate::streams::dlpack_api::DlpackApi;
use crate::streams::frameworks::Origin;
use crate::{Gil, Object, imported, name};

pub(super) fn import(tensor: &Object, lease: Lease) -> Result<(View, Producer)> {
    let imported = import_storage(tensor, lease).map_err(|cause| refusal(tensor, cause))?;
    let is_complex = imported.0.dtype().is_complex();
    if is_complex && tensor.call_method(name!(c"is_conj"), &[])?.is_true()? {
        fail!(Buffer, "the tensor has its conjugate bit set; pass tensor.resolve_conj()");
    }
    if tensor.call_method(name!(c"is_neg"), &[])?.is_true()? {
        fail!(Buffer, "the tensor has its negative bit set; pass tensor.resolve_neg()");
    }
    Ok(imported)
}

/// torch exports a tensor that has no memory as an offset from null, so the storage is the judge.
fn import_storage(tensor: &Object, lease: Lease) -> Result<(View, Producer)> {
    let (plain, class) = (imported!(tensor.gil(), c"torch", c"Tensor")?, tensor.class());
    let dispatch = name!(c"__torch_dispatch__");
    if !class.is(plain) && !class.getattr(dispatch)?.is(&plain.getattr(dispatch)?) {
        fail!(Buffer, "its class defines __torch_dispatch__");
    }
    let storage = tensor.call_method(name!(c"untyped_storage"), &[])?;
    let start: usize = storage.call_method(name!(c"data_ptr"), &[])?.to_int("data_ptr")?;
    let nbytes: usize = storage.call_method(name!(c"nbytes"), &[])?.to_int("nbytes")?;
    let shared = match lease == Lease::Long && tensor.getattr(name!(c"is_cpu"))?.is_true()? {
        true => SharedStorage::of(&storage, start)?,
        false => None,
    };
    let owner = Lender::owner(tensor, Anchor::Storage { _shared: shared, _storage: storage });
    let (view, producer) = match DlpackApi::of_tensors(&class)? {
        // SAFETY: the owner holds the storage.
        Some(api) => unsafe { exchange::describe(api, tensor, owner)? },
        None => {
            // Before the exchange table, torch's DLPack had no fp8.
            let dtype = dtype::parse(&tensor.getattr(name!(c"dtype"))?)?;
            let bytes = hooks::EXPORTABLE_TENSOR.get(tensor.gil())?;
            let (view, producer) = dlpack::import(&bytes.call(&[tensor])?, Origin::Torch)?;
            let view = view.with_dtype(dtype);
            // SAFETY: as above.
            (unsafe { redescribed(&view, view.layout().clone(), owner)? }, producer)
        }
    };
    let (first, used) = (view.address() - view.offset(), view.buffer().nbytes());
    if used > 0 && (start == 0 || first < start || first - start + used > nbytes) {
        fail!(Buffer, "its storage has {nbytes} bytes");
    }
    Ok((view, producer))
}

/// Says what kind of tensor has failed to import, and what to pass instead.
#[cold]
fn refusal(tensor: &Object, cause: anyhow::Error) -> anyhow::Error {
    let explain = hooks::EXPLAIN_TENSOR.get(tensor.gil());
    let subject = format!("this {} has no strided memory to share", tensor.type_name());
    match explain.and_then(|explain| explain.call(&[tensor])) {
        Ok(why) if !why.is_none() => {
            Kind::Buffer.error(format_args!("{subject}: {}", why.escaped()))
        }
        _ if cause.is::<Fault>() => cause,
        _ => cause.context(Fault { kind: Kind::Buffer, message: subject }),
    }
}

/// Tells autograd that work will write `view`, if that is a tensor's memory: `backward` then fails
/// where it would have used the old values. Call it once the work is known to be valid.
#[inline]
pub fn note_write(gil: Gil, view: &View) -> Result<()> {
    tensor_of(gil, view).map_or(Ok(()), |tensor| raise_versions(gil, [tensor]))
}

/// The tensors that work writes later, or many times, as that of a command buffer does.
#[derive(Clone, Default)]
pub struct Writes(Vec<Object>);

impl Writes {
    pub fn add(&mut self, gil: Gil, view: &View) {
        self.0.extend(tensor_of(gil, view).cloned());
    }

    pub fn tensors(&self) -> &[Object] {
        &self.0
    }

    /// As [`note_write`], each time that the work is queued.
    pub fn note(&self) -> Result<()> {
        self.0.first().map_or(Ok(()), |first| raise_versions(first.gil(), &self.0))
    }
}

#[inline]
fn tensor_of(gil: Gil, view: &View) -> Option<&Object> {
    Lender::of(view)?.tensor(gil)
}

fn raise_versions<'a>(gil: Gil, tensors: impl IntoIterator<Item = &'a Object>) -> Result<()> {
    let tensors = gil.tuple(tensors.into_iter().cloned().map(Ok))?;
    let increment = imported!(gil, c"torch._C", c"_increment_version");
    increment.context("this torch has no way to raise a version")?.call(&[&tensors]).map(drop)
}

/// A share in the allocation of a CPU storage. `resize_` and `share_memory_` give a storage new
/// memory and free the old, however many hold the storage; with a share, the old lives on.
///
/// Python has no way to take one, so this uses c10/core/RefcountedDeleter.h. A GPU's allocator needs
/// none, as it reuses memory in stream order.
pub struct SharedStorage {
    context: *mut RefcountedDeleterContext,
    release: Deleter,
}

#[repr(C)]
struct RefcountedDeleterContext {
    other_context: [usize; 2],
    count: AtomicI32,
}

type Deleter = unsafe extern "C" fn(*mut RefcountedDeleterContext);
/// It takes a `c10::Storage`, which is a pointer to a `StorageImpl`.
type MakeShared = unsafe extern "C" fn(&*const usize);

fn c10_functions() -> Option<(MakeShared, Deleter)> {
    // SAFETY: the library is only looked up, and the mangled names hold the functions' types.
    unsafe {
        let library = libc::dlopen(c"libc10.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let find =
            |name: &CStr| Some(libc::dlsym(library, name.as_ptr())).filter(|it| !it.is_null());
        let share = find(c"_ZN3c1027maybeApplyRefcountedDeleterERKNS_7StorageE")?;
        let release = find(c"_ZN3c1018refcounted_deleterEPv")?;
        Some((
            std::mem::transmute::<*mut c_void, MakeShared>(share),
            std::mem::transmute::<*mut c_void, Deleter>(release),
        ))
    }
}

impl SharedStorage {
    /// `None` unless the memory, at `start`, is a plain allocation or another library's. Pinned and
    /// shared memory are known to torch by their deleters, which must stay.
    fn of(storage: &Object, start: usize) -> Result<Option<SharedStorage>> {
        static FUNCTIONS: OnceLock<Option<(MakeShared, Deleter)>> = OnceLock::new();
        let (Some((share, release)), 1..) = (*FUNCTIONS.get_or_init(c10_functions), start) else {
            return Ok(None);
        };
        let borrowed = deleter_of_borrowed_memory(storage.gil())?;
        let Some(pointer) = DataPtr::of(storage, start)? else { return Ok(None) };
        if pointer.context() == start || Some(pointer.deleter()) == borrowed {
            // SAFETY: the storage is alive.
            unsafe { share(&pointer.storage) };
        }
        if pointer.deleter() != release as usize {
            return Ok(None);
        }
        let context = pointer.context() as *mut RefcountedDeleterContext;
        // SAFETY: the deleter proves the context's type, and the storage holds a count of it.
        unsafe { (*context).count.fetch_add(1, Ordering::SeqCst) };
        Ok(Some(SharedStorage { context, release }))
    }
}

/// The words of a `StorageImpl` that are its memory's address, deleter and context.
struct DataPtr<'a> {
    storage: *const usize,
    at: usize,
    _owner: &'a Object,
}

impl DataPtr<'_> {
    fn of(owner: &Object, start: usize) -> Result<Option<DataPtr<'_>>> {
        let storage = owner.getattr(name!(c"_cdata"))?.to_int::<usize>("_cdata")? as *const usize;
        let mut places = (2..5).map(|at| DataPtr { storage, at, _owner: owner });
        Ok(places.find(|it| it.word(0) == start))
    }

    fn word(&self, index: usize) -> usize {
        // SAFETY: the storage is alive, and is longer than the seven words that can be read.
        unsafe { self.storage.add(self.at + index).read_volatile() }
    }

    fn deleter(&self) -> usize {
        self.word(1)
    }

    fn context(&self) -> usize {
        self.word(2)
    }
}

/// `from_numpy`, `frombuffer` and `from_dlpack` all use it. c10 does not export it.
fn deleter_of_borrowed_memory(gil: Gil) -> Result<Option<usize>> {
    static DELETER: OnceLock<Option<usize>> = OnceLock::new();
    if let Some(deleter) = DELETER.get() {
        return Ok(*deleter);
    }
    let storage = hooks::BORROWED_STORAGE.get(gil)?.call(&[])?;
    let start = storage.call_method(name!(c"data_ptr"), &[])?.to_int("data_ptr")?;
    let deleter = DataPtr::of(&storage, start)?.map(|it| it.deleter());
    Ok(*DELETER.get_or_init(|| deleter))
}

impl Drop for SharedStorage {
    fn drop(&mut self) {
        // SAFETY: gives up the count that `of` added.
        unsafe { (self.release)(self.context) }
    }
}
