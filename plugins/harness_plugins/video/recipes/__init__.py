"""What a training step computes: the loss, its random draws, error recycling and the optimizer."""
