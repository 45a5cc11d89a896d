"""The `coterie` command, and what its subcommands do."""
