"""Unsupervised domain adaptation: distribution shift detection, pseudo-labels and self-training."""
