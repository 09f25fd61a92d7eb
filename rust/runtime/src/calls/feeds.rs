//! Which fed values each replay of a call gets.
//!
//! | The replay comes from | It gets |
//! |---|---|
//! | A command buffer on a stream that has a feed of its own | That stream's last feed |
//! | A command buffer on any other stream | The last feed before it was queued |
//! | A queue, or a framework's graph | The last feed that any stream has reached when it runs |
//!
//! A feed that names no stream replaces every stream's own. hostline is not told when or where a
//! framework replays its graph, and a queue runs its work in no order of submission. So for those
//! two, a feed takes its place in a stream.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Values;
use crate::Stream;
use crate::backend::gpu::GpuStream;
use crate::threads::streams::StreamState;

#[derive(Default)]
pub(super) struct Feeds {
    /// The last feed that a stream has reached.
    pub reached: Option<Values>,
    /// The last feed that the program has made, for a call in a command buffer.
    latest: Option<Values>,
    /// By the ids of the streams.
    own: BTreeMap<u64, OwnFeed>,
    /// The size of `own` at which the streams that are gone are next removed from it.
    prune_at: usize,
    /// The values of runs that are queued on streams and have not begun, by the runs' indices.
    promised: BTreeMap<u64, Values>,
}

struct OwnFeed {
    values: Values,
    /// This keeps the stream's id the same while no wrapper of a foreign stream exists.
    stream: Arc<StreamState>,
    is_foreign: bool,
}

impl Feeds {
    /// Notes a feed of a recorded call: for `stream`, or with none for every stream.
    pub fn add(&mut self, values: Values, stream: Option<&Stream>) {
        match stream {
            None => self.own.clear(),
            Some(stream) => {
                if self.own.len() >= self.prune_at {
                    self.own.retain(|_, it| it.is_foreign || Arc::strong_count(&it.stream) > 1);
                    self.prune_at = 2 * self.own.len() + 2;
                }
                let is_foreign = stream.gpu().is_some_and(GpuStream::is_foreign);
                let (values, stream) = (values.clone(), stream.state().clone());
                self.own.insert(stream.id, OwnFeed { values, stream, is_foreign });
            }
        }
        self.latest = Some(values);
    }

    /// Decides the values of the run `index`, which is being queued on `stream`.
    pub fn promise(&mut self, index: u64, stream: &StreamState) {
        let values = self.own.get(&stream.id).map(|own| &own.values).or(self.latest.as_ref());
        self.promised.extend(values.map(|values| (index, values.clone())));
    }

    /// The values that were promised to a run that is beginning. If runs begin `in_order`, as a GPU's
    /// do, then earlier ones that have not begun were skipped.
    pub fn take(&mut self, index: u64, in_order: bool) -> Option<Values> {
        while let Some(skipped) =
            self.promised.first_entry().filter(|it| in_order && *it.key() < index)
        {
            skipped.remove();
        }
        self.promised.remove(&index)
    }
}
