//! What a whole job does about bad indices, interruption, `fork` and a lack of memory.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::thread;

use anyhow::Result;

use super::Guarded;
use crate::cpu::copy_pairs;
use crate::error::Kind;
use crate::{Array, Count, DType, Layout, Pair, Selection, Side, Typed};

const ROWS: usize = 16;

/// Copies between rows of 4 KiB, with `index` and one of `counts` on each side.
fn copy_rows(memory: [&Guarded; 2], index: &[AtomicI64], counts: [&AtomicI64; 2]) -> Result<()> {
    let [rows, indices, one] =
        [&[ROWS, 512][..], &[index.len()], &[]].map(|shape| Layout::dense(shape, 8).unwrap());
    let dtype = DType::parse("int64")?;
    let integers = |first: *const AtomicI64, layout| Typed {
        array: Array { address: first.cast_mut().cast(), layout },
        dtype,
    };
    let [src, dst] = [0, 1].map(|side| Side {
        array: Array { address: memory[side].start, layout: &rows },
        selection: Some(Selection {
            axis: 0,
            limit: index.len(),
            index: Some(integers(index.as_ptr(), &indices)),
            count: Some(Count::Read(integers(counts[side], &one))),
        }),
    });
    // SAFETY: every array is as its layout says.
    unsafe { copy_pairs(&[Pair { src, dst, convert: None }], usize::MAX, &|| Ok(())) }
}

#[test]
fn a_bad_index_or_count_writes_nothing() {
    let [mut src, mut dst] = [ROWS << 12; 2].map(Guarded::new);
    src.bytes().fill(1);
    for (index, counts, kind) in [
        ([0, 16], [2, 2], Kind::Index),
        ([0, -1], [2, 2], Kind::Index),
        ([0, 1 << 32], [2, 2], Kind::Index),
        ([0, 1], [3, 3], Kind::Index),
        ([0, 1], [-1, -1], Kind::Index),
        ([0, 1], [1, 2], Kind::Value),
    ] {
        let [index, counts] = [index, counts].map(|values| values.map(AtomicI64::new));
        assert_eq!(
            Kind::of(&copy_rows([&src, &dst], &index, counts.each_ref()).unwrap_err()),
            kind
        );
        assert!(!dst.bytes().contains(&1));
    }
    // What lies past the count is not an index.
    copy_rows([&src, &dst], &[15, -1].map(AtomicI64::new), [&AtomicI64::new(1); 2]).unwrap();
    assert_eq!(dst.bytes().iter().position(|&byte| byte == 1), Some(15 << 12));
}

#[test]
fn indices_that_change_meanwhile_stay_in_bounds() {
    let [src, dst] = [ROWS << 12; 2].map(Guarded::new);
    let (words, is_done) = ([0, 1, 2, 3].map(AtomicI64::new), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                words[fastrand::usize(0..4)]
                    .store([3, 3, 3, 16, -1][fastrand::usize(0..5)], Relaxed);
            }
        });
        let mut outcomes = [0; 2];
        while outcomes.iter().any(|&count| count < 500) {
            outcomes[usize::from(copy_rows([&src, &dst], &words[..3], [&words[3]; 2]).is_ok())] +=
                1;
        }
        is_done.store(true, Relaxed);
    });
}

/// Copies `src`, a square of bytes, to each of `layers` squares in `dst` that are `stride` apart.
fn transpose_to_layers(
    memory: [&Guarded; 2],
    layers: usize,
    stride: isize,
    check: &dyn Fn() -> Result<()>,
) -> Result<()> {
    let shape = [layers, 1024, 1024];
    let (from, to) =
        (Layout::new(&shape, &[0, 1, 1024], 1)?, Layout::new(&shape, &[stride, 1024, 1], 1)?);
    let src = Array { address: memory[0].start, layout: &from }.into();
    let dst = Array { address: memory[1].start, layout: &to }.into();
    // SAFETY: every array is as its layout says. Layers that coincide get the same values.
    unsafe { copy_pairs(&[Pair { src, dst, convert: None }], usize::MAX, check) }
}

