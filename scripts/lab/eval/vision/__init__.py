"""`norn eval vision`."""
