"""Dataset loading, preprocessing and train/validation splitting."""
