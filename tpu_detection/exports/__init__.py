"""Write a trained detector for other runtimes, and run what was written."""
