"""What `coterie doctor` says of GPUs."""

from __future__ import annotations

from coterie._cuda import devices
from coterie._cuda.interface import UnavailableError
from coterie._errors import CoterieError, name_ranks
from coterie._gpu import routes
from coterie._runtime.protocol import GroupLike


def on_this_host() -> str:
    try:
        driver = devices.driver()
        lines = [f"{n}: {driver.gpu(n).name}" for n in range(driver.count())]
    except (UnavailableError, CoterieError) as error:
        return f"none can be used: {error}"
    if isinstance(nccl := devices.nccl(), str):
        return "\n".join([*lines, f"no NCCL, so all calls are staged: {nccl}"])
    major, rest = divmod(nccl.version, 10000)
    return "\n".join([*lines, f"NCCL {major}.{rest // 100}.{rest % 100}"])


def route(world: GroupLike) -> str | None:
    """The route if a host's ranks take its GPUs in turn, or None if no rank has one."""
    try:
        driver = devices.driver()
        gpu = driver.gpu(world.local_rank % max(driver.count(), 1))
        own = routes.identify(gpu)
    except (UnavailableError, CoterieError):
        own = None
    identities = world.all_gather_object(own)
    if lacking := [rank for rank, each in enumerate(identities) if each is None]:
        return None if len(lacking) == world.size else f"none: no GPU for {name_ranks(lacking)}"
    reason = routes.obstacle(world, b"".join(identities))
    return (
        f"staged, since {reason}" if reason else "NCCL, if each rank uses the GPU of its local_rank"
    )
