"""`coterie status`: asks the ranks of a running job which calls they are in, and judges."""
