"""Copies of selections and of lists, in every memory and every way of running them."""

import contextlib
import itertools
import os
import signal
import threading

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import eventually, held, take_failures
from support.placing import ON_A_GPU, WAYS, Twin, memory_of, noise, prepare, strided


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def along(axis, index):
    return (slice(None),) * axis + (index,)


class Side:
    """Strided noise, of which `shape` is selected along `axis`. With no `axis` it is whole."""

    def __init__(self, rng, shape, dtype, memory, axis, count, index_memory):
        has_index = axis is not None and (count is None or rng.random() < 0.8)
        extents = [n + (3 if has_index and i == axis else 0) for i, n in enumerate(shape)]
        self.twin = strided(rng, extents, dtype, memory)
        self.operand, self.index = self.twin.array, [np.arange(n) for n in shape]
        if has_index:
            self.index[axis] = rng.permutation(extents[axis])[: shape[axis]]
            index = Twin(self.index[axis].astype(rng.choice(["i4", "i8"])), index_memory)
        if axis is not None:
            index = index.array if has_index else None
            self.operand = hl.select(self.operand, index, count=count, axis=axis - len(shape))


def random_pair(rng, memories):
    """The two sides, with the destination's expected contents written."""
    shape = [int(n) for n in rng.choice([1, 2, 5, 16, 33], rng.integers(1, 4))]
    dtype = rng.choice(["u1", "u2", "u4", "u8", "c16"])
    axes = [int(rng.integers(len(shape))) if rng.random() < 0.8 else None for _ in range(2)]
    sides, counts = [], {}
    for axis in axes:
        count = None
        if axis is not None and rng.random() < 0.5:
            counts.setdefault(axis, int(rng.integers(shape[axis] + 1)))
            value = np.array([counts[axis]], rng.choice(["u1", "i2", "i4", "i8"]))
            count = Twin(value, rng.choice(memories)).array
        memory, index_memory = rng.choice(memories, 2)
        sides.append(Side(rng, shape, dtype, memory, axis, count, index_memory))
    take, put = (np.ix_(*(it[: counts.get(i)] for i, it in enumerate(s.index))) for s in sides)
    sides[1].twin.expected[put] = sides[0].twin.expected[take]
    return sides


@pytest.mark.parametrize("way", WAYS)
def test_random_lists_of_selections_are_numpys(device, way):
    memories = ["pageable"] if device.kind == "cpu" else ["gpu", "gpu", "pinned", "pageable"]
    for seed in range(25):
        rng = np.random.default_rng([seed, WAYS.index(way)])
        pairs = [random_pair(rng, memories) for _ in range(rng.integers(1, 4))]
        prepare(way, device, "copy", *([pair[i].operand for pair in pairs] for i in (0, 1)))()
        for side in itertools.chain(*pairs):
            side.twin.check()


class Move:
    """Up to four of eight pages go to some of another eight."""

    def __init__(self, rng, source, target, control):
        self.src, self.dst = (Twin(noise(rng, (8, 5, 24), "u2"), it) for it in (source, target))
        self.take, self.put = (Twin(np.arange(4, dtype=it), control) for it in ("i4", "i8"))
        self.count = Twin(np.array([4], "i4"), control)
        self.operands = (
            hl.select(self.src.array, self.take.array, count=self.count.array),
            hl.select(self.dst.array, self.put.array),
        )

    def choose(self, take, put, count):
        for twin, values in zip((self.take, self.put, self.count), (take, put, count), strict=True):
            twin.set(values)

    def check(self):
        count = self.count.expected[0]
        self.dst.expected[self.put.expected[:count]] = self.src.expected[self.take.expected[:count]]
        self.dst.check()


@pytest.mark.parametrize(("source", "target"), list(itertools.product(ON_A_GPU, ON_A_GPU)))
@pytest.mark.parametrize("control", ["gpu", "pinned", "pageable"])
def test_each_replay_reads_the_index_and_the_count_anew(cuda, rng, source, target, control):
    move = Move(rng, source, target, control)
    replay = prepare("captured", cuda, "copy", *move.operands)
    move.dst.check()
    for count in (4, 0, 3):
        move.choose(rng.integers(8, size=4), rng.permutation(8)[:4], count)
        move.src.shuffle(rng)
        replay()
        move.check()


