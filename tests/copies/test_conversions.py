"""`convert` beside NumPy and ml_dtypes, bit for bit."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import hostline as hl
from support.call_tools import put
from support.placing import ON_A_GPU, WAYS, Twin, memory_of, noise, prepare, strided
from support.samples import ALL_TYPES

REALS = [np.dtype(getattr(ml_dtypes, name, name)) for name in ALL_TYPES if "complex" not in name]
SMALL = [dtype for dtype in REALS if dtype.itemsize <= 2 and dtype.kind != "b"]
BF16, E4M3 = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)


def to_odd_float32(values):
    """ml_dtypes goes through float32. Rounded so, a float64 is not rounded twice."""
    near = values.astype("f4")
    is_wrong = (near != values) & (near.view("u4") % 2 == 0) & (values == values)
    return np.where(
        is_wrong, np.nextafter(near, np.where(near < values, np.inf, -np.inf).astype("f4")), near
    )


@np.errstate(all="ignore")
def converted(values, dtype, scale=None, bias=None):
    if values.dtype.kind in "iu" and dtype.kind in "iu" and scale is None and bias is None:
        own, other = np.iinfo(values.dtype), np.iinfo(dtype)
        return values.clip(max(own.min, other.min), min(own.max, other.max)).astype(dtype)
    is_wide = any(it.itemsize >= 4 and it != np.float32 for it in (values.dtype, dtype))
    if values.dtype.kind in "iu" and is_wide and scale is None and bias is None and dtype != "f8":
        values = values.astype(np.longdouble)  # It holds every int64.
    else:
        values = values.astype("f8" if is_wide else "f4")
    if scale is not None:
        values = values * np.asarray(scale).astype(values.dtype)
    if bias is not None:
        values = values + np.asarray(bias).astype(values.dtype)
    if dtype.kind in "iu":
        limits, values = np.iinfo(dtype), np.rint(np.where(values == values, values, 0))
        is_high = values >= float(limits.max)
        inside = np.where(is_high, 0, values).clip(limits.min, None).astype(dtype)
        return np.where(is_high, dtype.type(limits.max), inside)
    if dtype.name.startswith("float8"):
        values = values.clip(float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max))
    return (values if dtype.type.__module__ == "numpy" else to_odd_float32(values)).astype(dtype)


def check_all(device, values, dtypes, **factors):
    src = Twin(values, memory_of(device))
    twins = [Twin(np.zeros(values.shape, dtype), memory_of(device)) for dtype in dtypes]
    prepare(
        "queued", device, "convert", [src.array] * len(twins), [it.array for it in twins], **factors
    )()
    for twin, dtype in zip(twins, dtypes, strict=True):
        twin.expected[...] = converted(values, dtype, **factors)
        twin.check()


@pytest.mark.parametrize("source", SMALL, ids=str)
def test_every_value_of_a_small_type_to_every_type(device, source):
    check_all(
        device, np.arange(256**source.itemsize).astype(f"u{source.itemsize}").view(source), REALS
    )


@pytest.mark.parametrize("source", REALS, ids=str)
@pytest.mark.parametrize(
    "factors", [{}, {"scale": 0.37}, {"bias": -2.5}, {"scale": -3, "bias": 0.1}], ids=str
)
def test_every_pair_of_types(device, source, factors):
    rng = np.random.default_rng(0)
    ordinary = converted(rng.normal(size=500) * 10 ** rng.uniform(-3, 5, 500), source)
    ends = converted(np.array([0, -0.0, 0.5, 1.5, 2.5, np.inf, -np.inf, np.nan]), source)
    check_all(
        device, np.concatenate([noise(rng, (200,), source), ordinary, ends]), REALS, **factors
    )


@pytest.mark.parametrize(("target", "precision"), [("f4", 24), (BF16, 8)], ids=str)
@pytest.mark.parametrize(("source", "sign"), [("i8", 1), ("i8", -1), ("u8", 1)])
def test_a_long_integer_beside_a_tie_is_rounded_once(device, source, sign, target, precision):
    values, nearest = [], []
    for power in range(50, 64 if source == "u8" else 63):
        step = 2 ** (power + 1 - precision)
        for below in (2**power, 2**power + step):
            values += [sign * (below + step // 2 + nudge) for nudge in (-1, 1)]
            nearest += [sign * float(below), sign * float(below + step)]
    src = Twin(np.array(values, source), memory_of(device))
    dst = Twin(np.zeros(len(values), target), memory_of(device))
    prepare("queued", device, "convert", src.array, dst.array)()
    dst.expected[...] = nearest
    dst.check()


@pytest.mark.parametrize("way", WAYS)
def test_random_layouts_selections_and_factors(device, way):
    memories = ["pageable"] if device.kind == "cpu" else ["gpu", "gpu", "pinned", "pageable"]
    tuned = [np.dtype(it) for it in ("u1", "f4", "f2", BF16, E4M3)]
    for seed in range(40):
        rng = np.random.default_rng([seed, WAYS.index(way)])
        shape = [int(n) for n in rng.choice([1, 3, 16, 37], rng.integers(1, 4))]
        types = tuned if seed % 2 else REALS
        src, dst = (
            strided(rng, shape, types[rng.integers(len(types))], rng.choice(memories))
            for _ in range(2)
        )
        factors = {}
        for name in ("scale", "bias"):
            extents = [n if rng.random() < 0.5 else 1 for n in shape][rng.integers(len(shape)) :]
            if rng.random() < 0.7:
                values = (rng.normal(size=extents) * 4).astype(rng.choice(["f2", "f4", "f8", "i1"]))
                factors[name] = Twin(values, rng.choice(memories))
        operands, take, put = [src.array, dst.array], ..., ...
        if rng.random() < 0.5:
            axis = int(rng.integers(len(shape)))
            indices = [Twin(rng.permutation(shape[axis]), rng.choice(memories)) for _ in range(2)]
            operands = [
                hl.select(it, index.array, axis=axis)
                for it, index in zip(operands, indices, strict=True)
            ]
            take, put = ((slice(None),) * axis + (index.expected,) for index in indices)
        prepare(way, device, "convert", *operands, **{k: v.array for k, v in factors.items()})()
        factors = {name: twin.expected for name, twin in factors.items()}
        dst.expected[put] = converted(src.expected[take], dst.expected.dtype, **factors)
        dst.check()


@pytest.mark.parametrize(("source", "target"), list(itertools.product(ON_A_GPU, ON_A_GPU)))
def test_each_replay_reads_the_scale_anew(cuda, source, target):
    rng = np.random.default_rng(0)
    frame = Twin(noise(rng, (40, 50, 3), "u1"), source, lambda a: a.transpose((2, 0, 1)))
    planes, scale = (
        Twin(np.zeros((3, 40, 50), "f2"), target),
        Twin(np.ones((3, 1, 1), "f4"), source),
    )
    bias = [[[0.5]], [[1]], [[-2]]]
    replay = prepare(
        "captured", cuda, "convert", frame.array, planes.array, scale=scale.array, bias=bias
    )
    for _ in range(2):
        scale.set(rng.random((3, 1, 1)))
        replay()
        planes.expected[...] = converted(frame.expected, np.dtype("f2"), scale.expected, bias)
        planes.check()


def test_in_place_is_not_skipped(device):
    array = Twin(np.arange(100, dtype="f4"), memory_of(device))
    prepare("queued", device, "convert", array.array, array.array, scale=array.array[2:3])()
    prepare("queued", device, "convert", array.array, array.array.view("i4"))()
    assert array.read().view("i4").tolist() == list(range(0, 200, 2))


def test_a_broadcast_source_is_converted_for_each_scale(device):
    row, scale = np.arange(300, dtype="f4"), np.arange(70, dtype="f4")[:, None]
    src = Twin(row, memory_of(device)).whole
    repeated = hl.asview(src).buffer.view((70, 300), "float32", strides=(0, 4))
    dst = Twin(np.zeros((300, 70), "f4"), memory_of(device), lambda a: a.transpose((1, 0)))
    prepare("queued", device, "convert", repeated, dst.array, scale=scale)()
    dst.expected[...] = row * scale
    dst.check()


@pytest.mark.parametrize(
    ("dtype", "keywords", "error", "message"),
    [
        ("f4", {"scale": np.ones(3)}, ValueError, r"scale.*\(3,\)"),
        ("f4", {"bias": np.ones((2, 3, 4))}, ValueError, r"bias.*\(2, 3, 4\)"),
        ("f4", {"scale": np.ones(4, "c8")}, TypeError, "scale.*complex64"),
        ("f4", {"scale": 1j}, TypeError, "scale"),
        ("f4", {"bias": "1"}, TypeError, "bias"),
        ("c8", {}, TypeError, "complex64"),
    ],
)
def test_a_bad_conversion_writes_nothing(stream, dtype, keywords, error, message):
    memory = memory_of(stream.device)
    src, dst = Twin(np.ones((3, 4), dtype), memory), Twin(np.zeros((3, 4), "f2"), memory)
    with pytest.raises(error, match=message):
        hl.convert(src.array, dst.array, stream=stream, **keywords)
    stream.synchronize()
    dst.check()


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_a_plain_number_fills_as_numpys_own_does(dtype):
    def filled(value):
        array = np.zeros(2, dtype)
        try:
            hl.fill(array, value)
        except ValueError:
            return None
        return array.tobytes()

    for number in [
        0,
        1,
        -1,
        2,
        255,
        256,
        2049,
        -(2**31),
        2**31,
        0.0,
        -0.0,
        0.5,
        0.1,
        448.0,
        2.0**63,
    ]:
        assert filled(number) == filled(np.array(number)[()]), number


def test_fp4_is_refused():
    with pytest.raises(TypeError, match="float4_e2m1fn_x2"):
        hl.convert(np.ones(4, "f4"), hl.empty(4, "float4_e2m1fn_x2", "cpu"))


def test_a_long_integer_as_a_scale_is_rounded_once(device):
    # By way of float64 this would become a tie, and round down.
    scale = put(np.full(4, (1 << 60) + (1 << 36) + 1, np.uint64), device)
    out = hl.zeros(4, "float32", device)
    hl.convert(put(np.ones(4, np.float32), device), out, scale=scale)
    assert out.numpy().tolist() == [(1 << 60) + (1 << 37)] * 4
