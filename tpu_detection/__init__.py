"""torchvision's R-CNN detectors with static shapes, for TPUs."""
