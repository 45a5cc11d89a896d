"""torch and JAX. Importing one takes seconds on every rank, so each has a single job."""

import functools
import importlib.util
import sys

import numpy as np
import oracle
import pytest
from harness import SHM
from oracle import same, samples

import coterie
from coterie import _native
from coterie._arrays import tensors


def needs(library):
    return pytest.mark.skipif(not importlib.util.find_spec(library), reason=f"needs {library}")


def tensor_of(array):
    import torch

    if array.dtype == oracle.bfloat16:
        return torch.from_numpy(array.view("i2").copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def same_tensor(actual, expected, note=""):
    import torch

    if expected is None:
        return same(actual, None, note)
    assert type(actual) is torch.Tensor, (type(actual), note)
    assert actual.dtype == tensor_of(expected).dtype, (actual.dtype, note)
    plain = actual.view(torch.int16) if actual.dtype == torch.bfloat16 else actual
    same(plain.numpy().view(expected.dtype), expected, note)


def tensors_in_every_call(world, torch):
    cases = [(dtype, (4, 3)) for dtype in oracle.DTYPES[1:]] + [("f4", (0, 2)), ("f4", (9001, 2))]
    for dtype, shape in cases:
        xs = samples(world, dtype, shape)
        x, transposed = tensor_of(xs[world.rank]), tensor_of(xs[world.rank].T).T
        for name, call, expected in oracle.array_calls(world, xs, None):
            same_tensor(call(x), expected, name)
            same_tensor(call(transposed), expected, name)
            for turn in (lambda each: each, lambda each: each.T):
                out = None if expected is None else turn(tensor_of(turn(np.zeros_like(expected))))
                assert call(x, out=out) is out
                same_tensor(out, expected, name)
        same_tensor(x, xs[world.rank])
    same_tensor(world.all_reduce(torch.tensor(world.rank == 0), "all"), np.array(False))
    same_tensor(world.all_gather(torch.tensor(world.rank)), np.arange(2))
    same_tensor(world.all_reduce(torch.ones(1).expand(3)), np.full(3, 2, "f4"))
    same_tensor(world.all_reduce(torch.arange(5)[3:], async_op=True).wait(), np.array([6, 8]))
    out = torch.zeros(3, dtype=torch.int64)
    same_tensor(world.all_gather(world.rank, out=out, return_counts=True)[0], np.arange(2))
    x = torch.ones(2)
    world.all_reduce(x, out=x)
    assert x.resize_(1000)[:2].tolist() == [2, 2]


def tensors_beside_arrays(world, torch):
    rank = world.rank
    for dtype in ("f4", oracle.bfloat16):
        xs = samples(world, dtype, 5)
        x, check = (xs[1], same) if rank else (tensor_of(xs[0]), same_tensor)
        for name, call, expected in oracle.array_calls(world, xs, None):
            check(call(x), expected, name)
        same_tensor(world.broadcast(None if rank else x), xs[0])
        fused = world.all_reduce_many([tensor_of(xs[rank]), xs[rank]])
        same_tensor(fused[0], oracle.reduced(xs, "sum"))
        same(fused[1], oracle.reduced(xs, "sum"))
    words = np.array(["torch has no strings"])
    same(world.shift(words if rank == 0 else torch.ones(1)), words if rank else None)
    small = torch.arange(4.0).to(torch.float8_e4m3fn)
    assert world.broadcast(None if rank else small).float().tolist() == [0, 1, 2, 3]
    got = world.all_gather_object({"t": torch.full((2,), rank, dtype=torch.bfloat16)})
    assert [each["t"].tolist() for each in got] == [[0, 0], [1, 1]]


def autograd_is_never_misled(world, torch):
    weight, twos = torch.nn.Parameter(torch.ones(3)), np.full(3, 2, "f4")
    for _, call, _ in oracle.array_calls(world, [twos, twos], None):
        for arguments in ({"x": weight}, {"x": weight * 2}, {"x": twos, "out": weight}):
            with pytest.raises(ValueError, match=r"coterie\.torch"):
                call(**arguments)
    with pytest.raises(TypeError, match="only numbers"):
        world.all_reduce([weight, weight])
    same_tensor(world.all_reduce(weight.detach()), twos)
    with torch.no_grad():
        assert world.all_reduce(weight, out=weight) is weight
    with torch.inference_mode():
        same_tensor(world.all_reduce(weight), 2 * twos)
        inferred = torch.ones(3)
        same_tensor(world.all_reduce(inferred, out=inferred), twos)
    same_tensor(world.all_reduce(inferred), 2 * twos)

    factor = torch.ones(3)
    loss = (weight * factor).sum()
    world.all_reduce(factor, out=factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def lazy_and_odd_tensors(world, torch):
    z = torch.tensor([1 + 2j])
    same_tensor(world.all_reduce(z.conj()), np.array([2 - 4j], "c8"))
    same_tensor(world.all_reduce(z.conj().imag), np.array([-4], "f4"))
    for x, out in [(z, z.clone().conj()), (torch.ones(3), torch.ones(1).expand(3))]:
        with pytest.raises(ValueError, match="out is a"):
            world.all_reduce(x, out=out)
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    for x in (torch.ones(3, device="meta"), torch.ones(3).to_sparse(), freed):
        with pytest.raises(TypeError, match="x is"):
            world.all_reduce(x)
    with pytest.raises(TypeError, match="no memory of its own"):
        torch.vmap(world.all_reduce)(torch.ones(2, 3))


def look_alike_tensors(torch, rank):
    """All have two rows of two. They are new each time, and the plain ones come first."""
    x = torch.arange(4.0).view(2, 2) + rank
    z = torch.complex(x, x)
    freed = torch.ones(3, 2)[1:]
    freed.untyped_storage().resize_(0)

    class Subclass(torch.Tensor):
        pass

    plain = [x.to(each) for each in (torch.float32, torch.int32, torch.half, torch.bfloat16)]
    small = [x.byte(), x.byte().view(torch.uint4), x.bool(), x.to(torch.float8_e5m2)]
    lazy = [z, z.clone().conj(), torch._neg_view(x.clone()), torch._efficientzerotensor(2, 2)]
    graphs = [torch.nn.Parameter(x.clone(), False), torch.nn.Parameter(x.clone())]
    unaligned = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1).view(2, 2)
    views = [x.clone().T, torch.cat([x, x + 1])[2:], x[:1].expand(2, 2), unaligned.copy_(x)]
    others = [x.to("meta"), x.to_sparse(), x.to_mkldnn(), freed, x.clone().as_subclass(Subclass)]
    return [*plain, *small, *lazy, *graphs, *views, *others, x.clone().numpy()]


def repeated_calls_are_like_the_first(world, torch):
    def seen(value):
        if not isinstance(value, torch.Tensor):
            return repr(value)
        return type(value).__name__, value.dtype, value.shape, tensors.view(value, "", False)[0]

    def outcome(method, name, x, out):
        version = getattr(out, "_version", 0)
        try:
            result = method(name)(world, x, out=out)
        except (TypeError, ValueError) as error:
            return repr(error)
        return repr((seen(result), result is out, getattr(out, "_version", 0) > version))

    def outcomes(method):
        for name in ("all_reduce", "reduce", "broadcast", "all_to_all", "all_gather", "shift"):
            for x in look_alike_tensors(torch, world.rank):
                yield outcome(method, name, x, None)
                yield outcome(method, name, x, x)
            for out in look_alike_tensors(torch, world.rank):
                yield outcome(method, name, torch.ones(2, 2), out)

    def new_method(name):
        return _native.method(getattr(coterie.Group, name).__wrapped__, None, True)

    firsts = list(outcomes(new_method))
    for _ in range(2):
        assert list(outcomes(functools.partial(getattr, coterie.Group))) == firsts


def repeated_calls_run_no_python(world, torch):
    x, both = torch.ones(4, dtype=torch.bfloat16), torch.ones(8, dtype=torch.bfloat16)
    for _ in range(2):
        entered = []
        sys.setprofile(lambda frame, event, _, seen=entered: event == "call" and seen.append(frame))
        world.all_reduce(x, out=x)
        world.broadcast(x, out=x)
        world.all_gather(x, out=both)
        world.reduce_scatter(both, out=x)
        sys.setprofile(None)
    assert not entered
    assert x.tolist() == [16] * 4
    assert world.all_reduce(x, out=x, async_op=True).wait() is x


def shared_tensors(world, torch):
    for dtype in (torch.float32, torch.bfloat16, torch.int16):
        x = world.zeros(torch.Size([100, 50]), dtype)
        assert (type(x), x.dtype, x.shape, x.any()) == (torch.Tensor, dtype, (100, 50), False)
        assert _native.is_shared(x.view(torch.uint8).numpy())
        x += world.rank + 1
        assert world.all_reduce(x, out=x).unique().tolist() == [3]
    assert world.empty(0, torch.bool).shape == (0,)


@needs("torch")
def test_torch():
    def job(world):
        import torch

        tensors_in_every_call(world, torch)
        tensors_beside_arrays(world, torch)
        autograd_is_never_misled(world, torch)
        lazy_and_odd_tensors(world, torch)
        repeated_calls_are_like_the_first(world, torch)
        repeated_calls_run_no_python(world, torch)
        shared_tensors(world, torch)

    SHM.run(job, 2, timeout=80)


@needs("jax")
def test_jax():
    def job(world):
        import jax

        def same_jax(actual, expected, note=""):
            assert isinstance(actual, jax.Array) or expected is None, (type(actual), note)
            same(None if actual is None else np.asarray(actual), expected, note)

        rank = world.rank
        for dtype, shape in [("f4", (4, 3)), (oracle.bfloat16, 5), ("i1", (0, 2)), ("c8", 9001)]:
            xs = samples(world, dtype, shape)
            x = jax.device_put(xs[rank].copy())
            for name, call, expected in oracle.array_calls(world, xs, None):
                same_jax(call(x), expected, name)
            same_jax(x, xs[rank])
            same_jax(world.broadcast(None if rank else x), xs[0])
            same(world.all_reduce(x, out=np.empty_like(xs[0])), oracle.reduced(xs, "sum"))
            with pytest.raises(ValueError, match="read-only"):
                world.all_reduce(x, out=x)
        same_jax(world.all_reduce(jax.device_put(np.float32(2))), np.array(4, "f4"))
        with pytest.raises(coterie.CoterieError, match=r"coterie\.jax"):
            jax.jit(world.all_reduce)(1.0)

        # JAX would keep only 32 bits of these, or nothing.
        for sent in (np.array([2**40 + 1]), np.array([0.1]), np.array(["text"])):
            same(world.shift(x if rank else sent), sent if rank else None)
        jax.config.update("jax_enable_x64", True)
        same_jax(world.all_reduce(jax.device_put(np.array([0.1]))), np.array([0.2]))

    SHM.run(job, 2, timeout=80)
