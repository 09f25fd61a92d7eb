//! Remembers the plans of recent copies.

use std::sync::{Arc, Mutex};

use crate::Layout;

const SETS: usize = 256;
const WAYS: usize = 4;

struct Entry<P> {
    hash: u64,
    from: Layout,
    to: Layout,
    variant: Box<[u64]>,
    plan: Arc<P>,
}

/// Holds at most 1,024 plans, and forgets the least recently used of those that hash alike.
///
/// Any thread may use it, and none ever waits: one that finds its set locked plans for itself. So
/// a set that was locked during a `fork` costs the child some planning, and cannot hang it.
pub struct PlanCache<P> {
    /// Each set has its most recently used entry first.
    sets: [Mutex<Vec<Entry<P>>>; SETS],
}

impl<P> PlanCache<P> {
    pub const fn new() -> Self {
        PlanCache { sets: [const { Mutex::new(Vec::new()) }; SETS] }
    }

    /// The plan for a copy between two layouts of one shape. `variant` holds
    /// whatever else the plan depends on, such as the alignment of the addresses.
    #[inline]
    pub fn get(
        &self,
        from: &Layout,
        to: &Layout,
        variant: u64,
        plan: impl FnOnce() -> P,
    ) -> Arc<P> {
        self.get_by(from, to, &[variant], plan)
    }

    /// As [`PlanCache::get`], for a variant of several words.
    #[inline]
    pub fn get_by(
        &self,
        from: &Layout,
        to: &Layout,
        variant: &[u64],
        plan: impl FnOnce() -> P,
    ) -> Arc<P> {
        let hash = hash(from, to, variant);
        let set = &self.sets[(hash >> 32) as usize % SETS];
        if let Ok(mut entries) = set.try_lock() {
            let found = entries.iter().position(|entry| {
                (entry.hash, &*entry.variant) == (hash, variant)
                    && entry.from == *from
                    && entry.to == *to
            });
            if let Some(way) = found {
                entries[..=way].rotate_right(1);
                return entries[0].plan.clone();
            }
        }
        let plan = Arc::new(plan());
        if let Ok(mut entries) = set.try_lock() {
            let (from, to, plan) = (from.clone(), to.clone(), plan.clone());
            entries.truncate(WAYS - 1);
            entries.insert(0, Entry { hash, from, to, variant: variant.into(), plan });
        }
        plan
    }
}

impl<P> Default for PlanCache<P> {
    fn default() -> Self {
        Self::new()
    }
}

#[inline]
fn hash(from: &Layout, to: &Layout, variant: &[u64]) -> u64 {
    let mix = |hash: u64, word: u64| (hash.rotate_left(29) ^ word).wrapping_mul(0x9e3779b97f4a7c15);
    let axes = to.shape().iter().zip(from.strides()).zip(to.strides());
    axes.fold(
        variant.iter().copied().fold(to.itemsize() as u64, mix),
        |hash, ((&extent, &src), &dst)| mix(mix(mix(hash, extent as u64), src as u64), dst as u64),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(extent: usize) -> Layout {
        Layout::dense(&[extent], 1).unwrap()
    }

    #[test]
    fn a_plan_is_made_once_for_each_variant() {
        let cache = PlanCache::new();
        assert_eq!(*cache.get(&line(3), &line(3), 0, || 1), 1);
        assert_eq!(*cache.get(&line(3), &line(3), 1, || 2), 2);
        assert_eq!(*cache.get(&line(3), &line(3), 0, || 3), 1);
    }

    #[test]
    fn threads_get_their_own_plans_and_old_ones_are_dropped() {
        let (cache, alive) = (PlanCache::new(), Arc::new(()));
        let use_many = || {
            for extent in 1..10_000 {
                let plan = cache.get(&line(extent), &line(extent), 0, || (extent, alive.clone()));
                assert_eq!(plan.0, extent);
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(use_many))));
        assert_eq!(Arc::strong_count(&alive) - 1, SETS * WAYS);
    }

    #[test]
    fn a_set_that_stays_locked_blocks_nobody() {
        let cache = PlanCache::new();
        let _held: Vec<_> = cache.sets.iter().map(Mutex::lock).collect();
        assert_eq!(*cache.get(&line(3), &line(3), 0, || 7), 7);
    }
}
