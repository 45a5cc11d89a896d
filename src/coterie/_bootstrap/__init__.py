"""How ranks find each other: launcher environments, the token, the rendezvous, hosts."""

TRANSPORTS = ("auto", "shm", "tcp", "verbs")
