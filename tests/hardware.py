"""Made-up hosts with many cores, as a topology and as Linux would show them."""

import pathlib

from coterie._plans.topology import Topology


def made_up_host(sockets, caches, cores, order=list):
    """A rank on each core. Each socket is a NUMA node, with `caches` of so many `cores`."""
    cpus = order(list(range(sockets * caches * cores)))
    domains = [(cpu // (caches * cores), cpu // (caches * cores), cpu // cores) for cpu in cpus]
    return Topology.of([0] * len(cpus), domains=domains)


def write_sysfs(folder, sockets, caches, cores, threads=1):
    """Of such a host. CPUs are numbered as Linux does: all first threads, then all second ones."""
    total = sockets * caches * cores

    def sharing(core, count):
        starts = (core // count * count + thread * total for thread in range(threads))
        return ",".join(f"{cpu}-{cpu + count - 1}" if count > 1 else str(cpu) for cpu in starts)

    for cpu in range(total * threads):
        core = cpu % total
        files = {
            "topology/thread_siblings_list": sharing(core, 1),
            "topology/core_siblings_list": sharing(core, caches * cores),
            f"node{core // (caches * cores)}/cpulist": sharing(core, caches * cores),
            "cache/index2/shared_cpu_list": sharing(core, 1),
            "cache/index3/shared_cpu_list": sharing(core, cores),
        }
        for name, cpus in files.items():
            path = pathlib.Path(folder, f"devices/system/cpu/cpu{cpu}", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(cpus + "\n")
    return str(folder)
