"""`coterie status`: asks a running job's ranks which calls they are in, and diagnoses stalls."""
