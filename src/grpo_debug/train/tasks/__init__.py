"""What there is to learn: a policy, prompts, and rewards."""
