"""Which ranks should share a host, given their traffic."""
