"""`python -m coterie`, the same as the `coterie` command."""

from coterie._cli import main

if __name__ == "__main__":
    main()
