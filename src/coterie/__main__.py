"""`python -m coterie`, the same as the `coterie` command."""

from coterie._tools.cli import main

if __name__ == "__main__":
    main()
