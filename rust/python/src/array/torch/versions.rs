//! Telling autograd that hostline writes a tensor.
//!
//! autograd counts the writes to each tensor in its *version*. `backward` fails if a tensor that it
//! saved has a higher version now, where it would otherwise give a wrong gradient.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use hostline_runtime::View;

use super::private::Internals;
use crate::array::lender::Lender;
use crate::{Gil, Object, imported};

/// Raises the version of the tensor whose memory `view` is, if there is one. Call it once the work
/// that writes `view` is known to be valid.
#[inline]
pub fn note_write(gil: Gil, view: &View) -> Result<()> {
    tensor_of(gil, view).map_or(Ok(()), raise_version)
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

    /// Does [`note_write`] for each tensor. Call it each time that the work is queued.
    pub fn note(&self) -> Result<()> {
        self.0.iter().try_for_each(raise_version)
    }
}

#[inline]
fn tensor_of(gil: Gil, view: &View) -> Option<&Object> {
    Lender::of(view)?.tensor(gil)
}

fn raise_version(tensor: &Object) -> Result<()> {
    let gil = tensor.gil();
    let Some(internals) = Internals::get(gil)? else {
        let raise = imported!(gil, c"torch.autograd.graph", c"increment_version")?;
        return raise.call(&[tensor]).map(drop);
    };
    // SAFETY: `tensor_of` gives only tensors.
    if let Some(version) = unsafe { internals.version(tensor) } {
        version.fetch_add(1, Relaxed);
    }
    Ok(())
}
