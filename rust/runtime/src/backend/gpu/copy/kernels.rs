//! Launching kernels for pairs whose arrays they can reach: this GPU's memory, and pinned memory.

use anyhow::Result;
use hostline_layout::gpu::{self, Launch, Options};
use hostline_layout::may_share_bytes;
use smallvec::SmallVec;

use super::scratch::{self, ALIGNMENT, Purpose};
use crate::backend::gpu::Enqueue;
use crate::transfer::{Operand, Pair, typed};
use crate::{Layout, View};

/// Queues pairs of which none writes what another reads or writes. `work` must keep all their
/// arrays alive, and they must meet the conditions of [`gpu::queue_pairs`]. `status` is the address
/// of the word in which kernels report a bad index.
pub(super) fn queue(
    work: &mut Enqueue,
    pairs: &[Pair],
    condition: Option<&View>,
    status: usize,
) -> Result<()> {
    let options = Options { condition: condition.map(typed), status, crosses_bus: false };
    if !pairs.iter().any(needs_temporary) {
        return launch(work, pairs, options);
    }
    let room = |pair: &Pair| pair.dst.nbytes().next_multiple_of(ALIGNMENT);
    let pairs = || pairs.iter().filter(|pair| !changes_nothing(pair));
    let nbytes = pairs().filter(|it| needs_temporary(it)).map(room).fold(0, usize::saturating_add);
    let memory = (nbytes > 0).then(|| scratch::take(work, Purpose::Overlap, nbytes)).transpose()?;
    let (mut steps, mut offset) = (<[Vec<Pair>; 3]>::default(), 0);
    for pair @ Pair { src, dst, convert } in pairs() {
        let Some(memory) = memory.as_ref().filter(|_| needs_temporary(pair)) else {
            steps[2].push(pair.clone());
            continue;
        };
        let layout = Layout::dense(&dst.shape(), dst.dtype().size())?;
        let temporary = View::new(memory.clone(), offset, layout, dst.dtype())?;
        offset += room(pair);
        let (gathered, scattered): (Operand, Operand) = match axes_differ(pair) {
            false => (dst.counterpart(temporary.clone()), src.counterpart(temporary)),
            true => (temporary.clone().into(), temporary.into()),
        };
        if axes_differ(pair) && src.read_count().is_some() {
            // What lies past the source's count is scattered too, so it has to be what was there.
            steps[0].push(Pair { src: dst.clone(), dst: gathered.clone(), convert: None });
        }
        steps[1].push(Pair { src: src.clone(), dst: gathered, convert: convert.clone() });
        steps[2].push(Pair { src: scattered, dst: dst.clone(), convert: None });
    }
    steps.iter().try_for_each(|pairs| launch(work, pairs, options))
}

/// Queues one copy between views that are kept alive and share no byte. Unless both are dense, each
/// must lie on this GPU or in pinned memory.
pub(super) fn copy(work: &mut Enqueue, src: &View, dst: &View) -> Result<()> {
    if src.layout().is_dense() && dst.layout().is_dense() {
        // SAFETY: both views are dense and are kept.
        return unsafe { work.memcpy(src.address(), dst.address(), dst.nbytes()) };
    }
    let (crosses_bus, [src, dst]) =
        (src.is_host() || dst.is_host(), [src, dst].map(|it| typed(it).array.into()));
    let options = Options { crosses_bus, ..Options::default() };
    gpu::queue_pairs(
        &[hostline_layout::Pair { src, dst, convert: None }],
        &options,
        &mut Launcher(work),
    )
}

pub(super) fn overlap(a: &View, b: &View) -> bool {
    may_share_bytes(a.address(), a.layout(), b.address(), b.layout())
}

/// Whether the two sides select along different axes. A kernel has only one loop over slices, so
/// such a pair goes through a temporary.
fn axes_differ(Pair { src, dst, .. }: &Pair) -> bool {
    src.selection.as_ref().zip(dst.selection.as_ref()).is_some_and(|(a, b)| a.axis != b.axis)
}

fn needs_temporary(pair: &Pair) -> bool {
    axes_differ(pair) || overlap(&pair.src.view, &pair.dst.view)
}

fn changes_nothing(pair: &Pair) -> bool {
    let (src, dst) = (&pair.src.view, &pair.dst.view);
    pair.is_plain() && src.address() == dst.address() && src.layout() == dst.layout()
}

/// Launches kernels for the pairs. Those that cross the bus get launches of their own, with few
/// blocks.
fn launch(work: &mut Enqueue, pairs: &[Pair], options: Options) -> Result<()> {
    [false, true].into_iter().try_for_each(|crosses_bus| {
        let crosses = |pair: &Pair| pair.src.view.is_host() || pair.dst.view.is_host();
        let pairs = pairs.iter().filter(|pair| crosses(pair) == crosses_bus).map(Pair::borrowed);
        let pairs = SmallVec::<[_; 1]>::from_iter(pairs);
        gpu::queue_pairs(&pairs, &Options { crosses_bus, ..options }, &mut Launcher(work))
    })
}

/// Queues what the planner asks for. Use it only for pairs that are kept alive, and that meet the
/// conditions of [`gpu::queue_pairs`].
struct Launcher<'a, 'b>(&'a mut Enqueue<'b>);

impl gpu::Queue for Launcher<'_, '_> {
    fn copy_bytes(&mut self, src: usize, dst: usize, nbytes: usize) -> Result<()> {
        // SAFETY: the ranges lie in one pair's arrays, which are kept and apart.
        unsafe { self.0.memcpy(src, dst, nbytes) }
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<usize> {
        let pinned = scratch::pin(self.0, bytes)?;
        let table = scratch::take(self.0, Purpose::Table, bytes.len())?;
        self.copy_bytes(pinned.address(), table.address(), bytes.len()).map(|()| table.address())
    }

    fn launch(&mut self, Launch { kernel, blocks, argument, .. }: Launch) -> Result<()> {
        let kernel = self.0.context().kernel(kernel)?;
        // SAFETY: the planner pairs each kernel with its argument, which stays inside the arrays.
        unsafe { self.0.launch(kernel, [blocks, 1, 1], [gpu::THREADS, 1, 1], argument) }
    }
}
