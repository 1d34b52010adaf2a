"""Several processes: who they are, how they talk, how replicas agree, and starting them again."""
