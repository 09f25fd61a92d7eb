//! Gathers and scatters of pages, at every alignment, between guard pages.

use fastrand::Rng;

use super::{Guarded, available_sets};
use crate::cpu::Interrupt;
use crate::cpu::job::Job;
use crate::cpu::plan::Policy;
use crate::{Array, DType, Layout, Pair, Selection, Side, Typed};

const POOL_PAGES: usize = 12;
const ARENA: usize = 64 << 10;

#[test]
fn pages_arrive_whole_and_nothing_beside_them_changes() {
    let mut rng = Rng::with_seed(0);
    let (source, destination) = (Guarded::new(ARENA), Guarded::new(ARENA));
    let int64 = DType::parse("int64").unwrap();
    for set in available_sets().flat_map(|set| [set; 500]) {
        let (size, count) = (rng.usize(64..1200), rng.usize(1..=POOL_PAGES));
        let pool = Layout::dense(&[POOL_PAGES, size], 1).unwrap();
        let index_layout = Layout::dense(&[count], 8).unwrap();
        // Pages that are in order meet in the destination, and shuffled ones mostly do not.
        let mut indices = [(); 2].map(|()| Vec::from_iter(0..POOL_PAGES as i64));
        for index in &mut indices {
            if rng.bool() {
                rng.shuffle(index);
            }
        }
        // The source touches a guard page, so that a read beyond it crashes.
        let from = if rng.bool() { 0 } else { ARENA - pool.nbytes() };
        let to = rng.usize(0..128);
        // SAFETY: both arenas have this many bytes, and the slices are not used during the copy.
        let bytes = |arena: &Guarded| unsafe { std::slice::from_raw_parts_mut(arena.start, ARENA) };
        rng.fill(&mut bytes(&source)[from..][..pool.nbytes()]);
        let mut expected = bytes(&destination).to_vec();
        for (&taken, &put) in indices[0].iter().zip(&indices[1]).take(count) {
            let page = &bytes(&source)[from + taken as usize * size..][..size];
            expected[to + put as usize * size..][..size].copy_from_slice(page);
        }

        let side = |address, index: &[i64]| {
            let array = Array { address: index.as_ptr().cast_mut().cast(), layout: &index_layout };
            let index = Some(Typed { array, dtype: int64 });
            let selection = Some(Selection { axis: 0, limit: count, index, count: None });
            Side { array: Array { address, layout: &pool }, selection }
        };
        let src = side(source.start.wrapping_add(from), &indices[0]);
        let dst = side(destination.start.wrapping_add(to), &indices[1]);
        let policy = Policy { streams: rng.bool(), ..Policy::new(set, 0) };
        let (mut job, mut interrupt) = (Job::default(), Interrupt::new(&|| Ok(())));
        // SAFETY: the arenas and the indices outlive the job.
        unsafe { job.prepare(&[Pair { src, dst, convert: None }], |_| policy, &mut interrupt) }
            .unwrap();
        assert!(job.phases().flatten().all(|task| task.page_bytes == Some(size)));
        job.run(1, &mut interrupt).unwrap();
        assert!(*bytes(&destination) == expected, "{count} pages of {size} with {}", set.name);
    }
}
