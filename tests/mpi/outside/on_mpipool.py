"""mpipool's two interfaces, with lambdas, large results and errors."""

import numpy as np
from mpipool import MPIExecutor, MPIPool

with MPIExecutor() as executor:
    executor.workers_exit()
    assert list(executor.map(lambda n: n + 5, range(100))) == list(range(5, 105))
    assert executor.submit(np.ones, 1_000_000).result().sum() == 1_000_000
    assert isinstance(executor.submit(divmod, 1, 0).exception(), ZeroDivisionError)
    print("MPIExecutor passed")

with MPIPool() as pool:
    pool.workers_exit()
    assert pool.starmap(pow, [(2, n) for n in range(10)]) == [2**n for n in range(10)]
    print("MPIPool passed")
