"""Generating a long video: what it starts from, the sampler, and the files that it becomes."""
