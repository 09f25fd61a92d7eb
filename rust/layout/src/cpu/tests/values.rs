//! Every pair of types against the definition, over every value of those with 8 and 16 bits.

use fastrand::Rng;

use super::{available_sets, is_same_value, read_bits};
use crate::cpu::job::Job;
use crate::cpu::plan::Policy;
use crate::cpu::{Interrupt, copy_pairs, float_mode};
use crate::{Array, Conversion, Convert, DType, Factor, Layout, Pair, Real};

fn reals() -> impl Iterator<Item = Real> {
    DType::named().flat_map(Real::of)
}

/// All codes of a small type. For another, random ones, and those around the numbers where the
/// destination's rounding changes.
fn sources(Conversion { from, to }: Conversion) -> Vec<u64> {
    if from.size() <= 2 {
        return (0..1 << (8 * from.size())).collect();
    }
    let mut rng = Rng::with_seed(0);
    let low_bits = |bits: u64, real: Real| bits & u64::MAX >> (64 - 8 * real.size());
    let mut codes =
        vec![0, 1, u64::MAX >> 1, from.encode(f64::INFINITY), from.encode(-f64::INFINITY)];
    for number in 0..1500 {
        let code = if number < 256 { number << (8 * to.size() - 8) } else { rng.u64(..) };
        let [below, above] = [code.wrapping_sub(1), code].map(|it| to.decode(low_bits(it, to)));
        let tie = from.encode(below / 2.0 + above / 2.0);
        codes.extend([
            tie.wrapping_sub(1),
            tie,
            tie.wrapping_add(1),
            rng.u64(..) >> rng.u32(0..64),
        ]);
    }
    codes.into_iter().map(|bits| low_bits(bits, from)).collect()
}

/// Converts `codes` by `run`, and compares them with `expected`.
fn check(convert: Convert, codes: &[u64], expected: &[u64], run: impl Fn(Pair)) {
    let Conversion { from, to } = convert.conversion;
    let layouts = [from, to].map(|real| Layout::dense(&[codes.len()], real.size()).unwrap());
    let mut src: Vec<_> =
        codes.iter().flat_map(|it| it.to_le_bytes().into_iter().take(from.size())).collect();
    let mut dst = vec![0xa5; layouts[1].nbytes()];
    run(Pair {
        src: Array { address: src.as_mut_ptr(), layout: &layouts[0] }.into(),
        dst: Array { address: dst.as_mut_ptr(), layout: &layouts[1] }.into(),
        convert: Some(convert),
    });
    for ((got, &wanted), code) in dst.chunks(to.size()).map(read_bits).zip(expected).zip(codes) {
        assert!(
            is_same_value(to, got, wanted),
            "{code:#x} of {from:?} to {to:?}: {got:#x}, not {wanted:#x}"
        );
    }
}

#[test]
fn every_pair_of_types_gives_what_is_defined() {
    for conversion in reals().flat_map(|from| reals().map(move |to| Conversion { from, to })) {
        let codes = sources(conversion);
        for (scale, bias) in [(None, None), (Some(0.3), Some(-1.7))] {
            let expected: Vec<_> =
                codes.iter().map(|&it| conversion.apply(it, scale, bias)).collect();
            let convert = Convert {
                conversion,
                scale: scale.map(Factor::Number),
                bias: bias.map(Factor::Number),
            };
            for set in available_sets() {
                check(convert, &codes, &expected, |pair| {
                    let mut job = Job::default();
                    // SAFETY: both arrays outlive the job.
                    unsafe {
                        job.prepare(
                            &[pair],
                            |nbytes| Policy::new(set, nbytes),
                            &mut Interrupt::new(&|| Ok(())),
                        )
                        .unwrap()
                    };
                    job.run(1, &mut Interrupt::new(&|| Ok(()))).unwrap();
                });
            }
        }
    }
}

#[test]
fn the_threads_floating_point_mode_is_neither_used_nor_changed() {
    // Flushes subnormal numbers to zero, and rounds towards zero.
    let odd_mode = if cfg!(target_arch = "x86_64") { 0xffc0 } else { 0x1c0_0000 };
    let conversion = Conversion { from: Real::FLOAT32, to: Real::FLOAT32 };
    let codes: Vec<_> = (0..1 << 20).map(|number| number * 23).collect();
    let expected: Vec<_> = codes.iter().map(|&it| conversion.apply(it, Some(0.3), None)).collect();
    let convert = Convert { conversion, scale: Some(Factor::Number(0.3)), bias: None };
    check(convert, &codes, &expected, |pair| {
        let usual = float_mode::replace(odd_mode);
        // SAFETY: both arrays are as their layouts say.
        unsafe { copy_pairs(&[pair], usize::MAX, &|| Ok(())).unwrap() };
        assert_eq!(float_mode::replace(usual), odd_mode);
    });
}
