"""What `coterie doctor` looks at."""
