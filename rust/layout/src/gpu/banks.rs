//! Chooses the swizzle of shared memory, by trying each on what a few warps gather.

use smallvec::SmallVec;

use super::params::{SECTOR, TilePlan, VECTOR};
use super::problem::Problem;

const WARP: u32 = 32;
const BANKS: usize = 32;
const BANK_BYTES: usize = 4;
/// These are the shifts that a swizzle may use. One below 3 would not permute, and one above 9
/// would read past a 16-bit place.
const SHIFTS: [u32; 8] = [0, 3, 4, 5, 6, 7, 8, 9];

/// A request lists the distinct places of shared memory that are read at once.
type Request = SmallVec<[u16; WARP as usize]>;

/// Sets the best swizzle, and returns how many extra passes its bank conflicts take.
pub fn choose_swizzle(plan: &mut TilePlan, problem: &Problem) -> u32 {
    let warps = plan.inner_stores.div_ceil(WARP);
    let length = (VECTOR / problem.dst.word) as u32;
    // Words wider than a bank are served for half or a quarter of a warp at a time.
    let together = WARP / (problem.src.word / BANK_BYTES).max(1) as u32;
    let requests =
        [(0, 0), (warps / 3, length / 2), (warps * 2 / 3, length - 1)].map(|(warp, element)| {
            request(plan, problem, warp * WARP..warp * WARP + together, element)
        });
    let mut best = (u32::MAX, 0);
    for shift in SHIFTS {
        best = best.min((requests.iter().map(|it| extra_passes(it, shift)).sum(), shift));
        if best.0 == 0 {
            break;
        }
    }
    plan.swizzle_shift = best.1;
    best.0
}

/// Finds the places that the threads read together, when the stores numbered `items` each gather
/// element `element` of their vectors.
fn request(
    plan: &TilePlan,
    problem: &Problem,
    items: std::ops::Range<u32>,
    element: u32,
) -> Request {
    let src = problem.src.address.wrapping_add_signed(plan.src_run_begin as isize);
    let origin = (src % VECTOR) as i32 - plan.src_run_begin;
    let boundary = if (plan.halo_cut as usize) < plan.cuts.len() { SECTOR } else { VECTOR };
    let packed_rows = plan.dst_rows.count / plan.rows.value;
    let mut places = Request::new();
    for mut item in items {
        let lane = plan.lanes.take(&mut item);
        let (dst, row) = plan.dst_rows.locate(plan.rows.take(&mut item) * packed_rows);
        let index = if plan.elementwise != 0 {
            lane
        } else {
            let head = problem.dst.address.wrapping_add(dst as usize).wrapping_neg() % boundary;
            let vector = (item * plan.lanes.value + lane) as usize;
            ((head + vector * VECTOR) >> problem.dst.word.ilog2()) as u32 + element
        };
        if index < plan.dst_run.count {
            let place = origin + row + plan.dst_run.locate(index).1;
            places.push(place as u16 & !(BANK_BYTES as u16 - 1));
        }
    }
    places.sort_unstable();
    places.dedup();
    places
}

fn extra_passes(places: &[u16], shift: u32) -> u32 {
    let mask = if shift == 0 { 0 } else { 0x70 };
    let mut asked = [0u8; BANKS];
    for &place in places {
        asked[usize::from(place ^ (place >> shift & mask)) / BANK_BYTES % BANKS] += 1;
    }
    u32::from(asked.into_iter().fold(1, u8::max)) - 1
}
