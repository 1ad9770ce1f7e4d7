"""Speed against peers, and the thesis's experiments."""
