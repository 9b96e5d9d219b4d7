"""Data-free knowledge transfer: the training dataset, its labels, the trainer and guidance calibration."""