def test_a_selection_waits_for_its_stream_before_it_reads_its_index(stream, rng):
    memory = memory_of(stream.device)
    move, later = Move(rng, memory, memory, memory), Twin(np.array([7, 7, 1, 0], "i4"), memory)
    with held(stream):
        hl.copy(later.array, move.take.array, stream=stream)
        hl.copy(*move.operands, stream=stream)
    stream.synchronize()
    move.take.expected[...] = later.expected
    move.check()


BAD = [
    ([0, 8, 1, 2], [0, 1, 2, 3], 4, "index 8"),
    ([0, 1, 2, -1], [0, 1, 2, 3], 4, "index -1"),
    ([0, 1, 2, 3], [0, 1, 2, 2**32 + 3], 4, "index 4294967299"),
    ([0, 1, 2, 3], [-(2**63), 1, 2, 3], 4, f"index {-(2**63)}"),
    ([0, 1, 2, 3], [0, 2**62 + 1, 2, 3], 4, f"index {2**62 + 1}"),
    ([0, 1, 2, 3], [0, 1, 2, 3], 5, "count .* is 5"),
    ([0, 1, 2, 3], [0, 1, 2, 3], -1, "count .* is -1"),
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("target", ["own", "pinned", "pageable"])
def test_a_bad_index_or_count_fails_the_work_and_no_later_work(device, rng, way, target):
    memory = memory_of(device)
    for take, put, count, message in BAD:
        move = Move(rng, memory, memory if target == "own" else target, memory)
        run = prepare(way, device, "copy", *move.operands)
        move.choose(take, put, count)
        expected = hl.SemaphoreError if way in ("queue", "commands") else hl.CallbackError
        with pytest.raises(expected, match=message) as raised:
            run()
        if expected is hl.CallbackError:
            assert isinstance(raised.value.__cause__, IndexError)
        assert take_failures() == []
        move.dst.expected[:4] = move.dst.read()[:4]
        move.dst.check()
        move.choose([3, 2, 99, 99], [7, 6, -5, 99], 2)
        run()
        move.check()


def test_a_bad_index_is_raised_at_once_if_the_copy_is_done_on_return(device, rng):
    for take, put, count, message in BAD:
        move = Move(rng, memory_of(device), "pageable", memory_of(device))
        move.choose(take, put, count)
        with pytest.raises(IndexError, match=f"^copy: offload: .*{message}"):
            hl.copy(*move.operands, name="offload")


def test_a_failure_has_the_name_of_its_copy_and_check_finds_a_graphs(cuda, rng):
    move, stream = Move(rng, "gpu", "pinned", "gpu"), cu.Stream()
    with cu.capture(stream) as graph:
        hl.copy(*move.operands, stream=stream, name="offload")
    move.take.set(11)
    for _ in range(2):
        graph.replay()
        stream.synchronize()
        with pytest.raises(hl.CallbackError, match="offload failed: index 11"):
            hl.check()


def test_a_queue_with_no_signal_tells_check_of_a_bad_index(device, rng):
    move = Move(rng, *[memory_of(device)] * 3)
    move.take.set(8)
    device.queue_copy(*move.operands)
    with pytest.raises(hl.CallbackError, match="index 8") as raised:
        eventually(hl.check)
    assert isinstance(raised.value.__cause__, IndexError)


@pytest.mark.parametrize("way", WAYS)
def test_a_bad_index_leaves_its_own_slice_and_moves_the_others(device, way):
    memory = memory_of(device)
    src, dst = Twin([10, 20, 30], memory), Twin([0.0] * 4, memory)
    take, put, scale = (
        Twin(it, memory).array for it in ([2, 7, 0, 1], [0, 1, 2, -1], [1, 2, 3, 4])
    )
    operands = hl.select(src.array, take), hl.select(dst.array, put)
    with pytest.raises((hl.CallbackError, hl.SemaphoreError), match="out of range"):
        prepare(way, device, "convert", *operands, scale=scale)()
    assert dst.read().tolist() == [30, 0, 30, 0]


@pytest.mark.parametrize("way", WAYS)
def test_an_empty_copy_checks_its_index_and_its_count(device, way):
    memory = memory_of(device)
    empty, full = (Twin(np.zeros((4, width)), memory).array for width in (0, 2))
    index, count = Twin([3, 1], memory), Twin([0], memory)
    no_columns = prepare(way, device, "copy", empty[:2], hl.select(empty, index.array))
    no_rows = prepare(way, device, "copy", hl.select(full, [], count=count.array), full[:0])
    no_columns(), no_rows()
    index.set([3, 4]), count.set([1])
    for run, message in [(no_columns, "index 4"), (no_rows, "count .* is 1")]:
        with pytest.raises((hl.CallbackError, hl.SemaphoreError), match=message):
            run()


def test_an_operation_imports_each_array_of_a_selection_once():
    class Counted:
        def __init__(self, array):
            self.array, self.imports = array, 0

        def __dlpack__(self, **keywords):
            self.imports += 1
            return self.array.__dlpack__(**keywords)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    rows, index = Counted(np.arange(3)), Counted(np.array([2]))
    live = hl.select(rows, index)
    rows.imports = index.imports = 0
    hl.call(np.negative, live, out=live)
    assert (rows.imports, index.imports, rows.array.tolist()) == (1, 1, [0, 1, -2])


@pytest.mark.parametrize(
    "pairs",
    [
        lambda a, b, c, i: ([a, hl.select(b, i)], [i, c]),
        lambda a, b, c, i: ([a, b], [i, hl.select(c, i)]),
        lambda a, b, c, i: ([a[:1], hl.select(b, count=i[2:3])], [i[2:3], c]),
        lambda a, b, c, i: ([a, hl.select(b, i)], [hl.select(i, [2, 1, 0]), c]),
        lambda a, b, c, i: ([a, hl.select(b, i)], [b, c]),
        lambda a, b, c, i: ([a, b], [hl.select(c, i), c]),
    ],
)
def test_a_list_may_not_write_what_another_pairs_selection_is_sure_to_use(stream, pairs):
    arrays = [Twin([0, 1, 2], memory_of(stream.device)).array for _ in range(4)]
    with pytest.raises(ValueError, match="writes memory that pair"):
        hl.copy(*pairs(*arrays), stream=stream)


def test_a_list_may_use_other_slices_of_an_array_that_it_selects_from(stream):
    pages = Twin([10, 11, 12, 13, 14], memory_of(stream.device))
    a = pages.array
    hl.copy([a[:1], hl.select(a, [1])], [a[4:], hl.select(a, [3])], stream=stream)
    stream.synchronize()
    assert pages.read().tolist() == [10, 11, 12, 11, 10]


def test_unequal_counts_fail_the_work(stream):
    memory = memory_of(stream.device)
    src, dst = Twin(np.ones(4), memory), Twin(np.zeros(4), memory)
    two, three = (Twin(np.array(count), memory).array for count in (2, 3))
    hl.copy(hl.select(src.array, count=two), hl.select(dst.array, count=three), stream=stream)
    with pytest.raises(hl.CallbackError, match="2 slices and its destination 3") as raised:
        stream.synchronize()
    assert isinstance(raised.value.__cause__, ValueError)
    dst.check()


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_an_index_that_changes_meanwhile_stays_in_bounds(where):
    device = hl.device(where)
    stream, stop = device.create_stream(), threading.Event()
    whole = Twin(np.zeros((3, 64, 64), "u1"), memory_of(device))
    ones = Twin(np.ones((64, 64), "u1"), memory_of(device))
    index = hl.empty(64, "int32", device, pinned=True).numpy()
    index[:] = 0

    def change():
        for value in itertools.takewhile(
            lambda _: not stop.is_set(), itertools.cycle([5, 64, 9, -1])
        ):
            hl.fill(index, value)

    (thread := threading.Thread(target=change)).start()
    try:
        for _ in range(100):
            hl.copy(ones.array, hl.select(whole.array[1], index), stream=stream)
        with contextlib.suppress(hl.CallbackError):
            stream.synchronize()
    finally:
        stop.set()
        thread.join()
    assert all(isinstance(it.__cause__, IndexError) for it in take_failures())
    assert set(np.flatnonzero(whole.read().reshape(192, 64).any(1)) - 64) <= {0, 5, 9}


def test_pages_of_one_array_change_places_as_through_a_temporary(device, rng):
    pages = Twin(noise(rng, (6, 300), "u4"), memory_of(device))
    take, put = [0, 1, 2, 5], [1, 2, 0, 4]
    prepare("queued", device, "copy", hl.select(pages.array, take), hl.select(pages.array, put))()
    pages.expected[put] = pages.expected[take]
    pages.check()


def test_an_index_is_read_before_the_copy_overwrites_it(device):
    table, values = (
        Twin(np.array(it), memory_of(device)) for it in ([3, 2, 1, 0], [90, 91, 92, 93])
    )
    prepare("queued", device, "copy", values.array, hl.select(table.array, table.array))()
    assert table.read().tolist() == [93, 92, 91, 90]


def test_a_selection_describes_itself_and_takes_indices_as_they_come():
    array, out = np.arange(24, dtype="f4").reshape(2, 4, 3), np.empty((2, 2, 3), "f4")
    for index in [3, 1], (3, 1), range(3, 0, -2), np.array([1, 9, 3], "i4")[::-2]:
        selection = hl.select(array, index, axis=-2)
        assert (selection.shape, selection.dtype) == ((2, 2, 3), np.float32)
        out[...] = 0
        hl.copy(selection, out)
        assert (out == array[:, [3, 1]]).all()
    assert repr(selection) == "<hostline.Selection of float32, shape (2, 2, 3), along axis -2>"
    for count in 2, np.int64(2):
        hl.copy(hl.select(array, count=count, axis=1), out)
        assert (out == array[:, :2]).all()
    hl.copy(hl.select(array, [], axis=1), out[:, :0])
    hl.copy([], [])


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"index": np.zeros(2)}, TypeError, "index has dtype float64"),
        ({"index": np.zeros(2, bool)}, TypeError, "index has dtype bool"),
        ({"index": [0.5]}, TypeError, "index"),
        ({"index": [True, False]}, TypeError, "index"),
        ({"index": np.zeros((2, 1), "i4")}, ValueError, r"index has shape \(2, 1\)"),
        ({"count": np.zeros(1, "f4")}, TypeError, "count has dtype float32"),
        ({"count": np.zeros(2, "i4")}, ValueError, "one element"),
        ({"count": 1.0}, TypeError, "count"),
        ({"count": 5}, IndexError, "count is 5"),
        ({"count": -1}, IndexError, "count is -1"),
        ({"axis": 2}, ValueError, "no axis 2"),
    ],
)
def test_bad_selections(keywords, error, message):
    with pytest.raises(error, match=message):
        hl.select(np.zeros((4, 3)), **keywords)


