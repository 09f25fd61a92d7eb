//! What a kernel tells the host about a bad index or count. `cpp/kernels/slices.cuh` writes it.

use anyhow::Error;

use crate::error::Kind;

const FAULT_BITS: u32 = 3;
const COUNT_BITS: u32 = 30;

/// The first word has the kind of fault in its low bits, and the offending value above them. A value
/// that does not fit there is clamped, and the second word has all of it.
pub type Status = [u64; 2];

/// The error that a status stands for, unless it is still zero.
pub fn failure([status, whole_value]: Status) -> Option<Error> {
    let value = status as i64 >> FAULT_BITS;
    let text = match (value.abs() == i64::MAX >> FAULT_BITS, whole_value as i64) {
        (false, _) => value.to_string(),
        // The kernel is still running, and its second word has not arrived.
        (true, 0) => format!("{value} or beyond"),
        (true, whole_value) => whole_value.to_string(),
    };
    let index = |side| {
        Kind::Index.error(format_args!(
            "index {text} is out of range for the selected {side}; use indices from 0 to one less \
             than the extent of its axis"
        ))
    };
    Some(match status % (1 << FAULT_BITS) {
        0 => return None,
        1 => index("source"),
        2 => index("destination"),
        3 => Kind::Index.error(format_args!(
            "the count of a selection is {text}; use a count from 0 to the selection's limit"
        )),
        _ => Kind::Value.error(format_args!(
            "the source of a copy selects {} slices and its destination {}; give both the same \
             count",
            value >> COUNT_BITS,
            value % (1 << COUNT_BITS)
        )),
    })
}
