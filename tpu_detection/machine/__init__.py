"""What this machine has: its chips, packages and variables. Nothing here imports torch."""
