"""The collectives' algorithms, each a pure function that writes one rank's list of steps."""
