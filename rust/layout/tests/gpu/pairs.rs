//! Selections, batches and conversions, against a plain loop over `Conversion::apply`.

use fastrand::Rng;
use hostline_layout::error::Kind;
use hostline_layout::gpu::{Options, failure, queue_pairs};
use hostline_layout::{
    Conversion, Convert, Count, DType, Factor, Layout, Pair, Real, Selection, Side, Typed,
};

use crate::cases::{Case, layout, shape};
use crate::runner::{Runner, UNTOUCHED, array, first_element, offsets};

/// An array in the runner, and what it was given to hold.
struct Placed {
    start: usize,
    layout: Layout,
    dtype: DType,
    bytes: Vec<u8>,
}

impl Placed {
    fn new(
        runner: &mut Runner,
        skew: usize,
        layout: Layout,
        dtype: DType,
        bytes: Vec<u8>,
    ) -> Placed {
        Placed { start: runner.place(skew, &bytes), layout, dtype, bytes }
    }

    fn of_numbers(runner: &mut Runner, shape: &[usize], dtype: &str, values: &[f64]) -> Placed {
        let dtype = DType::parse(dtype).unwrap();
        let encode = |&value| Real::of(dtype).unwrap().encode(value).to_le_bytes();
        let bytes = values.iter().flat_map(|it| encode(it).into_iter().take(dtype.size()));
        Placed::new(runner, 0, Layout::dense(shape, dtype.size()).unwrap(), dtype, bytes.collect())
    }

    fn typed(&self) -> Typed<'_> {
        Typed { array: array(self.start, &self.layout), dtype: self.dtype }
    }

    fn number(&self, offset: usize) -> f64 {
        Real::of(self.dtype).unwrap().decode(bits(&self.bytes[offset..][..self.dtype.size()]))
    }
}

