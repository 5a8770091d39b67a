"""What a run folder records about its run, and what follows from that for the next start."""
