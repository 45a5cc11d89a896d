"""Ctrl-C between the calls and the arithmetic that make up one step."""

import itertools

import numpy as np
import pytest
from harness import SHM
from interrupting import interrupted

import coterie
from coterie.train import GradientSync, LossScaler


def test_an_interrupted_unscale_never_divides_twice():
    def job(world):
        refused = 0
        for moment in itertools.count():
            with world.subgroup([0]) as group:
                scaler, gradient = LossScaler(group, init_scale=4), np.full(1, 8.0)
                call = lambda s=scaler, g=gradient: s.unscale([g])  # noqa: E731
                if not interrupted(call, moment)[0]:
                    return refused
                if gradient[0] != 8:
                    with pytest.raises(coterie.ClosedError):
                        call()
                    refused += 1

    assert SHM.run(job, 1)[0] > 0


def test_an_interrupted_add_never_counts_a_gradient_twice():
    def job(world):
        for moment in itertools.count():
            with GradientSync(world, [np.zeros(1)], op="sum", accumulation_steps=2) as sync:
                sync.add(0, np.ones(1))
                sync.wait()
                call = lambda s=sync: s.add(0, np.ones(1))  # noqa: E731
                if not interrupted(call, moment)[0]:
                    return moment
                try:
                    call()
                except coterie.ClosedError:
                    continue
                assert sync.wait()[0] == 2

    assert SHM.run(job, 1)[0] > 5
