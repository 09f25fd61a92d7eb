//! AVX2, and AVX-512 with byte permutes (Ice Lake, Zen 4 and later).

use std::arch::x86_64::*;

use super::{LINE, Vector, Window};
use crate::cpu::convert;

pub fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

pub fn has_avx512() -> bool {
    is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512vbmi")
}

/// The methods that differ between widths only in the names of their intrinsics.
macro_rules! common_methods {
    ($features:literal, $load:ident, $store:ident, $stream:ident,
     $($size:pat => $low:ident $high:ident),+) => {
        #[inline(never)]
        #[target_feature(enable = $features)]
        unsafe fn enabled(work: impl FnOnce()) {
            work()
        }

        #[inline(always)]
        unsafe fn load(from: *const u8) -> Self {
            Self($load(from.cast()))
        }

        #[inline(always)]
        unsafe fn store(self, to: *mut u8) {
            $store(to.cast(), self.0)
        }

        #[inline(always)]
        unsafe fn stream(self, to: *mut u8) {
            $stream(to.cast(), self.0)
        }

        #[inline(always)]
        unsafe fn fence() {
            _mm_sfence()
        }

        #[inline(always)]
        unsafe fn zip<const SIZE: usize>(self, other: Self) -> (Self, Self) {
            match SIZE {
                $($size => (Self($low(self.0, other.0)), Self($high(self.0, other.0)))),+
            }
        }

        #[inline(always)]
        unsafe fn prefetch(address: *const u8) {
            _mm_prefetch::<_MM_HINT_T1>(address.cast())
        }
    };
}

/// float16 by the hardware, `$count` at a time. The last step is moved back to end with the row.
macro_rules! half_methods {
    ($count:literal, $load:ident $widen:ident $store:ident, $load_wide:ident $narrow:ident $store_narrow:ident) => {
        #[inline(always)]
        unsafe fn widen_halves(from: *const u8, to: *mut u8, count: usize) {
            in_steps::<$count>(
                count,
                #[inline(always)]
                |at| $store(to.add(4 * at).cast(), $widen($load(from.add(2 * at).cast()))),
            )
            .unwrap_or_else(|| convert::widen_halves(from, to, count))
        }

        #[inline(always)]
        unsafe fn narrow_to_halves(from: *const u8, to: *mut u8, count: usize) {
            in_steps::<$count>(
                count,
                #[inline(always)]
                |at| {
                    let singles = $load_wide(from.add(4 * at).cast());
                    $store_narrow(
                        to.add(2 * at).cast(),
                        $narrow::<_MM_FROUND_TO_NEAREST_INT>(singles),
                    )
                },
            )
            .unwrap_or_else(|| convert::narrow_to_halves(from, to, count))
        }
    };
}

/// Calls `step` at the start of each step. Returns `None`, with no call, if `count` is less than
/// one step.
#[inline(always)]
fn in_steps<const STEP: usize>(count: usize, step: impl Fn(usize)) -> Option<()> {
    let last = count.checked_sub(STEP)?;
    for index in 0..last.div_ceil(STEP) {
        step(index * STEP);
    }
    step(last);
    Some(())
}

/// This vector is one lane wide, because AVX2 cannot move single bytes across lanes.
#[derive(Clone, Copy)]
pub struct HalfAvx2(__m128i);

impl Vector for HalfAvx2 {
    const LANES: usize = 1;
    type Window = Self;

    common_methods!(
        "avx2", _mm_loadu_si128, _mm_storeu_si128, _mm_stream_si128,
        1 => _mm_unpacklo_epi8 _mm_unpackhi_epi8,
        2 => _mm_unpacklo_epi16 _mm_unpackhi_epi16,
        4 => _mm_unpacklo_epi32 _mm_unpackhi_epi32,
        _ => _mm_unpacklo_epi64 _mm_unpackhi_epi64
    );

    #[inline(always)]
    unsafe fn pick(self, indices: Self) -> Self {
        Self(_mm_shuffle_epi8(self.0, indices.0))
    }

