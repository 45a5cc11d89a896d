"""Whole programs for any number of ranks, each written for Coterie and for mpi4py.

A module has `STEPS`, and the functions `with_coterie` and `with_mpi`. Both take the world, a seed
for the input and a number of steps, and return this rank's answer as a vector.
"""

from types import ModuleType

from ranks.programs import particles, sample_sort, sgd, solver, task_farm

PROGRAMS: dict[str, ModuleType] = {
    "solver": solver,
    "particles": particles,
    "sample_sort": sample_sort,
    "task_farm": task_farm,
    "sgd": sgd,
}
