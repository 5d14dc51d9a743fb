"""Recognising images and labels by their content, whatever their file names."""
