"""Tables, turnover, survival, plasticity, statistics and the review queues, computed from a project."""
