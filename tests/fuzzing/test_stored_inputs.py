"""The inputs that the fuzzer starts from, among them all that once broke a parser in Python."""

import random

import pytest
from fuzzing import parsers


@pytest.mark.parametrize("name", parsers.TARGETS)
def test_stored_and_random_inputs(name):
    stored, draw = parsers.stored(name), random.Random(0)
    assert stored
    for data in [*stored, *(draw.randbytes(40) for _ in range(200))]:
        try:
            parsers.TARGETS[name](data)
        except BaseException as error:
            error.add_note(f"The input was {data.hex()}")
            raise
