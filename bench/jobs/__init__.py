"""One module for each timed job."""
