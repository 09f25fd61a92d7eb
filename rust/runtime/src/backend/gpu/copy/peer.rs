//! Plain copies between two GPUs.
//!
//! | The stream's GPU | The stream | Way |
//! |---|---|---|
//! | has access to the other's memory | any | an ordinary copy |
//! | has none | is not captured | the driver's peer copy |
//! | has none | is captured | down to pinned memory and up again |
//!
//! An ordinary copy is wrong without access if the memory is a pool's or is mapped, and a peer copy
//! cannot be captured.

use anyhow::Result;

use super::Helper;
use super::crossing::{Crossing, PIECE_BYTES};
use super::scratch::{self, Purpose};
use crate::backend::gpu::Enqueue;

/// Both arrays are dense and kept, and the far one is on another GPU.
pub(super) fn queue(work: &mut Enqueue, crossing: Crossing) -> Result<()> {
    let Crossing { far, near, inward } = crossing;
    let (src, dst) = if inward { (far, near) } else { (near, far) };
    let (context, nbytes) = (work.context(), near.nbytes());
    let has_access = {
        let _relaxed = context.enter_relaxed()?;
        context.driver().open_pool_to(far.device().index(), context.index());
        context.driver().has_access(far.address())
    };
    if has_access {
        // SAFETY: both ranges are kept, and lie on different GPUs.
        return unsafe { work.memcpy(src.address(), dst.address(), nbytes) };
    }
    if !work.is_captured() {
        let [src, dst] = [src, dst].map(|view| (view.device().index(), view.address()));
        // SAFETY: both ranges are kept.
        return unsafe { context.driver().memcpy_peer(work.stream().raw(), src, dst, nbytes) };
    }
    let helper = Helper::beside(work, far)?;
    let staging = scratch::take(work, Purpose::Pinned, nbytes.min(PIECE_BYTES))?.address();
    for offset in (0..nbytes).step_by(PIECE_BYTES) {
        let (from, to) = (src.address() + offset, dst.address() + offset);
        let length = PIECE_BYTES.min(nbytes - offset);
        // SAFETY: the arrays and the staging are kept, and `work` waits for all that `helper` does.
        let copy = |work: &Enqueue, from, to| unsafe { work.memcpy(from, to, length) };
        if inward {
            helper.run(work, |beside| copy(beside, from, staging))?;
            copy(work, staging, to)?;
        } else {
            copy(work, from, staging)?;
            helper.run(work, |beside| copy(beside, staging, to))?;
        }
    }
    Ok(())
}
