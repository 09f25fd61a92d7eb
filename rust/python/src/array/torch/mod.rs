//! Importing torch tensors, which are more than their DLPack description says.

mod private;
mod versions;

use anyhow::Result;
use hostline_runtime::{DType, Fault, Kind, View, fail, require};

use super::lender::{Anchor, Lease, Lender};
use super::{Producer, dlpack, dtype, exchange, redescribed};
use crate::interpreter::hooks;
use crate::streams::dlpack_api::DlpackApi;
use crate::streams::frameworks::Origin;
use crate::{Object, imported, name};
use private::Internals;
pub use private::retention::Retention;
pub use versions::{Writes, note_write};

/// `tensor` must be an instance of `torch.Tensor`.
pub(super) fn import(tensor: &Object, lease: Lease) -> Result<(View, Producer)> {
    let internals = Internals::get(tensor.gil())?;
    let imported = import_memory(tensor, lease, internals).map_err(|it| refusal(tensor, it))?;
    match internals {
        // SAFETY: it is a tensor.
        Some(it) => unsafe { it.check_once_for_keys(tensor, || refuse_lazy_values(tensor))? },
        None => refuse_lazy_values(tensor)?,
    }
    refuse_narrow_integers(tensor, imported.0.dtype())?;
    if internals.is_none() && lease == Lease::Long && imported.0.is_host() {
        hooks::FORBID_RESIZING.get(tensor.gil())?.call(&[tensor])?;
    }
    Ok(imported)
}

/// Refuses a tensor whose values are not what its memory holds.
fn refuse_lazy_values(tensor: &Object) -> Result<()> {
    if tensor.call_method(name!(c"is_conj"), &[])?.is_true()? {
        fail!(Buffer, "the tensor has its conjugate bit set; pass tensor.resolve_conj()");
    }
    if tensor.call_method(name!(c"is_neg"), &[])?.is_true()? {
        fail!(Buffer, "the tensor has its negative bit set; pass tensor.resolve_neg()");
    }
    Ok(())
}

/// torch exports `int1` to `int7` as `int8`, and `uint1` to `uint7` as `uint8`.
fn refuse_narrow_integers(tensor: &Object, exported: DType) -> Result<()> {
    let whole_byte = match (exported.size() == 1).then(|| exported.name()).flatten() {
        Some("int8") => imported!(tensor.gil(), c"torch", c"int8")?,
        Some("uint8") => imported!(tensor.gil(), c"torch", c"uint8")?,
        _ => return Ok(()),
    };
    let dtype = tensor.getattr(name!(c"dtype"))?;
    require!(
        dtype.is(whole_byte),
        Type,
        "{} is not supported, as its values do not fill their bytes; pass tensor.view({})",
        dtype.repr(),
        whole_byte.repr()
    );
    Ok(())
}

fn import_memory(
    tensor: &Object,
    lease: Lease,
    internals: Option<&'static Internals>,
) -> Result<(View, Producer)> {
    let gil = tensor.gil();
    let (plain, class) = (imported!(gil, c"torch", c"Tensor")?, tensor.class());
    let dispatch = name!(c"__torch_dispatch__");
    if !class.is(plain) && !class.getattr(dispatch)?.is(&plain.getattr(dispatch)?) {
        fail!(Buffer, "its class defines __torch_dispatch__");
    }
    let storage = tensor.call_method(name!(c"untyped_storage"), &[])?;
    if !storage.is_instance(imported!(gil, c"torch", c"UntypedStorage")?) {
        return Err(storage.wrong_type("its storage", "a torch.UntypedStorage"));
    }
    // SAFETY: it is a storage.
    let (start, nbytes) =
        match internals.and_then(|it| unsafe { it.storage(&storage) }.plain_memory()) {
            Some(memory @ (1.., _)) => memory,
            // Asking for the address gives a lazy clone memory of its own.
            _ => (
                storage.call_method(name!(c"data_ptr"), &[])?.to_int("data_ptr")?,
                storage.call_method(name!(c"nbytes"), &[])?.to_int("nbytes")?,
            ),
        };
    let owner = |is_host: bool| {
        // Work with no `stream=` on a GPU's tensor runs on torch's current stream, in whose order
        // torch reuses the memory. A pinned tensor has no such order.
        let retention = match internals.filter(|_| is_host || lease == Lease::Long) {
            // SAFETY: it is a storage, and has memory of its own by now.
            Some(internals) => unsafe { Retention::new(internals, &storage, is_host)? },
            None => None,
        };
        Ok(Lender::owner(tensor, Anchor::Storage { _retention: retention, _storage: storage }))
    };
    let (view, producer) = match DlpackApi::of_tensors(&class)? {
        // SAFETY: the owner holds the storage.
        Some(api) => unsafe { exchange::describe(api, tensor, owner)? },
        None => {
            // A torch that lacks DLPack's C API cannot export fp8 either, so it exports bytes.
            let dtype = dtype::parse(&tensor.getattr(name!(c"dtype"))?)?;
            let bytes = hooks::EXPORTABLE_TENSOR.get(gil)?.call(&[tensor])?;
            let (view, producer) = dlpack::import(&bytes, Origin::Torch)?;
            let (owner, view) = (owner(view.is_host())?, view.with_dtype(dtype));
            // SAFETY: the owner holds the storage.
            (unsafe { redescribed(&view, view.layout().clone(), owner)? }, producer)
        }
    };
    // torch exports a tensor that has no memory as an offset from null, so check it against the
    // storage.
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
