//! Refuses a list in which one pair writes what another reads or writes.
//!
//! Arrays are swept in the order of their addresses, and each is compared with a few earlier ones,
//! so the time grows with the list and not with its square. That finds any overlap of dense arrays.
//!
//! Which slices a selection takes is not known until it runs. So a selected array conflicts only
//! with a dense array that covers all of it, and with another pair's index, count, scale or bias.

use std::cmp::Reverse;
use std::ops::Range;

use anyhow::Result;
use hostline_layout::may_share_bytes;

use super::Pair;
use crate::{View, require};

/// How much of an array a pair uses.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// A source or a destination, all of whose elements are moved.
    Whole,
    /// A source or a destination of which only some slices may be moved.
    Selected,
    /// An index, a count, a scale or a bias.
    Control,
}

struct Access<'a> {
    /// Tells apart buffers that have no memory yet, and so no address.
    space: usize,
    /// Where its first element is in that space.
    first: usize,
    span: Range<usize>,
    view: &'a View,
    pair: usize,
    role: Role,
    writes: bool,
}

impl<'a> Access<'a> {
    fn new(view: &'a View, pair: usize, role: Role, writes: bool) -> Access<'a> {
        let (space, first) = match view.buffer().is_deferred() {
            true => (view.buffer().id(), view.offset()),
            false => (0, view.address()),
        };
        let span = view.layout().span();
        let start = first.wrapping_add_signed(span.start);
        Access { space, first, span: start..start + span.len(), view, pair, role, writes }
    }

    fn conflicts_with(&self, other: &Access) -> bool {
        if !(self.writes || other.writes) || self.pair == other.pair || self.space != other.space {
            return false;
        }
        match (self.role, other.role) {
            (Role::Selected, Role::Selected) => false,
            (Role::Whole, Role::Selected) => self.covers(other),
            (Role::Selected, Role::Whole) => other.covers(self),
            _ => may_share_bytes(self.first, self.view.layout(), other.first, other.view.layout()),
        }
    }

    /// Whether every byte of `other` is one of this array's.
    fn covers(&self, other: &Access) -> bool {
        !other.span.is_empty()
            && self.span.start <= other.span.start
            && other.span.end <= self.span.end
            && self.view.layout().is_dense()
    }
}

#[inline]
pub(super) fn check(operation: &str, pairs: &[Pair]) -> Result<()> {
    if pairs.len() < 2 { Ok(()) } else { sweep(operation, pairs) }
}

fn sweep(operation: &str, pairs: &[Pair]) -> Result<()> {
    let mut accesses = Vec::new();
    for (position, pair) in pairs.iter().enumerate() {
        // A count on either side limits both.
        let is_counted = pair.src.read_count().or(pair.dst.read_count()).is_some();
        for (side, writes) in [(&pair.src, false), (&pair.dst, true)] {
            let is_selected = is_counted || side.selection.is_some();
            let role = if is_selected { Role::Selected } else { Role::Whole };
            accesses.push(Access::new(&side.view, position, role, writes));
        }
        let controls = pair.controls().chain(pair.factors());
        accesses.extend(controls.map(|view| Access::new(view, position, Role::Control, false)));
    }
    accesses.sort_unstable_by_key(|it| (it.space, it.span.start, Reverse(it.span.end)));
    // For each role, the read and the write that reach furthest.
    let mut furthest: [[Option<&Access>; 2]; 3] = Default::default();
    let mut previous = None;
    for access in &accesses {
        for other in furthest.into_iter().flatten().chain([previous]).flatten() {
            let (writer, user) = if access.writes { (access, other) } else { (other, access) };
            require!(
                other.span.end <= access.span.start || !access.conflicts_with(other),
                Value,
                "{operation}: pair {} writes memory that pair {} {}; make sure that the pairs do \
                 not overlap, or use two calls",
                writer.pair,
                user.pair,
                if user.writes { "writes" } else { "reads" }
            );
        }
        let alike = &mut furthest[access.role as usize][usize::from(access.writes)];
        if alike.is_none_or(|it| (it.space, it.span.end) < (access.space, access.span.end)) {
            *alike = Some(access);
        }
        previous = Some(access);
    }
    Ok(())
}