@pytest.mark.parametrize(
    ("operands", "error", "message"),
    [
        (
            lambda a, b: ([a[0], a[1]], [b[0]]),
            ValueError,
            "length 2, and the list of destinations 1",
        ),
        (lambda a, b: ([a[0]], b[0]), TypeError, "two lists"),
        (lambda a, b: ([a[0], a[1]], [b[0], b[1, :2]]), ValueError, r"pair 1.*shape \(4,\)"),
        (lambda a, b: ([a[0], a[1]], [b[0], b[1].view("u8")]), TypeError, "pair 1.*use convert"),
        (lambda a, b: ([a[0], None], [b[0], b[1]]), TypeError, "item 1"),
        (lambda a, b: ([a[0], a[1]], [b[0], b[0]]), ValueError, "writes memory that pair . writes"),
        (
            lambda a, b: ([a[0], b[0]], [b[0], b[1]]),
            ValueError,
            "pair 0 writes memory that pair 1 reads",
        ),
        (lambda a, b: (hl.select(a, [0]), b), ValueError, r"shape \(1, 4\)"),
    ],
)
def test_a_bad_list_writes_nothing(stream, operands, error, message):
    src, dst = (Twin(np.full((2, 4), it), memory_of(stream.device)) for it in (1.0, 2.0))
    with pytest.raises(error, match=message):
        hl.copy(*operands(src.array, dst.array), stream=stream)
    stream.synchronize()
    dst.check()


