"""Files and overrides as one tree of typed text: reading, merging and resolving references."""
