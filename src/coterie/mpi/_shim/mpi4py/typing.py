"""mpi4py's type aliases, for annotations that are evaluated."""

from typing import Any

Buffer = Bottom = InPlace = Aint = Count = Displ = Offset = TypeSpec = TargetSpec = Any
BufSpec = BufSpecB = BufSpecV = BufSpecW = SupportsBuffer = SupportsDLPack = SupportsCAI = Any