@pytest.mark.standin
@pytest.mark.parametrize("target", ["gpu", "pinned"])
def test_all_layers_take_one_launch_and_no_staging(cuda, rng, target):
    src, dst = (Twin(noise(rng, (32, 8, 256), "u2"), it) for it in ("gpu", target))
    index, stream = Twin(np.array([5, 0, 2], "i4"), "gpu"), cuda.create_stream()
    lists = [[hl.select(it.array[layer], index.array) for layer in range(32)] for it in (src, dst)]
    launches = cu.standin.calls("cuLaunchKernel")
    hl.copy(*lists, stream=stream)
    assert cu.standin.calls("cuLaunchKernel") == launches + 1
    stream.synchronize()
    dst.expected[:, index.expected] = src.expected[:, index.expected]
    dst.check()


@pytest.mark.parametrize("way", ["queued", "commands", "captured"])
def test_a_fill_writes_its_elements_and_no_others(device, rng, way):
    for memory in ["pageable"] if device.kind == "cpu" else ["gpu", "pinned", "pageable"]:
        for dtype, value in [("u1", 7), ("f2", -1.5), ("i4", 0), ("i8", -2), ("c16", 1 + 2j)]:
            whole, some = (strided(rng, (5, 33), dtype, memory) for _ in range(2))
            index, count = (Twin(np.array(it), memory_of(device)).array for it in ([30, 2, 9], 2))
            prepare(way, device, "fill", whole.array, value)()
            prepare(way, device, "fill", hl.select(some.array, index, count=count, axis=1), value)()
            whole.expected[...] = some.expected[:, [30, 2]] = value
            whole.check()
            some.check()


