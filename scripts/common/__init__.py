"""What the commands share: arguments, loading, files, data and prompts."""
