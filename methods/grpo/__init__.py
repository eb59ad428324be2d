"""Group relative policy optimisation: learning from the rewards of sampled answers."""
