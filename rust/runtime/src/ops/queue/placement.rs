//! Where a queue runs each kind of work.

use crate::ops::Op;
use crate::{Device, DeviceKind};

/// A copy of this size takes about as long as handing it to a worker.
const BRIEF_BYTES: usize = 64 << 10;
const BRIEF_COMMANDS: usize = 64;
/// A generous bound on the bytes that one launch of a copy moves.
const BYTES_A_LAUNCH: usize = 4 << 20;
/// The least number of launches that a copy through pinned staging is taken to need.
const STAGED_LAUNCHES: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Placement {
    /// On a worker, for work that waits for nothing.
    Host,
    /// On a GPU's stream that other operations use too, for work that always ends and cannot fail
    /// by itself.
    SharedStream,
    /// On a stream of its own, for work whose outcome the host must learn before the signals.
    OwnStream,
}

impl Placement {
    /// `None` for work that a queue does not take.
    pub fn of(work: &Op, device: &Device) -> Option<Placement> {
        Some(match work {
            Op::Allocate(_) | Op::Release(_) => Placement::Host,
            Op::Transfer(transfer) if transfer.is_on_host() => Placement::Host,
            Op::Transfer(transfer) if transfer.can_fail() => Placement::OwnStream,
            Op::Transfer(_) => Placement::SharedStream,
            Op::Call(_) => Placement::OwnStream,
            Op::Execute(programs) if programs.iter().any(|it| it.needs_own_stream()) => {
                Placement::OwnStream
            }
            Op::Execute(_) if device.kind() == DeviceKind::Cpu => Placement::Host,
            Op::Execute(_) => Placement::SharedStream,
            _ => return None,
        })
    }

    /// Whether the thread that submits `work` may as well run or issue it.
    pub fn is_brief(self, work: &Op) -> bool {
        match (self, work) {
            (Placement::OwnStream, _) => false,
            (Placement::SharedStream, _) => !is_staged(work),
            (Placement::Host, Op::Release(_)) => true,
            // A GPU that is short of memory waits for its frees.
            (Placement::Host, Op::Allocate(buffer)) => buffer.is_host(),
            (Placement::Host, Op::Execute(programs))
                if programs.iter().any(|it| it.len() > BRIEF_COMMANDS) =>
            {
                false
            }
            (Placement::Host, _) => work.nbytes() <= BRIEF_BYTES,
        }
    }
}

/// About how many places of a stream's launch queue `work` takes.
pub(super) fn launches(work: &Op) -> usize {
    let fixed = match work {
        Op::Execute(programs) => programs.iter().map(|program| program.len()).sum(),
        _ if is_staged(work) => STAGED_LAUNCHES,
        _ => 0,
    };
    1 + fixed + work.nbytes() / BYTES_A_LAUNCH
}

/// Whether it is a transfer that goes through pinned staging.
fn is_staged(work: &Op) -> bool {
    matches!(work, Op::Transfer(transfer) if transfer.views().any(|it| it.buffer().is_pageable()))
}
