"""RDMA, through libibverbs."""

class Fabric:
    """A rank's use of RDMA in one world."""
