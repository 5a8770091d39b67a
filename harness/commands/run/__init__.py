"""Running a pipeline: `job` leads from its checks, through its ranks, to its summary."""