fn bits(element: &[u8]) -> u64 {
    element.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

struct Operand {
    array: Placed,
    index: Option<Placed>,
}

enum Term {
    Number(f64),
    Array(Placed),
}

/// One pair, and all that it reads.
struct Check {
    shape: Vec<usize>,
    src: Operand,
    dst: Operand,
    /// The axis, and the source's count.
    selected: Option<(usize, Option<Placed>)>,
    factors: Option<[Option<Term>; 2]>,
}

impl Check {
    fn whole(runner: &mut Runner, case: Case, dtypes: [DType; 2], source: Vec<u8>) -> Check {
        let (shape, blank) = (case.to.shape().to_vec(), vec![UNTOUCHED; case.to.span().len()]);
        let src = Placed::new(runner, case.src_skew, case.from, dtypes[0], source);
        let dst = Placed::new(runner, case.dst_skew, case.to, dtypes[1], blank);
        let [src, dst] = [src, dst].map(|array| Operand { array, index: None });
        Check { shape, src, dst, selected: None, factors: None }
    }

    fn random(runner: &mut Runner, random: &mut Rng, dtypes: [DType; 2], count: f64) -> Check {
        let rank = random.usize(1..=4);
        let mut shape = shape(random, rank, count);
        let multiple = random.choice([1, 4, 32]).unwrap();
        shape.iter_mut().filter(|it| **it > 16).for_each(|it| *it = it.next_multiple_of(multiple));
        let axis = random.bool().then(|| (0..rank).min_by_key(|&axis| shape[axis]).unwrap());
        let is_dense = random.u8(..4) == 0;
        let mut operand = |dtype: DType, is_source: bool| {
            let mut whole = shape.clone();
            let index = axis.filter(|_| random.bool()).map(|axis| {
                whole[axis] += random.usize(..3);
                let mut values = Vec::from_iter((0..whole[axis]).map(|it| it as f64));
                random.shuffle(&mut values);
                let dtype = random.choice(["int32", "int64"]).unwrap();
                Placed::of_numbers(runner, &[shape[axis]], dtype, &values[..shape[axis]])
            });
            let unit = if random.u8(..12) == 0 { 1 } else { dtype.size() };
            let layout = match is_dense {
                true => Layout::dense(&whole, dtype.size()).unwrap(),
                false => layout(random, &whole, dtype.size(), unit, is_source),
            };
            let mut bytes = vec![UNTOUCHED; layout.span().len()];
            random.fill(if is_source { &mut bytes } else { &mut [] });
            let skew = if random.u8(..4) > 0 { 0 } else { random.usize(..32) / unit * unit };
            Operand { array: Placed::new(runner, skew, layout, dtype, bytes), index }
        };
        let (src, dst) = (operand(dtypes[0], true), operand(dtypes[1], false));
        let selected = axis.map(|axis| {
            let count = [random.usize(..=shape[axis].min(127)) as f64];
            let dtype = random.choice(["int8", "uint16", "int32", "uint64"]).unwrap();
            (axis, random.bool().then(|| Placed::of_numbers(runner, &[], dtype, &count)))
        });
        Check { shape, src, dst, selected, factors: None }
    }

    fn add_factors(&mut self, runner: &mut Runner, random: &mut Rng) {
        let dtype = if self.conversion().is_wide() { "float64" } else { "float32" };
        self.factors = Some([(); 2].map(|()| match random.u8(..3) {
            0 => None,
            1 => Some(Term::Number(random.f64() * 4.0 - 2.0)),
            _ => {
                let extents = self.shape.iter().map(|&it| if random.u8(..3) == 0 { it } else { 1 });
                let shape = Vec::from_iter(extents);
                let values =
                    Vec::from_iter((0..shape.iter().product()).map(|_: usize| random.f64() * 3.0));
                Some(Term::Array(Placed::of_numbers(runner, &shape, dtype, &values)))
            }
        }));
    }

    fn conversion(&self) -> Conversion {
        Conversion::new(self.src.array.dtype, self.dst.array.dtype).unwrap()
    }

    fn pair<'a>(&'a self) -> Pair<'a> {
        let side = |operand: &'a Operand, is_source: bool| {
            let selection = self.selected.as_ref().map(|(axis, count)| Selection {
                axis: *axis,
                limit: self.shape[*axis],
                index: operand.index.as_ref().map(Placed::typed),
                count: count.as_ref().filter(|_| is_source).map(|it| Count::Read(it.typed())),
            });
            let selection = selection.filter(|_| is_source || operand.index.is_some());
            Side { array: operand.array.typed().array, selection }
        };
        let convert = self.factors.as_ref().map(|factors| {
            let [scale, bias] = factors.each_ref().map(|term| match term.as_ref()? {
                Term::Number(value) => Some(Factor::Number(*value)),
                Term::Array(values) => Some(Factor::Array(values.typed())),
            });
            Convert { conversion: self.conversion(), scale, bias }
        });
        Pair { src: side(&self.src, true), dst: side(&self.dst, false), convert }
    }

    /// Of the elements that move, slice by slice.
    fn offsets(&self, layout: &Layout, index: Option<&Placed>) -> Vec<usize> {
        let Some((axis, count)) = &self.selected else { return offsets(layout) };
        let slice = layout.without_axis(*axis);
        let (within, start) = (offsets(&slice), first_element(layout) - first_element(&slice));
        let count = count.as_ref().map_or(self.shape[*axis], |count| count.number(0) as usize);
        let starts = (0..count).map(|position| {
            let at = index.map_or(position as f64, |it| it.number(position * it.dtype.size()));
            start.wrapping_add_signed(at as isize * layout.strides()[*axis])
        });
        starts.flat_map(|start| within.iter().map(move |offset| start + offset)).collect()
    }

    fn compare(&self, runner: &mut Runner) {
        let (src, dst) = (&self.src.array, &self.dst.array);
        let (found, mut expected) = (runner.read(dst.start, dst.bytes.len()), dst.bytes.clone());
        let from = self.offsets(&src.layout, self.src.index.as_ref());
        let values = |term: &Option<Term>| match term {
            None => vec![None; from.len()],
            Some(Term::Number(value)) => vec![Some(*value); from.len()],
            Some(Term::Array(values)) => {
                let offsets = self.offsets(&values.layout.broadcast_to(&self.shape).unwrap(), None);
                offsets.into_iter().map(|offset| Some(values.number(offset))).collect()
            }
        };
        let factors =
            self.factors.as_ref().map(|it| (self.conversion(), it.each_ref().map(values)));
        for (number, to) in
            self.offsets(&dst.layout, self.dst.index.as_ref()).into_iter().enumerate()
        {
            let (element, to) =
                (&src.bytes[from[number]..][..src.dtype.size()], to..to + dst.dtype.size());
            let Some((conversion, [scale, bias])) = &factors else {
                expected[to].copy_from_slice(element);
                continue;
            };
            let right = conversion.apply(bits(element), scale[number], bias[number]);
            let given = bits(&found[to.clone()]);
            let are_nans = [right, given].iter().all(|&bits| conversion.to.decode(bits).is_nan());
            assert!(
                right == given || are_nans,
                "{element:x?} became {given:x}, not {right:x}, in {}",
                runner.doing
            );
            expected[to.clone()].copy_from_slice(&found[to]);
        }
        assert!(found == expected, "wrong bytes in {}", runner.doing);
    }
}

