"""Evidence for others: making a claim, and checking one."""
