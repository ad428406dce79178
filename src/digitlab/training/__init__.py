"""The training loop, the train step, augmentation and optimizers. Independent of MLflow."""
