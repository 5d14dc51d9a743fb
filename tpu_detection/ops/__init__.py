"""Detection ops with static shapes."""
