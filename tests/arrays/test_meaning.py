"""Whatever means more than its bytes, or has none, gives NumPy's answer or a named refusal."""

import ctypes
import weakref

import numpy as np
import pytest

import hostline as hl
from support.call_tools import put
from support.samples import assert_same, noise

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")

pytestmark = pytest.mark.filterwarnings("ignore")


class Wrapper(torch.Tensor):
    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), storage_offset=2)

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


class Lengths(np.ndarray):
    unit = "m"


class Proxy:
    def __init__(self, array, **own):
        vars(self).update(own, array=array)

    def __getattr__(self, name):
        return getattr(self.array, name)


class Exporter:
    def __init__(self, array):
        self.__dlpack__ = lambda **keywords: array.__dlpack__(**keywords)


def zero_gradient(x):
    x.requires_grad_()
    return torch.autograd.grad(x.sgn().sum(), x)[0][2:5]


def resized(nbytes):
    def make(x):
        part = x[2:]
        x.untyped_storage().resize_(nbytes)
        return part

    return make


def deleted(x):
    array = jax.numpy.array(x.numpy())
    array.delete()
    return array


def donated(x):
    array = jax.numpy.array(x.numpy())
    jax.jit(lambda a: a + 1, donate_argnums=0)(array)
    return array


REFUSED = {
    "zero tensors": zero_gradient,
    "wrapper subclass": Wrapper,
    "__torch_dispatch__": lambda x: torch.masked.masked_tensor(x, x > 1),
    "fake tensor": lambda x: torch._subclasses.FakeTensorMode().from_tensor(x)[2:],
    "nested": lambda x: torch.nested.nested_tensor([x, x]),
    "to_padded_tensor": lambda x: torch.nested.nested_tensor([x, x[1:]], layout=torch.jagged),
    "quantised": lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    "sparse_csr": lambda x: x.view(2, 3).to_sparse_csr(),
    "mkldnn": lambda x: x.to_mkldnn(),
    "meta tensor": lambda x: x.to("meta"),
    "uninitialised": lambda _: torch.nn.UninitializedParameter(),
    "0 bytes of the 24": resized(0),
    "20 bytes of the 24": resized(20),
    "mask": lambda x: np.ma.masked_equal(x.numpy(), 3),
    "x.filled": lambda _: np.ma.masked,
    "unit": lambda x: x.numpy().view(Lengths),
    "byte order": lambda x: x.numpy().astype(">f4"),
    "V4": lambda x: x.numpy().view("i2,i2").view(np.recarray),
    "deleted": deleted,
    "donated": donated,
    "key_data": lambda _: jax.random.key(0),
    "bits8": lambda x: x.view(torch.bits8),
    "autograd's zero": lambda x: Proxy(zero_gradient(x)),
    "resolve_neg": lambda x: Proxy(torch._neg_view(x)),
    "hides some": lambda x: Proxy(np.ma.masked_equal(x.numpy(), 3)),
    "units": lambda x: Proxy(x.numpy(), units="m"),
    "no memory at its address": lambda x: Exporter(zero_gradient(x).detach()),
    "whole number of bytes": lambda _: jax.numpy.ones(4, "int4"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_by_name_wherever_an_array_goes(name):
    x, cpu, out = REFUSED[name](torch.arange(6.0)), hl.device("cpu"), np.zeros(6, np.float32)
    uses = [
        lambda: hl.contiguous(x),
        lambda: hl.copy(out, x, stream=cpu.stream),
        lambda: hl.call(print, x),
        lambda: hl.call(print, out=x),
        lambda: hl.notify(print, x),
        lambda: cpu.create_command_buffer().fill(x, 0),
        lambda: cpu.allocator.allocate_buffer_copy(x),
    ]
    for use in uses:
        with pytest.raises((BufferError, TypeError), match=name):
            use()
    with pytest.raises(hl.CallbackError, match=name):
        hl.call(lambda: x, out=out)


@pytest.mark.parametrize(
    ("transform", "name"),
    [
        (torch.vmap, "vmap"),
        (torch.func.grad, "func.grad"),
        (torch.func.functionalize, "functional"),
    ],
)
def test_a_transforms_tensors_are_refused_with_the_remedy(transform, name):
    with pytest.raises(BufferError, match=f"{name}.*pure_callback"):
        transform(lambda x: hl.call(print, x[1:]))(torch.ones(2, 3))


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap])
def test_a_tracer_is_refused_with_the_remedy(transform):
    with pytest.raises(TypeError, match="tracer.*hostline.jax.pure_callback"):
        transform(lambda x: hl.call(print, x))(jax.numpy.ones(2))


