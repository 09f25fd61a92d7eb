//! Buffers that other processes of the same user open without a copy.
//!
//! The memory is a file descriptor. A process that has exported or opened a buffer is one of its
//! *holders*. All holders listen on one socket, and the buffer's *handle* is that socket's name.
//! Whoever connects is sent both descriptors, and so becomes a holder too. The kernel frees memory
//! and socket when the last holder closes them, even if it crashes.
//!
//! A sender may drop its buffer before the receiver has opened the handle. So a handle *in transit*
//! also names a *courier*: a second socket of the sender's, which keeps the memory until it has
//! been asked once.

mod handle;
mod server;
mod socket;

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use anyhow::{Context as _, Result};

use crate::memory::{Block, BufferUsage, HOST, Loan, Place, Request, Supplier, Tally, WeakBuffer};
use crate::threads::lock;
use crate::threads::process::PerProcess;
use crate::{Buffer, flag_names};
use crate::{Device, DeviceKind, fail, gpu, require};
pub(crate) use handle::Exported;
use handle::{Description, Handle, Name};
use server::Publication;
pub use server::wait_for_couriers;
use socket::Parcel;

/// The buffers that this process has mapped, by name. Opening one again reuses its mapping, because
/// a copy between two mappings of one buffer could not tell that its arrays overlap.
static MAPPED: PerProcess<Mutex<HashMap<Name, Vec<WeakBuffer>>>> = PerProcess::new();

/// The owner of a shareable buffer.
struct Share {
    file: Arc<OwnedFd>,
    /// A forked child that exports the buffer gives it a name of its own.
    publication: PerProcess<Mutex<Option<Publication>>>,
    _mapping: Mapping,
    _tally: Option<Tally>,
}

impl Drop for Share {
    fn drop(&mut self) {
        let Some(publication) = self.publication.existing().and_then(|it| lock(it).take()) else {
            return;
        };
        let mut mapped = lock(MAPPED.get());
        let others = mapped.entry(publication.name).or_default();
        others.retain(WeakBuffer::is_live);
        if others.is_empty() {
            mapped.remove(&publication.name);
        }
    }
}

/// Shared memory as this process has mapped it. If it was lent, it stays mapped after its drop
/// until a wait for every GPU.
pub(crate) struct Mapping {
    /// Only `drop` takes it.
    block: Option<Block>,
    loan: Loan,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if let (Some(lender), Some(block)) = (self.loan.lender(), self.block.take()) {
            lender.hold_lent(block.capacity, Box::new(|| drop(block)));
        }
    }
}

/// Makes zeroed, shareable memory for a request.
pub(crate) fn create(
    supplier: &'static dyn Supplier,
    request: &Request,
) -> Result<(Arc<OwnedFd>, Mapping)> {
    let maker = if request.place == Place::Device { supplier } else { HOST };
    let (file, block) = maker.create_shared(request.nbytes)?;
    let block = if request.place == Place::Pinned { supplier.pin(block)? } else { block };
    Ok((Arc::new(file), Mapping { block: Some(block), loan: Loan::new(request.place, supplier) }))
}

/// Makes a buffer of `mapping`, which must map `file` and be large enough for the request.
pub(crate) fn adopt(
    device: Device,
    request: &Request,
    file: Arc<OwnedFd>,
    mapping: Mapping,
    tally: Option<Tally>,
) -> Buffer {
    let &Block { address, capacity, .. } = mapping.block.as_ref().expect("only `drop` takes it");
    let loan = mapping.loan.clone();
    let share = Share { file, publication: PerProcess::new(), _mapping: mapping, _tally: tally };
    // SAFETY: the share keeps the block.
    unsafe { Buffer::granted(address, capacity, device, request, loan, Box::new(share)) }
}

impl Buffer {
    /// Zeroed, shareable host memory for the runtime's own use, which no allocator counts.
    pub(crate) fn shared_pages(nbytes: usize) -> Result<Buffer> {
        let request = Request::new(Device::cpu(), nbytes, false)?.shareable(true);
        let (file, mapping) = create(HOST, &request)?;
        Ok(adopt(Device::cpu().clone(), &request, file, mapping, None))
    }

    /// A handle that [`Buffer::open`] accepts while any process holds the buffer. With
    /// `in_transit`, this process also keeps the memory until the handle has been opened once.
    pub fn export(&self, in_transit: bool) -> Result<Vec<u8>> {
        self.export_as(Exported::Buffer, in_transit)
    }

