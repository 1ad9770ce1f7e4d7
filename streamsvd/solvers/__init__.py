"""rs-RSVD, block Krylov, rank choice and their results."""
