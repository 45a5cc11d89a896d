"""`coterie run --trace`: ranks keep their journals in memory that the launcher reads last."""
