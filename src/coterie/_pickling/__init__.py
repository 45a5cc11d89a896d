"""Coterie's one way to pickle: by reference what the receiver has, and by value what it lacks.

    data = dumps(value)
    value = loads(data)

    buffers = []  # Out of band, as in `pickle`. The callback returns True to keep one in band.
    data = dumps(value, buffer_callback=buffers.append)
    value = loads(data, buffers=buffers)  # Arrays are views of `buffers`.

The result is an ordinary pickle of protocol 5, and `loads` is `pickle.loads`. Loading changes no
class or function that exists, and may be repeated, even after an exception cut it short.

| what is pickled                            | what the receiver gets                             |
|--------------------------------------------|----------------------------------------------------|
| plain data, importable classes, functions  | what `pickle` gives, at its speed                  |
| a script's or notebook's class or function | its own of that name and code, or else a copy      |
| a local class                              | its own if nothing tells them apart, or else a copy|
| a lambda or local function                 | a copy, with its closure and the globals it uses   |
| a class or script function that comes back | the original                                       |
| the global generator of `random`, NumPy or torch, as in `from random import random` | its own   |

A process keeps one copy of each class, the first that arrives.

The sender can't know what the receiver has, so a copy of each definition goes along, which is
loaded only if needed. If the copy can't be made, say because a method uses the global `world`,
only a receiver that needs it fails, with `pickle.UnpicklingError`. A sender that does know says so:

- `complete=True` is for a new worker, which has no definitions. All of them are pickled together
  with the data, and `dumps` raises if one can't be.
- `known=tokens` is for the way back: no copies of these definitions go along. The keys of
  `Pickler.sent` are the tokens of those that went out.

`Pickler` also pickles many values in turn, and can be subclassed. `dump_error` pickles exceptions
that `pickle` can't restore.
"""

from pickle import loads

from coterie._pickling.exceptions import BareError, dump_error
from coterie._pickling.pickler import Pickler, dumps

__all__ = ["BareError", "Pickler", "dump_error", "dumps", "loads"]
