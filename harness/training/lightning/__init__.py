"""The Trainer, the strategy and the loops. Only this package uses private names of Lightning and torchmetrics."""