/// Returns the status.
fn run(runner: &mut Runner, pairs: &[Pair], options: Options) -> [u64; 2] {
    let status = runner.place(0, &[0; 16]);
    queue_pairs(pairs, &Options { status, ..options }, runner).unwrap();
    [0, 8].map(|at| bits(&runner.read(status, 16)[at..at + 8]))
}

fn check(runner: &mut Runner, checks: &[Check], crosses_bus: bool) {
    let pairs = Vec::from_iter(checks.iter().map(Check::pair));
    assert_eq!(run(runner, &pairs, Options { crosses_bus, ..Options::default() }), [0; 2]);
    checks.iter().for_each(|check| check.compare(runner));
}

fn reals() -> Vec<DType> {
    DType::named().filter(|&dtype| Real::of(dtype).is_ok()).collect()
}

fn opaque(size: usize) -> DType {
    DType::parse(&format!("V{size}")).unwrap()
}

#[test]
fn random_selections_and_batches_move_their_slices_and_no_others() {
    let (mut random, mut runner) = (Rng::with_seed(5), Runner::start());
    for round in 0..60 {
        runner.begin(format!("round {round}"));
        let dtype = opaque(random.choice([1, 2, 4, 8, 16, 3]).unwrap());
        let checks = Vec::from_iter((0..if round % 2 == 0 { 1 } else { 6 }).map(|_| {
            let count = 2f64.powf(4.0 + 12.0 * random.f64());
            Check::random(&mut runner, &mut random, [dtype; 2], count)
        }));
        check(&mut runner, &checks, random.bool());
    }
}

#[test]
fn a_batch_takes_one_launch_for_each_kernel() {
    let mut runner = Runner::start();
    for size in [1, 2, 4, 8, 16] {
        runner.begin(format!("elements of {size} bytes"));
        let shapes =
            (0..3).flat_map(|more| [[65 + 2 * more, 67], [96 + 32 * more, 64], [3 + 2 * more, 5]]);
        let checks = Vec::from_iter(shapes.map(|shape| {
            let case = Case::transpose(&shape, &[1, 0], size);
            let source = (0..case.from.nbytes()).map(crate::runner::source_byte).collect();
            Check::whole(&mut runner, case, [opaque(size); 2], source)
        }));
        check(&mut runner, &checks, false);
        assert!(runner.launches <= 3);
    }
    assert_eq!(runner.kernels.iter().filter(|name| name.ends_with("_batch")).count(), 12);
}

#[test]
fn random_conversions_give_the_bits_of_the_definition() {
    let (mut random, mut runner, reals) = (Rng::with_seed(6), Runner::start(), reals());
    for round in 0..200 {
        let dtypes = [(); 2].map(|()| *random.choice(&reals).unwrap());
        runner.begin(format!("round {round}, {dtypes:?}"));
        let count = 2f64.powf(7.0 + 8.0 * random.f64());
        let mut one = Check::random(&mut runner, &mut random, dtypes, count);
        one.add_factors(&mut runner, &mut random);
        check(&mut runner, &[one], random.bool());
    }
    assert_eq!(runner.kernels.len(), 6, "every kernel takes part: {:?}", runner.kernels);
}

/// Converts elements with these bits, with neither scale nor bias.
fn convert_all(runner: &mut Runner, dtypes: [DType; 2], codes: &[u64]) {
    runner.begin(format!("{dtypes:?}"));
    let [from, to] = dtypes.map(|dtype| Layout::dense(&[codes.len()], dtype.size()).unwrap());
    let source =
        codes.iter().flat_map(|code| code.to_le_bytes().into_iter().take(dtypes[0].size()));
    let case = Case { from, to, src_skew: 0, dst_skew: 0 };
    let one = Check {
        factors: Some([None, None]),
        ..Check::whole(runner, case, dtypes, source.collect())
    };
    check(runner, &[one], false);
}

