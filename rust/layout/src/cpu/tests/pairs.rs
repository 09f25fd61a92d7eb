//! Random batches of selections and conversions, against a loop over their elements.

use fastrand::Rng;

use super::{
    ARENA_BYTES, Fuzzing, Guarded, available_sets, is_same_value, random_layout, random_policy,
    random_shape, read_bits,
};
use crate::cpu::Interrupt;
use crate::cpu::job::Job;
use crate::cpu::plan::SCRATCH_BYTES;
use crate::{
    Array, Conversion, Convert, Count, DType, Factor, Layout, Pair, Real, Selection, Side, Typed,
};

/// An array in the arena.
#[derive(Clone, Debug)]
struct Placed {
    first: usize,
    layout: Layout,
    dtype: DType,
}

impl Placed {
    fn typed(&self, arena: *mut u8) -> Typed<'_> {
        let array = Array { address: arena.wrapping_add(self.first), layout: &self.layout };
        Typed { array, dtype: self.dtype }
    }

    /// The bytes of the element at `position`, to whose rank this array is broadcast.
    fn element(&self, position: &[usize]) -> std::ops::Range<usize> {
        let axes = self.layout.shape().iter().zip(self.layout.strides()).rev();
        let offsets = axes.zip(position.iter().rev()).map(|((&extent, stride), &index)| {
            if extent == 1 { 0 } else { index as isize * stride }
        });
        let start = self.first.wrapping_add_signed(offsets.sum());
        start..start + self.layout.itemsize()
    }

    fn value(&self, memory: &[u8], position: &[usize]) -> f64 {
        Real::of(self.dtype).unwrap().decode(read_bits(&memory[self.element(position)]))
    }

    /// An element, rounded once to `to`. By way of float64, a 64-bit integer could round twice.
    fn rounded(&self, memory: &[u8], position: &[usize], to: Real) -> f64 {
        let conversion = Conversion { from: Real::of(self.dtype).unwrap(), to };
        to.decode(conversion.apply(read_bits(&memory[self.element(position)]), None, None))
    }

    fn set(&self, memory: &mut [u8], position: &[usize], value: f64) {
        let bytes = Real::of(self.dtype).unwrap().encode(value).to_le_bytes();
        memory[self.element(position)].copy_from_slice(&bytes[..self.layout.itemsize()]);
    }
}

#[derive(Debug)]
struct RandomSide {
    array: Placed,
    axis: Option<usize>,
    index: Option<Placed>,
    count: Option<Placed>,
}

#[derive(Debug)]
enum RandomFactor {
    Number(f64),
    Array(Placed),
}

#[derive(Debug)]
struct Case {
    shape: Vec<usize>,
    /// What the counts leave of it.
    moved: Vec<usize>,
    sides: [RandomSide; 2],
    convert: Option<(Conversion, [Option<RandomFactor>; 2])>,
}

struct Generator<'a> {
    rng: &'a mut Rng,
    memory: &'a mut [u8],
    used: usize,
}

