"""A plain NumPy optimizer, a model for it, and the serial run that sharded ones must match."""

import ml_dtypes
import numpy as np

SHAPES = {"table": (7, 3), "bias": (5,), "gain": (), "none": (0, 2), "wide": (2, 4), "half": (9,)}
DTYPES = {"wide": np.float64, "half": ml_dtypes.bfloat16}


def adam(param, grad, state, lr):
    state["t"] = t = state.get("t", 0) + 1
    state["m"] = m = 0.9 * state.get("m", 0) + 0.1 * grad
    state["v"] = v = 0.99 * state.get("v", 0) + 0.01 * grad * grad
    param -= lr * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.99**t)) + 1e-8)


def model(seed=0):
    """Small whole numbers, so that the averages of `gradients` are exact."""
    rng = np.random.default_rng(seed)
    return {
        name: np.array(rng.integers(-8, 8, shape), DTYPES.get(name, np.float32))
        for name, shape in SHAPES.items()
    }


def gradients(step, group=None):
    """They differ between ranks, and have the same average in a group of any size."""
    offset = 0 if group is None else 2 * group.rank - (group.size - 1)
    found = {name: np.array(x + offset, x.dtype) for name, x in model(100 + step).items()}
    if step % 2:
        del found["bias"]
    return found


def serial(steps, lr=0.1):
    params = model()
    exact = {name: x.astype("f4" if name == "half" else x.dtype) for name, x in params.items()}
    states = {name: {} for name in params}
    for step in range(steps):
        for name, grad in gradients(step).items():
            flat = exact[name].reshape(-1)
            adam(flat, grad.reshape(-1).astype(flat.dtype), states[name], lr)
    return {name: x.astype(params[name].dtype) for name, x in exact.items()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        assert (found[name].dtype, found[name].shape) == (x.dtype, x.shape), name
        assert found[name].tobytes() == x.tobytes(), name
