"""Fits what Norn adds to a donor, one layer at a time. `norn convert` and `norn train distill` share it."""
