"""`harness.Trainer`, and the two ways in which it gets its stages: from a script's calls, and from `harness run`."""
