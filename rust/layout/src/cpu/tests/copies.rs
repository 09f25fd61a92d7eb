//! Plain copies, by every kernel.

use std::{slice, thread};

use fastrand::Rng;

use super::{
    ARENA_BYTES, Fuzzing, Guarded, available_sets, random_layout, random_policy, random_shape,
};
use crate::cpu::job::Job;
use crate::cpu::kernels::Kernel;
use crate::cpu::plan::{BlockWork, SCRATCH_BYTES};
use crate::cpu::{HostMemory, Interrupt, copy};
use crate::{Array, Layout, Pair};

/// Calls `visit` with the index of every element's first byte, in both arrays.
fn each_element(
    layouts: [&Layout; 2],
    axis: usize,
    at: [usize; 2],
    visit: &mut impl FnMut(usize, usize),
) {
    let Some(&extent) = layouts[0].shape().get(axis) else { return visit(at[0], at[1]) };
    for index in 0..extent as isize {
        let moved =
            |side: usize| at[side].wrapping_add_signed(index * layouts[side].strides()[axis]);
        each_element(layouts, axis + 1, [moved(0), moved(1)], visit);
    }
}

fn copy_naively(src: &[u8], dst: &mut [u8], layouts: [&Layout; 2], at: [usize; 2]) {
    let size = layouts[0].itemsize();
    each_element(layouts, 0, at, &mut |from, to| {
        dst[to..][..size].copy_from_slice(&src[from..][..size])
    });
}

struct Checker {
    rng: Rng,
    src: Guarded,
    dst: Guarded,
    scratch: Guarded,
    /// Copies checked, by items, by shuffles and by tiles: direct, staged, and streamed directly.
    counts: [[usize; 3]; 3],
}

impl Checker {
    fn new(seed: u64) -> Checker {
        let [mut src, dst, scratch] = [ARENA_BYTES, ARENA_BYTES, SCRATCH_BYTES].map(Guarded::new);
        let mut rng = Rng::with_seed(seed);
        rng.fill(src.bytes());
        Checker { rng, src, dst, scratch, counts: Default::default() }
    }

    /// Copies with every instruction set under random policies, and checks the gaps and the bytes
    /// around the destination too.
    fn check(&mut self, from: &Layout, to: &Layout) {
        let rng = &mut self.rng;
        let (src_at, dst_at) = (self.src.place(from, rng), self.dst.place(to, rng));
        let lowest = dst_at.wrapping_add_signed(to.span().start);
        let around = lowest.saturating_sub(128)..(lowest + to.span().len() + 128).min(ARENA_BYTES);
        let mut expected = vec![0xa5; around.len()];
        copy_naively(self.src.bytes(), &mut expected, [from, to], [src_at, dst_at - around.start]);

        for set in available_sets().flat_map(|set| [set; 3]) {
            let mut policy = random_policy(rng, set);
            policy.misalignment = [src_at % 64, dst_at % 64];
            let src = Array { address: self.src.start.wrapping_add(src_at), layout: from }.into();
            let dst = Array { address: self.dst.start.wrapping_add(dst_at), layout: to }.into();
            let mut job = Job::default();
            // SAFETY: both layouts were placed within their own arenas.
            unsafe {
                job.prepare(
                    &[Pair { src, dst, convert: None }],
                    |_| policy,
                    &mut Interrupt::new(&|| Ok(())),
                )
                .unwrap()
            };
            let task = &job.phases().next().unwrap()[0];
            let plan = &task.plan;
            let BlockWork::Move(kernel) = &plan.work else { unreachable!("this is a copy") };
            let counts = &mut self.counts[match kernel {
                Kernel::Items(_) => 0,
                Kernel::Shuffle(_) => 1,
                Kernel::Tiles(_) => 2,
            }];
            counts[if kernel.streams() { 2 } else { plan.flush.is_some().into() }] += 1;
            self.dst.bytes()[around.clone()].fill(0xa5);
            let cut = rng.usize(0..task.panels());
            for panels in [cut..task.panels(), 0..cut] {
                // SAFETY: as above.
                unsafe { (set.run_blocks)(task, panels, self.scratch.start) };
            }
            let is_right = self.dst.bytes()[around.clone()] == expected;
            assert!(is_right, "{}: {from:?} at {src_at} to {to:?} at {dst_at}: {plan:?}", set.name);
        }
    }

    fn check_random(&mut self, most_bytes: usize) {
        let (shape, itemsize) = random_shape(&mut self.rng, most_bytes);
        let from = random_layout(&mut self.rng, &shape, itemsize, true);
        let to = random_layout(&mut self.rng, &shape, itemsize, false);
        if from.span().len().max(to.span().len()) + 128 < ARENA_BYTES {
            self.check(&from, &to);
        }
    }
}

