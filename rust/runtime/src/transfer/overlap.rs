//! Refuses a list in which one pair writes what another reads or writes.
//!
//! Arrays are swept in the order of their addresses, and each is compared with three earlier ones,
//! so the time grows with the list and not with its square. That finds any overlap of dense arrays.
//! Which slices a selection takes is not known yet, so selections are the caller's to keep apart.

use std::ops::Range;

use anyhow::Result;
use hostline_layout::may_share_bytes;

use super::Pair;
use crate::{View, require};

struct Access<'a> {
    /// Tells apart buffers that have no memory yet, and so no address.
    space: usize,
    /// Where its first element is in that space.
    first: usize,
    span: Range<usize>,
    view: &'a View,
    pair: usize,
    writes: bool,
}

impl Access<'_> {
    fn conflicts_with(&self, other: &Access) -> bool {
        (self.writes || other.writes)
            && self.pair != other.pair
            && self.space == other.space
            && may_share_bytes(self.first, self.view.layout(), other.first, other.view.layout())
    }
}

#[inline]
pub(super) fn check(operation: &str, pairs: &[Pair]) -> Result<()> {
    if pairs.len() < 2 { Ok(()) } else { sweep(operation, pairs) }
}

fn sweep(operation: &str, pairs: &[Pair]) -> Result<()> {
    let mut accesses = Vec::new();
    for (position, pair) in pairs.iter().enumerate().filter(|(_, pair)| !pair.is_selected()) {
        for (view, writes) in pair.inputs().map(|it| (it, false)).chain([(&pair.dst.view, true)]) {
            let (space, first) = match view.buffer().is_deferred() {
                true => (view.buffer().id(), view.offset()),
                false => (0, view.address()),
            };
            let span = view.layout().span();
            let start = first.wrapping_add_signed(span.start);
            let span = start..start + span.len();
            accesses.push(Access { space, first, span, view, pair: position, writes });
        }
    }
    accesses.sort_unstable_by_key(|access| (access.space, access.span.start));
    // The read and the write that reach furthest, and the last of either.
    let mut earlier: [Option<&Access>; 3] = [None; 3];
    for access in &accesses {
        for other in earlier.into_iter().flatten() {
            let (writer, user) = if access.writes { (access, other) } else { (other, access) };
            require!(
                !access.conflicts_with(other),
                Value,
                "{operation}: pair {} writes what pair {} {}; keep them apart, or use two calls",
                writer.pair,
                user.pair,
                if user.writes { "writes" } else { "reads" }
            );
        }
        let furthest = &mut earlier[usize::from(access.writes)];
        if furthest.is_none_or(|it| (it.space, it.span.end) < (access.space, access.span.end)) {
            *furthest = Some(access);
        }
        earlier[2] = Some(access);
    }
    Ok(())
}
