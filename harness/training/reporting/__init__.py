"""What a stage tells people: loggers, the progress bar and saved predictions."""
