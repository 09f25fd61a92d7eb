//! What a kernel tells the host about a bad index or count. `cpp/kernels/slices.cuh` writes it.

use anyhow::Error;

use crate::error::Kind;

const FAULT_BITS: u32 = 3;
const COUNT_BITS: u32 = 30;

/// The error that a status word stands for, unless it is still zero.
pub fn failure(status: u64) -> Option<Error> {
    let value = status as i64 >> FAULT_BITS;
    let index = |side| {
        Kind::Index.error(format_args!(
            "index {value} is out of range for the selected {side}; use indices from 0 to one less \
             than the extent of its axis"
        ))
    };
    Some(match status % (1 << FAULT_BITS) {
        0 => return None,
        1 => index("source"),
        2 => index("destination"),
        3 => Kind::Index.error(format_args!(
            "the count of a selection is {value}; use a count from 0 to the selection's limit"
        )),
        _ => Kind::Value.error(format_args!(
            "the source of a copy selects {} slices and its destination {}; give both the same \
             count",
            value >> COUNT_BITS,
            value % (1 << COUNT_BITS)
        )),
    })
}
