"""`coterie bench`: times one collective over a range of sizes, and checks what it returns."""