    #[inline(always)]
    unsafe fn blend(self, other: Self, mask: Self) -> Self {
        Self(_mm_blendv_epi8(self.0, other.0, mask.0))
    }
}

impl Window for HalfAvx2 {
    #[inline(always)]
    unsafe fn merge(self, other: Self, indices: Self) -> Self {
        Self(_mm_or_si128(self.0, other.pick(indices).0))
    }
}

#[derive(Clone, Copy)]
pub struct Avx2(__m256i);

impl Vector for Avx2 {
    const LANES: usize = 2;
    type Window = HalfAvx2;

    common_methods!(
        "avx2,f16c", _mm256_loadu_si256, _mm256_storeu_si256, _mm256_stream_si256,
        1 => _mm256_unpacklo_epi8 _mm256_unpackhi_epi8,
        2 => _mm256_unpacklo_epi16 _mm256_unpackhi_epi16,
        4 => _mm256_unpacklo_epi32 _mm256_unpackhi_epi32,
        _ => _mm256_unpacklo_epi64 _mm256_unpackhi_epi64
    );
    half_methods!(
        8, _mm_loadu_si128 _mm256_cvtph_ps _mm256_storeu_ps,
        _mm256_loadu_ps _mm256_cvtps_ph _mm_storeu_si128
    );

    #[inline(always)]
    unsafe fn zip_lanes(self, other: Self) -> (Self, Self) {
        let low = _mm256_permute2x128_si256::<0x20>(self.0, other.0);
        (Self(low), Self(_mm256_permute2x128_si256::<0x31>(self.0, other.0)))
    }

    #[inline(always)]
    unsafe fn pick(self, indices: Self) -> Self {
        Self(_mm256_shuffle_epi8(self.0, indices.0))
    }

    #[inline(always)]
    unsafe fn blend(self, other: Self, mask: Self) -> Self {
        Self(_mm256_blendv_epi8(self.0, other.0, mask.0))
    }

    #[inline(always)]
    unsafe fn load_lanes(lane: impl Fn(usize) -> *const u8) -> Self {
        Self(_mm256_loadu2_m128i(lane(1).cast(), lane(0).cast()))
    }

    #[inline(always)]
    unsafe fn store_lane(self, lane: usize, to: *mut u8) {
        let lane = match lane {
            0 => _mm256_castsi256_si128(self.0),
            _ => _mm256_extracti128_si256::<1>(self.0),
        };
        _mm_storeu_si128(to.cast(), lane)
    }
}

#[derive(Clone, Copy)]
pub struct Avx512(__m512i);

impl Avx512 {
    #[inline(always)]
    unsafe fn lane(self, lane: usize) -> __m128i {
        match lane {
            0 => _mm512_castsi512_si128(self.0),
            1 => _mm512_extracti32x4_epi32::<1>(self.0),
            2 => _mm512_extracti32x4_epi32::<2>(self.0),
            _ => _mm512_extracti32x4_epi32::<3>(self.0),
        }
    }
}

#[inline(always)]
fn first_bytes(count: usize) -> __mmask64 {
    u64::MAX >> (LINE - count)
}

/// The byte indices `first`, `first + 2` and so on.
const fn every_second(first: u8) -> __m512i {
    let (mut indices, mut place) = ([0; LINE], 0);
    while place < LINE {
        indices[place] = first + 2 * place as u8;
        place += 1;
    }
    // SAFETY: any 64 bytes are a vector.
    unsafe { std::mem::transmute::<[u8; LINE], __m512i>(indices) }
}

#[inline(always)]
unsafe fn pick_of_256(bytes: [__m512i; 4], indices: __m512i) -> __m512i {
    let lower = _mm512_permutex2var_epi8(bytes[0], indices, bytes[1]);
    let upper = _mm512_permutex2var_epi8(bytes[2], indices, bytes[3]);
    _mm512_mask_blend_epi8(_mm512_movepi8_mask(indices), lower, upper)
}

impl Vector for Avx512 {
    const LANES: usize = 4;
    type Window = Self;

