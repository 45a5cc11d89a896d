"""How ranks find each other: launcher environments, the token, the rendezvous, hosts."""
