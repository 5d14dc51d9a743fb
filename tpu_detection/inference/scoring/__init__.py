"""Score and compare models and results files on labelled images."""