fn transposed_pair(shape: &[usize], itemsize: usize) -> (Layout, Layout) {
    let from = Layout::dense(shape, itemsize).unwrap().transposed(None).unwrap();
    let to = from.to_dense();
    (from, to)
}

#[test]
fn matrices_are_right_around_every_tile_edge() {
    let mut checker = Checker::new(1);
    let extents = [2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129];
    for itemsize in [1, 2, 3, 4, 6, 8, 12, 16] {
        for shape in extents.iter().flat_map(|&rows| extents.map(|columns| [rows, columns])) {
            let (from, to) = transposed_pair(&shape, itemsize);
            checker.check(&from, &to);
        }
    }
}

#[test]
fn fuzz() {
    let fuzzing = Fuzzing::new();
    let mut checker = Checker::new(fuzzing.seed);
    for case in fuzzing.cases(4000) {
        checker.check_random(if case % 50 == 0 { 1 << 20 } else { 1 << 15 });
    }
    println!("copies by items, by shuffles, by tiles: {:?}", checker.counts);
    assert!(checker.counts.iter().all(|&[direct, staged, _]| direct.min(staged) > 300));
}

/// Only such layouts have their blocks shifted onto cache lines, or streamed with no stage.
#[test]
fn rows_of_whole_lines_are_right_at_every_alignment() {
    let mut checker = Checker::new(6);
    for itemsize in [1, 2, 4, 8, 16] {
        for lines in [[2, 40], [40, 2], [24, 24], [1, 130]] {
            let shape = lines.map(|lines| (lines * 64 / itemsize).min(1024));
            let (from, to) = transposed_pair(&shape, itemsize);
            (0..6).for_each(|_| checker.check(&from, &to));
        }
        for shape in [[2, 8192], [4096, 3]] {
            let (from, to) = transposed_pair(&shape, itemsize);
            (0..12).for_each(|_| checker.check(&from, &to));
        }
    }
    if available_sets().any(|set| set.window == 64) {
        assert!(checker.counts[1..].iter().all(|&[.., streamed]| streamed > 0));
    }
}

#[test]
fn overlap_is_a_copy_through_a_temporary() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..2000 {
        let (shape, itemsize) = random_shape(&mut rng, 2000);
        let layouts = [true, false].map(|source| random_layout(&mut rng, &shape, itemsize, source));
        let at = layouts.each_ref().map(|side| side.span().start.unsigned_abs() + rng.usize(0..9));
        let mut memory = vec![0; layouts[0].span().len().max(layouts[1].span().len()) + 8];
        rng.fill(&mut memory);
        let mut expected = memory.clone();
        copy_naively(&memory, &mut expected, layouts.each_ref(), at);
        let start = memory.as_mut_ptr();
        // SAFETY: both layouts lie within `memory`.
        unsafe { copy(start.add(at[0]), &layouts[0], start.add(at[1]), &layouts[1], 1).unwrap() };
        assert!(memory == expected, "{layouts:?} at {at:?}");
    }
}

#[test]
fn callers_share_the_helper_threads() {
    let transpose_repeatedly = |shape: [usize; 2]| {
        let (from, to) = transposed_pair(&shape, 8);
        let mut src = vec![0; to.nbytes()];
        Rng::with_seed(4).fill(&mut src);
        let mut expected = vec![0; to.nbytes()];
        copy_naively(&src, &mut expected, [&from, &to], [0, 0]);
        for _ in 0..10 {
            let mut dst = vec![0; to.nbytes()];
            // SAFETY: each vector holds its dense layout.
            unsafe { copy(src.as_ptr(), &from, dst.as_mut_ptr(), &to, usize::MAX).unwrap() };
            assert!(dst == expected);
        }
    };
    thread::scope(|scope| {
        for shape in [[501, 603], [3, 100_001], [1201, 1003]] {
            scope.spawn(move || transpose_repeatedly(shape));
        }
    });
}

#[test]
fn offsets_may_pass_32_bits() {
    // Only the pages of the 70 rows are ever touched.
    let from = Layout::new(&[100, 70], &[1, 1 << 26], 1).unwrap();
    let mut sparse = Guarded::new(70 << 26);
    let dense = from.to_dense();
    let (there, back) =
        (HostMemory::new(7000, false).unwrap(), HostMemory::new(7000, true).unwrap());
    // SAFETY: each block of memory holds the layout that it is used with.
    unsafe {
        let values = slice::from_raw_parts_mut(there.as_ptr(), 7000);
        Rng::with_seed(5).fill(values);
        copy(values.as_ptr(), &dense, sparse.start, &from, 1).unwrap();
        assert_eq!(sparse.bytes()[(69 << 26) + 99], values[6999]);
        copy(sparse.start, &from, back.as_ptr(), &dense, 1).unwrap();
        assert_eq!(slice::from_raw_parts(back.as_ptr(), 7000), values);
    }
}
