"""From the user's loaders to this replica's batches."""
