//! The doorbell kernel's argument. `doorbell.cu` has the same types, and says what each field holds.

use super::Mailbox;
use crate::View;

pub const REPLAYED: u32 = 1 << 0;
pub const BEGIN: u32 = 1 << 1;
pub const AWAIT_STAGING: u32 = 1 << 2;
pub const SEND: u32 = 1 << 3;
pub const AWAIT_SNAPSHOT: u32 = 1 << 4;
pub const JOIN: u32 = 1 << 5;
pub const AWAIT_ANSWER: u32 = 1 << 6;
pub const END: u32 = 1 << 7;
pub const GATED: u32 = 1 << 8;
pub const PATIENT: u32 = 1 << 9;

pub const STATE_BYTES: usize = 64;
// The offsets of the fields of a call's state that the copy kernels use.
pub const RUNS: usize = 44;
pub const SUCCEEDED: usize = 48;
pub const FAILED: usize = 52;

const WARP: usize = 32;
const MAX_THREADS: u32 = 1024;
const MAX_SEGMENTS: usize = 16;
/// The most that the kernel carries each way. For more, a copy engine is faster, though it is slow
/// to start.
const MAX_BYTES: usize = 32 << 10;
const MAX_UNITS: usize = 4096;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Segment {
    data: usize,
    nbytes: u32,
    staged: u32,
    on_error: u32,
    width: u16,
    end: u16,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Params {
    pub phases: u32,
    pub key: u32,
    pub state: usize,
    pub serials: usize,
    pub board: usize,
    pub mailbox: usize,
    pub flag: usize,
    pub limit_ns: u64,
    pub flag_bytes: u16,
    pub has_one_limit: u16,
    arg_units: u16,
    all_units: u16,
    segments: [Segment; MAX_SEGMENTS],
}

const _: () = assert!(size_of::<Params>() == 448);

/// Fills the segments of one direction: the arguments, or the outputs.
pub struct Packer<'a> {
    params: &'a mut Params,
    is_for_args: bool,
    room: usize,
    nbytes: usize,
}

impl Params {
    pub fn new(mailbox: &Mailbox) -> Params {
        Params { mailbox: mailbox.address(), ..Params::default() }
    }

    /// Pack the arguments first. They may take only half of the segments, so outputs find room too.
    pub fn packer(&mut self, is_for_args: bool) -> Packer<'_> {
        let room = if is_for_args { MAX_SEGMENTS / 2 } else { MAX_SEGMENTS };
        Packer { params: self, is_for_args, room, nbytes: 0 }
    }

    /// The size of the block: a thread for each unit that this launch moves, within CUDA's limit.
    pub fn threads(&self) -> u32 {
        let units = |phase, units: u16| if self.phases & phase == 0 { 0 } else { u32::from(units) };
        let most =
            units(SEND, self.arg_units).max(units(AWAIT_ANSWER, self.all_units - self.arg_units));
        most.clamp(WARP as u32, MAX_THREADS)
    }
}

impl Packer<'_> {
    /// Has the kernel carry `array`, which must be in its reach. Returns false, and changes nothing,
    /// if the array is not dense or there is no room for it.
    pub fn carry(&mut self, array: &View, staged: &View, on_error: Option<&View>) -> bool {
        let (params, nbytes) = (&mut *self.params, array.nbytes());
        let fits = |width: &usize| (array.address() | nbytes).is_multiple_of(*width);
        let width = [16, 4].into_iter().find(fits).unwrap_or(1);
        let end = usize::from(params.all_units) + (nbytes / width).next_multiple_of(WARP);
        let first = if self.is_for_args { 0 } else { usize::from(params.arg_units) };
        let offset = |view: &View| {
            u32::try_from(view.address() + nbytes - params.mailbox).map(|end| end - nbytes as u32)
        };
        let free = params.segments[..self.room].iter_mut().find(|segment| segment.width == 0);
        let (Some(segment), Ok(staged), Ok(on_error)) =
            (free, offset(staged), on_error.map_or(Ok(0), offset))
        else {
            return false;
        };
        if !array.layout().is_dense() || self.nbytes + nbytes > MAX_BYTES || end - first > MAX_UNITS
        {
            return false;
        }
        let (data, width, end) = (array.address(), width as u16, end as u16);
        *segment = Segment { data, nbytes: nbytes as u32, staged, on_error, width, end };
        self.nbytes += nbytes;
        params.all_units = end;
        if self.is_for_args {
            params.arg_units = end;
        }
        true
    }
}