impl Generator<'_> {
    fn real_dtype(&mut self) -> DType {
        let common = ["uint8", "float16", "bfloat16", "float32", "float8_e4m3fn"];
        let all: Vec<_> = DType::named().filter(|&dtype| Real::of(dtype).is_ok()).collect();
        let common = DType::parse(self.rng.choice(common).unwrap()).unwrap();
        if self.rng.bool() { common } else { self.rng.choice(all).unwrap() }
    }

    /// `None` where the arena is full.
    fn place(&mut self, shape: &[usize], dtype: DType, may_repeat: bool) -> Option<Placed> {
        let layout = random_layout(self.rng, shape, dtype.size(), may_repeat);
        let start = self.used + self.rng.usize(0..2) * self.rng.usize(0..64);
        self.used = start + layout.span().len();
        self.rng.fill(self.memory.get_mut(start..self.used)?);
        Some(Placed { first: start + layout.span().start.unsigned_abs(), layout, dtype })
    }

    fn integers(&mut self, values: &[usize]) -> Option<Placed> {
        let dtype = DType::parse(self.rng.choice(["int32", "int64"])?).ok()?;
        let placed = self.place(&[values.len()], dtype, false)?;
        for (position, &value) in values.iter().enumerate() {
            placed.set(self.memory, &[position], value as f64);
        }
        Some(placed)
    }

    fn side(
        &mut self,
        case: (&[usize], &[usize]),
        axis: Option<usize>,
        dtype: DType,
        is_source: bool,
    ) -> Option<RandomSide> {
        let (mut shape, mut index, mut count) = (case.0.to_vec(), None, None);
        if let Some(axis) = axis {
            let limit = shape[axis];
            shape[axis] += self.rng.usize(0..4);
            if self.rng.usize(0..4) > 0 {
                let mut indices: Vec<_> = (0..shape[axis]).collect();
                self.rng.shuffle(&mut indices);
                if is_source && self.rng.bool() {
                    shape[axis] = self.rng.usize(1..=limit);
                    indices.fill_with(|| self.rng.usize(0..shape[axis]));
                }
                index = Some(self.integers(&indices[..limit])?);
            }
            if self.rng.bool() {
                count = Some(self.integers(&[case.1[axis]])?);
            }
        }
        Some(RandomSide { array: self.place(&shape, dtype, is_source)?, axis, index, count })
    }

    fn factor(&mut self, shape: &[usize]) -> Option<RandomFactor> {
        match self.rng.usize(0..4) {
            0 => None,
            1 => Some(RandomFactor::Number(self.rng.f64() * 4.0 - 2.0)),
            _ => {
                let mut own = shape[self.rng.usize(0..=shape.len()) / 2..].to_vec();
                own.iter_mut().filter(|_| self.rng.bool()).for_each(|extent| *extent = 1);
                let float32 = DType::parse("float32").ok()?;
                let dtype = if self.rng.bool() { float32 } else { self.real_dtype() };
                let placed = self.place(&own, dtype, true)?;
                each_position(&own, |at| placed.set(self.memory, at, self.rng.f64() * 8.0 - 4.0));
                Some(RandomFactor::Array(placed))
            }
        }
    }

    fn case(&mut self, most_bytes: usize) -> Option<Case> {
        let (shape, itemsize) = random_shape(self.rng, most_bytes);
        let converts = self.rng.usize(0..3) > 0;
        let opaque = DType::parse(&format!("V{itemsize}")).ok()?;
        let dtypes = [(); 2].map(|()| if converts { self.real_dtype() } else { opaque });
        let mut axes =
            [(); 2].map(|()| self.rng.choice(0..shape.len()).filter(|_| self.rng.bool()));
        if self.rng.usize(0..4) == 0 {
            axes[1] = axes[0];
        }
        let mut moved = shape.clone();
        for axis in axes.into_iter().flatten() {
            moved[axis] = shape[axis].min(self.rng.usize(0..=2 * shape[axis]));
        }
        let mut sides = [
            self.side((&shape, &moved), axes[0], dtypes[0], true)?,
            self.side((&shape, &moved), axes[1], dtypes[1], false)?,
        ];
        for (axis, extent) in moved.iter_mut().enumerate() {
            if !sides.iter().any(|side| side.axis == Some(axis) && side.count.is_some()) {
                *extent = shape[axis];
            }
        }
        let [src, dst] = sides.each_mut().map(|side| &mut side.array);
        if self.rng.usize(0..8) == 0 && src.layout.span().len() <= dst.layout.span().len() {
            // The source now lies within the destination, and where it can, exactly on it.
            if (src.layout.shape(), src.dtype.size()) == (dst.layout.shape(), dst.dtype.size()) {
                src.layout = dst.layout.clone();
            }
            src.first =
                dst.first.wrapping_add_signed(dst.layout.span().start - src.layout.span().start);
        }
        let conversion = Conversion::new(dtypes[0], dtypes[1]).ok();
        let convert = conversion.map(|it| (it, [(); 2].map(|()| self.factor(&shape))));
        (self.used <= self.memory.len()).then_some(Case { shape, moved, sides, convert })
    }
}

fn each_position(shape: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut position = vec![0; shape.len()];
    for _ in 0..shape.iter().product() {
        visit(&position);
        for (index, extent) in position.iter_mut().zip(shape) {
            *index = (*index + 1) % extent;
            if *index > 0 {
                break;
            }
        }
    }
}