    pub(crate) fn export_as(&self, kind: Exported, in_transit: bool) -> Result<Vec<u8>> {
        let Some(share) = self.owner().downcast_ref::<Share>() else {
            fail!(
                Buffer,
                "the buffer is not shareable, as its usage is {}; allocate it with \
                 shareable=True or the usage SHARING",
                flag_names(self.usage())
            );
        };
        let gpu = match self.is_host() {
            true => None,
            false => Some(gpu::gpus()?[self.device().index()].uuid.clone()),
        };
        let mut slot = lock(share.publication.get());
        let publication = match &mut *slot {
            Some(publication) => publication,
            None => {
                let (nbytes, capacity, usage) = (self.nbytes(), self.capacity(), self.usage());
                let description = Description { nbytes, capacity, usage, gpu }.to_bytes();
                let (name, listener) = socket::listen()?;
                let parcel = Parcel { memory: share.file.clone(), listener, description };
                slot.insert(self.publish(name, parcel)?)
            }
        };
        let courier = in_transit.then(|| publication.send_courier()).transpose()?;
        Ok(Handle { name: publication.name, courier }.to_bytes(kind))
    }

    /// Maps an exported buffer. It waits for one of its holders, but for no GPU.
    ///
    /// Given a GPU as `device`, host memory is pinned, and a peer's memory is mapped for that GPU.
    pub fn open(handle: &[u8], device: Option<&Device>) -> Result<Buffer> {
        Buffer::open_as(Exported::Buffer, handle, device)
    }

    pub(crate) fn open_as(
        kind: Exported,
        handle: &[u8],
        device: Option<&Device>,
    ) -> Result<Buffer> {
        let handle = Handle::parse(handle, kind)?;
        let delivered = handle.courier.map(socket::fetch).transpose()?.flatten();
        if let Some(buffer) = find_mapped(handle.name, device) {
            return Ok(buffer);
        }
        let Some(parcel) =
            delivered.map_or_else(|| socket::fetch(handle.name), |it| Ok(Some(it)))?
        else {
            fail!(
                Value,
                "the handle is stale or damaged, as no process on this host holds its {noun}; keep \
                 the {noun} until it has been opened",
                noun = kind.noun()
            );
        };
        let buffer = map(&parcel, device)?;
        let share = buffer.owner().downcast_ref::<Share>().expect("it was just adopted");
        *lock(share.publication.get()) = Some(buffer.publish(handle.name, parcel)?);
        Ok(buffer)
    }

    fn publish(&self, name: Name, parcel: Parcel) -> Result<Publication> {
        let publication = Publication::new(name, parcel)?;
        lock(MAPPED.get()).entry(name).or_default().push(self.downgrade());
        Ok(publication)
    }
}

fn find_mapped(name: Name, device: Option<&Device>) -> Option<Buffer> {
    let mapped = lock(MAPPED.get()).get(&name)?.clone();
    mapped.iter().filter_map(WeakBuffer::upgrade).find(|buffer| {
        let pins = |device: &Device| device.kind() != DeviceKind::Cpu;
        device.is_none_or(|device| {
            device == buffer.device() || (pins(device) && buffer.place() == Place::Pinned)
        })
    })
}

fn map(parcel: &Parcel, device: Option<&Device>) -> Result<Buffer> {
    let Description { nbytes, capacity, usage, gpu } = Description::parse(&parcel.description)
        .context("the buffer's holder has sent a description that cannot be read")?;
    let device = match (device, &gpu) {
        (Some(device), _) => device.clone(),
        (None, None) => Device::cpu().clone(),
        (None, Some(uuid)) => Device::gpu(gpu::index_of_uuid(uuid)?)?,
    };
    let (supplier, file) = (device.supplier(), parcel.memory.as_fd());
    let is_gpu = device.kind() != DeviceKind::Cpu;
    let pinned = is_gpu && gpu.is_none();
    require!(
        is_gpu || gpu.is_none(),
        Value,
        "the buffer is a GPU's memory, which {device} cannot map; pass a GPU or None as the device"
    );
    let block = match pinned {
        true => supplier.pin(HOST.map_shared(file, capacity)?)?,
        false => supplier.map_shared(file, capacity)?,
    };
    let usage = usage | BufferUsage::SHARING;
    let request = Request { usage, ..Request::new(&device, nbytes, pinned)? };
    let home = if pinned { Device::cpu().clone() } else { device };
    let mapping = Mapping { block: Some(block), loan: Loan::new(request.place, supplier) };
    Ok(adopt(home, &request, parcel.memory.clone(), mapping, None))
}