@pytest.mark.parametrize("value", [256, -1, 0.5, "1", [1, 2], None])
def test_a_fill_refuses_a_value_that_its_array_cannot_hold(value):
    array = np.ones(2, "u1")
    with pytest.raises((TypeError, ValueError), match="uint8|give a number"):
        hl.fill(array, value)
    assert array.tolist() == [1, 1]


@pytest.mark.parametrize("work", ["copy", "convert", "fill"])
def test_ctrl_c_ends_a_copy_of_many_minutes(run_script, work):
    def child(work):
        a, b = np.ones((2, 16, 1 << 20), "f4")
        many = np.zeros(1 << 20, "i4")
        steps = {
            "copy": lambda: hl.copy(hl.select(a, many), hl.select(b, many)),
            "convert": lambda: hl.convert(hl.select(a, many), hl.select(b, many), scale=0.5),
            "fill": lambda: hl.fill(hl.select(b, many), 1),
        }
        try:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            steps[work]()
        except KeyboardInterrupt:
            hl.copy(a * 3, b)
            print(b.min(), b.max())

    assert run_script(child, work, timeout=30).stdout.split() == ["3.0", "3.0"]


def test_a_list_may_not_write_its_own_scale():
    scale = np.ones(3)
    with pytest.raises(ValueError, match="pair 0 writes memory that pair 1 reads"):
        hl.convert([np.ones(3), np.ones(3)], [scale, np.zeros(3)], scale=scale)


def test_a_long_list_yields_to_a_signal_and_to_a_lack_of_memory(run_script):
    def child():
        import signal

        from support.isolated_objects import room_for

        class Last:
            def __dlpack__(self, **_):
                pytest.fail("the whole list was read")

        sources, destinations = (list(np.zeros((400_000, 1))) for _ in range(2))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt) as caught:
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            hl.copy([*sources[1:], Last()], destinations)
        assert "__dlpack__" not in [entry.name for entry in caught.traceback]
        with room_for(60 << 20), pytest.raises(MemoryError, match="a list of 400000 arrays"):
            hl.copy(sources, destinations)

    run_script(child)


def test_pairs_whose_indices_start_at_one_address_each_get_their_own():
    """The CPU reads an index once for neighbouring pairs, which is right only if it is the same."""
    numbers, rows = np.array([3, 1, 2, 0], np.int64), np.arange(4) * 10
    halves = numbers.view(np.int32)
    # Each differs from the one before in at most one way: its length, stride or dtype.
    indices = [numbers, numbers, numbers[:2], numbers[::2], numbers[:2], halves[:4:2], halves[:2]]
    outs = [np.zeros(len(index), rows.dtype) for index in indices]
    hl.copy([hl.select(rows, index) for index in indices], outs)
    assert [out.tolist() for out in outs] == [rows[index].tolist() for index in indices]

    outs = list(np.zeros((2, 4), rows.dtype))
    with pytest.raises(IndexError, match="pair 1.*index 3.* has 3 slices"):
        hl.copy([hl.select(rows, numbers), hl.select(rows[:3], numbers)], outs)
    wide = np.array([1 << 32], np.int64)
    with pytest.raises(IndexError, match=f"pair 1.*index {1 << 32}"):
        selections = [hl.select(rows, index) for index in (wide.view(np.int32)[::2], wide)]
        hl.copy(selections, list(np.zeros((2, 1), rows.dtype)))