#[test]
fn the_check_ends_a_long_copy() {
    let ([src, dst], asked) = ([1 << 20; 2].map(Guarded::new), Cell::new(0));
    let check = || {
        if asked.replace(asked.get() + 1) < 2 {
            Ok(())
        } else {
            Err(Kind::Interrupted.error("stop"))
        }
    };
    let to = Layout::dense(&[1024, 1024], 1).unwrap();
    let (from, count) = (to.transposed(None).unwrap(), 1 << 17);
    let src = Array { address: src.start, layout: &from }.into();
    let dst = Array { address: dst.start, layout: &to }.into();
    // SAFETY: every array is as its layout says, and all pairs write the same values.
    let error =
        unsafe { copy_pairs(&vec![Pair { src, dst, convert: None }; count], usize::MAX, &check) };
    assert_eq!((Kind::of(&error.unwrap_err()), asked.get()), (Kind::Interrupted, 3));
}

#[test]
fn the_check_is_asked_while_a_long_index_is_read() {
    let [src, mut dst] = [1 << 12, 1 << 27].map(Guarded::new);
    let (limit, zero) = (dst.len, AtomicI64::new(0));
    let (one, all) = (Layout::dense(&[1], 1).unwrap(), Layout::dense(&[limit], 1).unwrap());
    let zeros = Layout::new(&[limit], &[0], 8).unwrap();
    let array = Array { address: zero.as_ptr().cast(), layout: &zeros };
    let index = Some(Typed { array, dtype: DType::parse("int64").unwrap() });
    // SAFETY: the mapping is open.
    unsafe { src.start.write(1) };
    let pair = Pair {
        src: Side {
            array: Array { address: src.start, layout: &one },
            selection: Some(Selection { axis: 0, limit, index, count: None }),
        },
        dst: Array { address: dst.start, layout: &all }.into(),
        convert: None,
    };
    // SAFETY: every array is as its layout says.
    let error = unsafe { copy_pairs(&[pair], 1, &|| Err(Kind::Interrupted.error("stop"))) };
    assert_eq!((Kind::of(&error.unwrap_err()), dst.bytes()[0]), (Kind::Interrupted, 0));
}

#[test]
fn a_temporary_that_cannot_be_had_is_a_memory_error() {
    let memory = Guarded::new(1 << 20);
    let error = transpose_to_layers([&memory; 2], 1 << 40, 1 << 20, &|| Ok(())).unwrap_err();
    assert_eq!(Kind::of(&error), Kind::Memory);
}

#[test]
fn a_child_that_is_forked_during_a_copy_finishes_it() {
    let [mut src, mut dst] = [1 << 20, 1 << 31].map(Guarded::new);
    src.bytes().fill(1);
    let child = Cell::new(None);
    let fork_once = || {
        // SAFETY: the child only copies, and then exits.
        child.set(child.get().or_else(|| Some(unsafe { libc::fork() })));
        Ok(())
    };
    let mut layers = 16;
    while child.get().is_none() {
        layers *= 2;
        assert!(layers << 20 <= dst.len, "no copy was long enough to be checked");
        // SAFETY: the range is the mapping's. Faulting its pages in again makes the copy slow.
        unsafe { libc::madvise(dst.start.cast(), dst.len, libc::MADV_DONTNEED) };
        transpose_to_layers([&src, &dst], layers, 1 << 20, &fork_once).unwrap();
    }
    let is_whole = dst.bytes()[..layers << 20].iter().step_by(509).all(|&byte| byte == 1);
    let mut status = -1;
    // SAFETY: the child leaves without running the parent's exit code, and the parent reaps it.
    unsafe {
        match child.get() {
            Some(child @ 1..) => libc::waitpid(child, &mut status, 0),
            Some(0) => libc::_exit(i32::from(!is_whole)),
            _ => panic!("cannot fork"),
        };
    }
    assert!(is_whole && status == 0);
}