impl Case {
    fn pair(&self, arena: *mut u8) -> Pair<'_> {
        let [src, dst] = self.sides.each_ref().map(|side| Side {
            array: side.array.typed(arena).array,
            selection: side.axis.map(|axis| Selection {
                axis,
                limit: self.shape[axis],
                index: side.index.as_ref().map(|index| index.typed(arena)),
                count: side.count.as_ref().map(|count| Count::Read(count.typed(arena))),
            }),
        });
        let convert = self.convert.as_ref().map(|(conversion, factors)| {
            let [scale, bias] = factors.each_ref().map(|factor| match factor.as_ref()? {
                RandomFactor::Number(number) => Some(Factor::Number(*number)),
                RandomFactor::Array(array) => Some(Factor::Array(array.typed(arena))),
            });
            Convert { conversion: *conversion, scale, bias }
        });
        Pair { src, dst, convert }
    }

    /// Returns where it wrote a NaN, and of which type.
    fn run_naively(&self, before: &[u8], after: &mut [u8]) -> Vec<(std::ops::Range<usize>, Real)> {
        let (mut nans, mut indexed) = (Vec::new(), self.moved.clone());
        each_position(&self.moved, |position| {
            let [from, to] = self.sides.each_ref().map(|side| {
                indexed.copy_from_slice(position);
                if let (Some(axis), Some(index)) = (side.axis, &side.index) {
                    indexed[axis] = index.value(before, &[position[axis]]) as usize;
                }
                side.array.element(&indexed)
            });
            let Some((conversion, factors)) = &self.convert else {
                return after[to].copy_from_slice(&before[from]);
            };
            let [scale, bias] = factors.each_ref().map(|factor| match factor.as_ref()? {
                RandomFactor::Number(number) => Some(*number),
                RandomFactor::Array(array) => {
                    Some(array.rounded(before, position, conversion.arithmetic()))
                }
            });
            let bits = conversion.apply(read_bits(&before[from]), scale, bias);
            after[to.clone()].copy_from_slice(&bits.to_le_bytes()[..to.len()]);
            nans.extend(conversion.to.decode(bits).is_nan().then_some((to, conversion.to)));
        });
        nans
    }
}

#[test]
fn fuzz() {
    let fuzzing = Fuzzing::new();
    let (mut rng, mut arena) = (Rng::with_seed(fuzzing.seed), Guarded::new(ARENA_BYTES));
    let (scratch, mut checked) = (Guarded::new(SCRATCH_BYTES), 0);
    for number in fuzzing.cases(1200) {
        let most_bytes = if number % 40 == 0 { 1 << 18 } else { 1 << 13 };
        let (pairs, memory) = (rng.usize(1..4), arena.bytes());
        let mut generator = Generator { rng: &mut rng, memory, used: 0 };
        let cases: Option<Vec<_>> = (0..pairs).map(|_| generator.case(most_bytes)).collect();
        let (Some(cases), used) = (cases, generator.used) else { continue };
        let before = arena.bytes()[..used].to_vec();
        let mut expected = before.clone();
        let nans: Vec<_> =
            cases.iter().flat_map(|it| it.run_naively(&before, &mut expected)).collect();

        for set in available_sets().flat_map(|set| [set; 2]) {
            // The arrays lie against one guard page or the other.
            let start = [0, ARENA_BYTES - used][rng.usize(0..2)];
            arena.bytes()[start..][..used].copy_from_slice(&before);
            let pairs: Vec<_> =
                cases.iter().map(|it| it.pair(arena.start.wrapping_add(start))).collect();
            let (policy, mut job) = (random_policy(&mut rng, set), Job::default());
            // SAFETY: the pairs' arrays lie in the arena, and those of different pairs are apart.
            unsafe {
                job.prepare(&pairs, |_| policy, &mut Interrupt::new(&|| Ok(()))).unwrap();
                for task in job.phases().flatten() {
                    let cut = rng.usize(0..task.panels());
                    (set.run_blocks)(task, cut..task.panels(), scratch.start);
                    (set.run_blocks)(task, 0..cut, scratch.start);
                }
            }
            let after = &mut arena.bytes()[start..][..used];
            for (at, real) in nans.iter().cloned() {
                if is_same_value(
                    real,
                    read_bits(&after[at.clone()]),
                    read_bits(&expected[at.clone()]),
                ) {
                    after[at.clone()].copy_from_slice(&expected[at]);
                }
            }
            let wrong = || after.iter().zip(&expected).position(|(a, b)| a != b);
            assert!(
                *after == *expected,
                "{}: byte {:?} of case {number}: {cases:?}",
                set.name,
                wrong()
            );
        }
        checked += 1;
    }
    println!("{checked} batches");
    assert!(checked > 1000);
}
