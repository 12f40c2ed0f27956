"""The generation core of `norn chat`, `norn serve` and `norn duet`."""
