"""Dense, ring, paged and sparse attention."""
