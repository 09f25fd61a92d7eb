"""Arrays of NumPy, torch, JAX and CuPy, in and out."""

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.samples import ALL_TYPES, NUMPY_TYPES, assert_same, noise, on

WHERE = ["cpu", "cuda"]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def jax():
    return pytest.importorskip("jax")


@pytest.fixture(scope="module")
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("name", NUMPY_TYPES)
def test_numpy_takes_any_strides_through_dlpack(name):
    values = noise((4, 6), name)[::-1, ::2].T
    taken = np.from_dlpack(hl.asview(values))
    assert np.shares_memory(taken, values)
    assert_same(taken, values)


@pytest.mark.parametrize("name", ALL_TYPES)
def test_a_numpy_transpose_is_a_numpy_array(name):
    values = noise((2, 3, 4), name)
    result = hl.transpose(values, [2, 0, 1])
    assert type(result) is np.ndarray and result.flags.c_contiguous and result.flags.writeable
    assert_same(result, values.transpose(2, 0, 1))


def test_other_arrays_give_a_view_on_their_device(device):
    values = noise((2, 3), "int32")
    result = hl.transpose(on(device, values))
    assert (type(result), result.device, result.strides) == (hl.BufferView, device, (8, 4))
    assert_same(result, values.T)
    assert type(hl.contiguous(memoryview(values))) is hl.BufferView
    out = np.empty((3, 2), np.int32)
    assert hl.transpose(on(device, values), out=out) is out
    assert_same(out, values.T)


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_torch_type_makes_a_round_trip(torch, where):
    bits = torch.from_numpy(noise((3, 32), "uint8")).to(where)
    names = [*ALL_TYPES, "complex32", "float4_e2m1fn_x2"]
    for name in [name for name in names if hasattr(torch, name)]:
        tensor = (bits & 1 if name == "bool" else bits).view(getattr(torch, name))
        view = hl.asview(tensor)
        assert str(view.dtype) == str(hl.empty(1, tensor.dtype, tensor.device).dtype) == name
        # torch 2.8 has these types, but not in its DLPack.
        if torch.__version__ >= (2, 9) or not name.startswith(("float8", "float4")):
            back = torch.from_dlpack(view)
            assert (back.dtype, back.data_ptr()) == (tensor.dtype, tensor.data_ptr())
        twice = hl.transpose(hl.transpose(tensor))
        assert (type(twice), twice.dtype, twice.device) == (torch.Tensor, tensor.dtype, bits.device)
        assert torch.equal(twice.view(torch.uint8), tensor.view(torch.uint8))


@pytest.mark.parametrize("where", WHERE)
def test_torch_tensors_as_users_hold_them(torch, where):
    base = torch.arange(24.0, device=where).reshape(4, 6)
    tensors = [base.T[1::2, 1:], base[2, 3], base[:0], base[0].expand(3, 6)]
    tensors += [torch.nn.Parameter(base.clone()), base.clone().requires_grad_() * 2]
    with torch.inference_mode():
        tensors.append(base + 1)
    for tensor in tensors:
        result = hl.contiguous(tensor)
        assert result.is_contiguous() and torch.equal(result, tensor)


def test_a_tensor_whose_memory_is_not_its_values_is_refused(torch):
    values = torch.tensor([1 + 2j, 3 + 4j])
    refused = {
        "resolve_conj": values.conj(),
        "resolve_neg": values.conj().imag,
        "no strided memory": torch.eye(2).to_sparse(),
        "no strided memory to share": torch.empty(2, device="meta"),
    }
    for remedy, tensor in refused.items():
        with pytest.raises(BufferError, match=remedy):
            hl.asview(tensor)


def test_a_torch_without_the_exchange_table_works(torch, monkeypatch):
    monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)
    tensor = torch.arange(6.0, requires_grad=True).reshape(2, 3)
    assert torch.equal(hl.transpose(tensor), tensor.T)


def test_torch_is_not_given_negative_strides(torch):
    with pytest.raises(BufferError, match="hl.contiguous"):
        torch.from_dlpack(hl.asview(np.arange(4))[::-1])


@pytest.mark.parametrize("where", WHERE)
def test_torch_takes_a_buffers_capsule_and_keeps_it_alive(torch, where):
    tensor = torch.from_dlpack(hl.Buffer(24, torch.device(where)).to_dlpack(torch.int32, (2, 3)))
    assert tensor.device.type == where
    assert (tensor + 1).tolist() == [[1] * 3] * 2


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["bool", "int32", "bfloat16", "float8_e4m3fn", "complex64"])
def test_jax_arrays_are_read_only_sources(jax, where, name):
    values = noise((3, 5), name)
    array = jax.device_put(values, jax.devices(where)[0])
    result = hl.transpose(array)
    assert isinstance(result, jax.Array) and result.devices() == array.devices()
    assert_same(np.asarray(result), values.T)
    assert_same(np.asarray(jax.numpy.from_dlpack(on(where, values))), values)
    with pytest.raises(ValueError, match="read-only"):
        hl.copy(values, array)


def test_a_jax_result_is_ready_even_on_a_named_stream(jax, device):
    values = noise((300, 500), "int32")
    result = hl.transpose(
        jax.device_put(values, jax.devices("cpu")[0]), stream=device.create_stream()
    )
    assert_same(np.asarray(result), values.T)


def test_torch_streams_and_graphs(torch):
    source, stream = torch.zeros(64, 32, device="cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert hl.current_stream("cuda") == hl.as_stream(stream)
        torch.cuda._sleep(50_000_000)
        source += 1
        other = hl.device("cuda").create_stream()
        result = hl.transpose(source, stream=other)
    other.synchronize()
    assert result.sum().item() == 64 * 32
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = hl.transpose(source * 2)
    source.normal_()
    graph.replay()
    assert torch.equal(result, source.T * 2)


def test_cupy_streams_and_graphs(cupy):
    values = np.arange(24.0).reshape(4, 6)
    source, out = cupy.asarray(values), cupy.empty((6, 4))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        assert hl.current_stream("cuda") == hl.as_stream(stream)
        result = hl.transpose(source[::-1])
        assert type(result) is cupy.ndarray
        assert_same(result.get(), values[::-1].T)
        assert cupy.asarray(hl.asview(source)).data.ptr == source.data.ptr
        stream.begin_capture()
        hl.transpose(source, out=out)
        graph = stream.end_capture()
        source.set(values * 3)
        graph.launch(stream)
        assert_same(out.get(), values.T * 3)


def test_cuda_core_buffers_streams_and_graphs(cuda):
    core = pytest.importorskip("cuda.core")
    with cu.context(cuda.index):
        (gpu := core.Device(cuda.index)).set_current()
        stream, out = gpu.create_stream(), cu.pinned(8, np.int8)
        buffer = gpu.allocate(8, stream=stream)
        buffer.fill(3, stream=stream)
        assert hl.call(np.sum, buffer, stream=stream).result() == 24
        builder = stream.create_graph_builder().begin_building()
        hl.call(np.negative, buffer, out=out, stream=builder)
        graph = builder.end_building().complete()
        buffer.fill(5, stream=stream)
        graph.launch(stream)
        stream.sync()
        assert out.tolist() == [-5] * 8
