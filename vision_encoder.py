"""The SigLIP tower and the projector."""