    common_methods!(
        "avx512bw,avx512vl,avx512vbmi",
        _mm512_loadu_si512, _mm512_storeu_si512, _mm512_stream_si512,
        1 => _mm512_unpacklo_epi8 _mm512_unpackhi_epi8,
        2 => _mm512_unpacklo_epi16 _mm512_unpackhi_epi16,
        4 => _mm512_unpacklo_epi32 _mm512_unpackhi_epi32,
        _ => _mm512_unpacklo_epi64 _mm512_unpackhi_epi64
    );
    half_methods!(
        16, _mm256_loadu_si256 _mm512_cvtph_ps _mm512_storeu_ps,
        _mm512_loadu_ps _mm512_cvtps_ph _mm256_storeu_si256
    );

    #[inline(always)]
    unsafe fn zip_lanes(self, other: Self) -> (Self, Self) {
        let low = _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11);
        let high = _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15);
        let low = _mm512_permutex2var_epi64(self.0, low, other.0);
        (Self(low), Self(_mm512_permutex2var_epi64(self.0, high, other.0)))
    }

    #[inline(always)]
    unsafe fn pick(self, indices: Self) -> Self {
        Self(_mm512_permutexvar_epi8(indices.0, self.0))
    }

    #[inline(always)]
    unsafe fn blend(self, other: Self, mask: Self) -> Self {
        Self(_mm512_mask_blend_epi8(_mm512_movepi8_mask(mask.0), self.0, other.0))
    }

    #[inline(always)]
    unsafe fn load_lanes(lane: impl Fn(usize) -> *const u8) -> Self {
        let low = _mm256_loadu2_m128i(lane(1).cast(), lane(0).cast());
        let high = _mm256_loadu2_m128i(lane(3).cast(), lane(2).cast());
        Self(_mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high))
    }

    #[inline(always)]
    unsafe fn store_lane(self, lane: usize, to: *mut u8) {
        _mm_storeu_si128(to.cast(), self.lane(lane))
    }

    #[inline(always)]
    unsafe fn store_lane_start(self, lane: usize, to: *mut u8, count: usize) {
        _mm_mask_storeu_epi8(to.cast(), first_bytes(count) as __mmask16, self.lane(lane))
    }

    #[inline(always)]
    unsafe fn store_start(self, to: *mut u8, count: usize) {
        self.store_masked(to, first_bytes(count))
    }

    #[inline(always)]
    unsafe fn store_masked(self, to: *mut u8, mask: u64) {
        _mm512_mask_storeu_epi8(to.cast(), mask, self.0)
    }

    /// One permute picks from 128 bytes. So the entries' low bytes and high bytes are looked up
    /// apart, in both halves of the table, and each code's top bit chooses the half.
    #[inline(always)]
    unsafe fn look_up(table: &convert::Table, from: *const u8, to: *mut u8, count: usize) {
        let entries: [__m512i; 8] = std::mem::transmute(table.0);
        let (mut low, mut high) = ([entries[0]; 4], [entries[0]; 4]);
        for quarter in 0..4 {
            let (first, second) = (entries[2 * quarter], entries[2 * quarter + 1]);
            low[quarter] = _mm512_permutex2var_epi8(first, const { every_second(0) }, second);
            high[quarter] = _mm512_permutex2var_epi8(first, const { every_second(1) }, second);
        }
        // Unpacking works within lanes. This order of the codes makes its results come out in order.
        let order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
        in_steps::<LINE>(
            count,
            #[inline(always)]
            |at| {
                let codes = _mm512_permutexvar_epi64(order, Self::load(from.add(at)).0);
                let (low, high) = (pick_of_256(low, codes), pick_of_256(high, codes));
                Self(_mm512_unpacklo_epi8(low, high)).store(to.add(2 * at));
                Self(_mm512_unpackhi_epi8(low, high)).store(to.add(2 * at + LINE));
            },
        )
        .unwrap_or_else(|| table.look_up(from, to, count))
    }
}

impl Window for Avx512 {
    #[inline(always)]
    unsafe fn merge(self, other: Self, indices: Self) -> Self {
        let wanted = !_mm512_movepi8_mask(indices.0);
        Self(_mm512_mask_permutexvar_epi8(self.0, wanted, indices.0, other.0))
    }
}
