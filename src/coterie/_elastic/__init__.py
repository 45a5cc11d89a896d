"""`coterie.elastic`, a library on `shrink` and `grow`."""
