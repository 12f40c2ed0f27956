"""The lab: measures the model and the product. Nothing but the command tree imports it."""