#[test]
fn every_value_of_a_small_type_is_read_and_every_rounding_is_right() {
    let mut runner = Runner::start();
    let [single, double] = ["float32", "float64"].map(|name| DType::parse(name).unwrap());
    for dtype in reals().into_iter().filter(|dtype| dtype.size() <= 2) {
        let (real, codes) = (Real::of(dtype).unwrap(), 0..1 << (8 * dtype.size()));
        convert_all(&mut runner, [dtype, single], &Vec::from_iter(codes.clone()));
        // Each value, and the tie with the next and that tie's neighbours.
        let codes = codes.filter(|code| dtype.size() == 1 || (code + 2) % 128 < 4);
        let ties = codes.map(|code| {
            (real.decode(code), real.decode(code ^ 1), real.decode(code.saturating_sub(1)))
        });
        let values =
            ties.flat_map(|(it, next, last)| [it, (it + next) / 2.0, (it + last) / 2.0, it * 1.01]);
        let values =
            Vec::from_iter(values.chain([f64::INFINITY, -1e300, 1e-300, 65520.0, f64::NAN]));
        for wide in [single, double] {
            let codes = values.iter().map(|&value| Real::of(wide).unwrap().encode(value));
            let around = codes.flat_map(|code| [code.wrapping_sub(1), code, code.wrapping_add(1)]);
            convert_all(&mut runner, [wide, dtype], &Vec::from_iter(around));
        }
    }
}

#[test]
fn every_pair_of_types_saturates_at_the_ends_of_its_range() {
    let mut runner = Runner::start();
    let near_powers = (0..64).flat_map(|bit| [(1u64 << bit) - 1, 1 << bit, (1 << bit) + 1]);
    let codes = Vec::from_iter(near_powers.flat_map(|code| [code, !code]));
    for (from, to) in
        reals().into_iter().flat_map(|from| reals().into_iter().map(move |to| (from, to)))
    {
        convert_all(&mut runner, [from, to], &codes);
    }
}

#[test]
fn a_bad_index_or_count_is_told_and_a_zero_condition_moves_nothing() {
    let mut runner = Runner::start();
    // For a direct kernel and for a tiled one.
    for shape in [[3, 5, 7], [3, 70, 90]] {
        let cases: [([f64; 3], [f64; 2], f64, _); 8] = [
            ([0.0, 3.0, 1.0], [3.0; 2], 1.0, Some((Kind::Index, "index 3 "))),
            ([-1.0, 0.0, 1.0], [3.0; 2], 1.0, Some((Kind::Index, "index -1 "))),
            ([2f64.powi(32), 0.0, 1.0], [1.0; 2], 1.0, Some((Kind::Index, "index 4294967296 "))),
            ([0.0, 1.0, 2.0], [4.0; 2], 1.0, Some((Kind::Index, "is 4;"))),
            ([0.0, 1.0, 2.0], [1.0, -2.0], 1.0, Some((Kind::Index, "is -2;"))),
            (
                [0.0, 1.0, 2.0],
                [2.0, 1.0],
                1.0,
                Some((Kind::Value, "2 slices and its destination 1")),
            ),
            ([9.0, 9.0, 9.0], [0.0; 2], 1.0, None),
            ([0.0, 9.0, 2.0], [7.0; 2], 0.0, None),
        ];
        for ((index, counts, flag, expected), swapped) in
            cases.into_iter().flat_map(|it| [(it, false), (it, true)])
        {
            runner.begin(format!("{index:?} {counts:?}"));
            let case = Case::transpose(&shape, &[0, 2, 1], 4);
            let source = vec![1; case.from.nbytes()];
            let one = Check::whole(&mut runner, case, [opaque(4); 2], source);
            let index = Placed::of_numbers(&mut runner, &[3], "int64", &index);
            let counts =
                counts.map(|count| Placed::of_numbers(&mut runner, &[], "int16", &[count]));
            let flag = Placed::of_numbers(&mut runner, &[], "bool", &[flag]);
            let mut pair = one.pair();
            for (number, side) in [&mut pair.src, &mut pair.dst].into_iter().enumerate() {
                let index = (number == usize::from(swapped)).then(|| index.typed());
                let count = Some(Count::Read(counts[number].typed()));
                side.selection = Some(Selection { axis: 0, limit: 3, index, count });
            }
            let options = Options { condition: Some(flag.typed()), ..Options::default() };
            let error = failure(run(&mut runner, &[pair], options));
            assert_eq!(error.as_ref().map(Kind::of), expected.map(|it| it.0));
            let dst = &one.dst.array;
            match error.zip(expected) {
                Some((error, (_, text))) => assert!(error.to_string().contains(text), "{error}"),
                None => assert!(runner.read(dst.start, dst.bytes.len()) == dst.bytes),
            }
        }
    }
}
