"""All that knows the model: Wan's transformer, VAE and text encoder, and where their weights come from."""
