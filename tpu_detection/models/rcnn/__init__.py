"""Faster, Mask and Keypoint R-CNN."""
