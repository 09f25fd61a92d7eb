//! Transfers on a GPU's stream. All of them are asynchronous and can be captured.
//!
//! [`route`] handles lists, selections and conversions. One plain copy goes as follows.
//!
//! | Arrays | Way |
//! |---|---|
//! | both in this GPU | a plain copy or a kernel; through a temporary if they overlap |
//! | both in the host | the CPU's kernels, in stream order |
//! | one pinned | piece by piece, a plain copy across the bus and a kernel in the GPU |
//! | one pageable | the same through pinned staging, which the CPU packs meanwhile |
//! | one in another GPU | as pinned, or from that GPU if only it can close its array's gaps |

mod crossing;
mod kernels;
mod pageable;
mod peer;
mod route;
mod scratch;
mod status;

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use hostline_layout::cpu;

use super::{Context, Enqueue, GpuStream};
use crate::backend::cpu::copy_on_host;
use crate::failure::{Divert, Failure};
use crate::transfer::Pair;
use crate::{Backed, Transfer, View};
use crossing::Crossing;
use route::Router;
pub(crate) use status::{collect_failures, has_status_words};

/// Is called with an error that work meets when it runs. It must not block.
type OnFailure = Arc<dyn Fn(anyhow::Error) + Send + Sync>;

impl Enqueue<'_> {
    pub(crate) fn transfer(
        &mut self,
        transfer: &Backed<Transfer>,
        divert: Option<&Divert>,
    ) -> Result<()> {
        if let [pair] = transfer.pairs()
            && pair.is_plain()
            && !transfer.is_on_host()
        {
            return copy(self, &pair.src.view, &pair.dst.view);
        }
        let mut kept = HashSet::new();
        transfer
            .views()
            .filter(|view| kept.insert(view.buffer().id()))
            .try_for_each(|view| self.keep(view))?;
        let (heading, submission, divert) =
            (transfer.heading(), self.submission(), divert.cloned());
        let tell = move |error| {
            Failure::of_transfer(heading.clone(), error, submission.clone()).tell(divert.as_ref())
        };
        let (status, on_failure) = match transfer.can_fail() {
            true => status::watch(self, Arc::new(tell))?,
            false => (0, Arc::new(tell) as OnFailure),
        };
        Router::new(&on_failure, status).queue(self, transfer.pairs(), None)
    }
}

/// Queues pairs for a caller that keeps their arrays alive, and checks their indices and counts
/// itself. A kernel that finds a bad one writes the word at `status`, and no failure is reported.
pub(super) fn queue_unchecked(work: &mut Enqueue, pairs: &[Pair], condition: &View) -> Result<()> {
    Router::new(&(Arc::new(drop) as OnFailure), 0).queue(work, pairs, Some(condition))
}

/// Returns a view that this GPU's kernels can read: `view` itself, or a copy of it that is made at
/// this point of the stream. `work` keeps either one alive.
pub(super) fn within_reach(work: &mut Enqueue, view: &View) -> Result<View> {
    if is_in_reach(work, view) {
        return work.keep(view).map(|()| view.clone());
    }
    let memory = work.context().staging(view.nbytes(), false)?;
    let near = View::new(memory, 0, view.layout().to_dense(), view.dtype())?;
    copy(work, view, &near).map(|()| near)
}

pub(super) fn is_in_reach(work: &Enqueue, view: &View) -> bool {
    is_local(work, view) || (view.is_host() && !view.buffer().is_pageable())
}

/// Queues a checked copy of at least one element.
pub(super) fn copy(work: &mut Enqueue, src: &View, dst: &View) -> Result<()> {
    work.keep(dst)?;
    if let Some(bytes) = src.constant_bytes().filter(|_| is_local(work, dst)) {
        return copy_constant(work, src, bytes, dst);
    }
    work.keep(src)?;
    if src.is_host() && dst.is_host() {
        cpu::settings()?;
        let (src, dst) = (src.clone(), dst.clone());
        return work.on_host(move || copy_on_host(&src, &dst, None));
    }
    match (is_local(work, src), is_local(work, dst)) {
        (true, true) if kernels::overlap(src, dst) => {
            kernels::queue(work, &[Pair::plain(src, dst)], None, 0)
        }
        (true, true) => kernels::copy(work, src, dst),
        (false, true) => Crossing { far: src, near: dst, inward: true }.queue(work),
        (true, false) => Crossing { far: dst, near: src, inward: false }.queue(work),
        (false, false) => {
            let helper = Helper::beside(work, if dst.is_host() { src } else { dst })?;
            helper.run(work, |work| copy(work, src, dst))
        }
    }
}

/// Copies from a constant, such as the value of a fill. The constant is put in pinned memory now,
/// so that the stream need not wait for the host later.
fn copy_constant(work: &mut Enqueue, src: &View, bytes: &[u8], dst: &View) -> Result<()> {
    let span = dst.layout().span();
    if span.len() == dst.nbytes() && bytes.iter().all(|&byte| byte == bytes[0]) {
        let start = dst.address().wrapping_add_signed(span.start);
        // SAFETY: the destination fills its span, and is kept.
        return unsafe { work.memset(start, bytes[0], span.len()) };
    }
    let pinned =
        View::new(scratch::pin(work, bytes)?, src.offset(), src.layout().clone(), src.dtype())?;
    copy(work, &pinned, dst)
}

fn is_local(work: &Enqueue, view: &View) -> bool {
    !view.is_host() && view.device().index() == work.context().index()
}

/// A stream of another GPU, which does a part of a transfer there. [`Helper::run`] orders that part
/// with the main stream.
struct Helper(Arc<GpuStream>);

impl Helper {
    fn beside(work: &Enqueue, view: &View) -> Result<Helper> {
        let stream = Arc::new(GpuStream::create(Context::open(view.device().index())?)?);
        if work.is_captured() {
            work.tie_to_graph(Box::new(stream.clone()))?;
        }
        Ok(Helper(stream))
    }

    fn run(&self, work: &Enqueue, body: impl FnOnce(&mut Enqueue) -> Result<()>) -> Result<()> {
        self.0.enqueue()?.wait_for_stream(work.stream())?;
        let queued = self.0.enqueue().and_then(|mut work| body(&mut work));
        // A capture can end only once the helper has joined it again, also after a failure.
        work.wait_for_stream(&self.0).and(queued)
    }
}