def test_a_proxy_stands_for_its_tensor():
    x = torch.zeros(3, requires_grad=True)
    hl.copy(np.ones(3, np.float32), weakref.proxy(x))
    assert (x.tolist(), x._version) == ([1, 1, 1], 1)


def test_tensors_in_a_returned_list_are_read_as_any_other():
    out = np.zeros(2, np.int64)
    items = [torch.tensor(2.0, dtype=torch.bfloat16, requires_grad=True), torch.tensor(2**62 + 1)]
    hl.call(lambda: items, out=out)
    assert out.tolist() == [2, 2**62 + 1]


def test_a_mask_that_hides_nothing_is_no_mask():
    assert hl.call(np.mean, np.ma.masked_equal([1.0, 3.0], -999)).result() == 2


def test_a_pointer_is_no_array():
    for pointer in (ctypes.c_void_p(8), ctypes.pointer(ctypes.c_int(1)), ctypes.c_char_p(b"a")):
        assert hl.call(lambda given: given, pointer).result() is pointer
        with pytest.raises(TypeError, match="must be an array"):
            hl.asview(pointer)


def test_a_jax_array_outlives_its_donation():
    x = jax.numpy.arange(1000.0, device=jax.devices("cpu")[0])
    view = hl.asview(x)
    jax.jit(lambda a: a + 1, donate_argnums=0)(x).block_until_ready()
    assert_same(view, np.arange(1000, dtype=np.float32))


def test_a_jax_result_keeps_its_device_and_its_width(run_script):
    def child():
        import jax

        with jax.enable_x64(True):
            x = jax.device_put(jax.numpy.array([2**40 + 1]), jax.devices()[1])
        y = hl.contiguous(x)
        assert (y.devices(), y.dtype, y.tolist()) == (x.devices(), x.dtype, [2**40 + 1]), y
        mesh = jax.sharding.Mesh(jax.devices(), ["axis"])
        try:
            hl.asview(jax.device_put(1.0, jax.NamedSharding(mesh, jax.P())))
        except BufferError as error:
            print(error)

    result = run_script(child, env={"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"})
    assert "replicated; pass one shard" in result.stdout


def test_the_look_inside_a_container_is_bounded(cuda):
    looks = []

    class Item:
        def __getattr__(self, name):
            looks.append(self)
            raise AttributeError(name)

    hl.call(len, [[Item() for _ in range(300)] for _ in range(300)])
    assert 0 < len(set(looks)) <= 1024
    loop = [dict.fromkeys(range(100_000))]
    loop += [loop, {"deep": (put([1], cuda),)}]
    with pytest.raises(TypeError, match="holds a GPU array"):
        hl.call(len, loop)


def test_cupy_strides_that_its_export_loses():
    cupy = pytest.importorskip("cupy")
    values = noise((64,), "uint8")
    x = cupy.asarray(values)
    assert_same(hl.contiguous(x.view("int32")[::-2]), values.view("int32")[::-2])
    odd = cupy.ndarray(5, "int32", x.data, strides=(6,))
    assert_same(hl.contiguous(odd), np.ndarray(5, "int32", values, strides=(6,)))
