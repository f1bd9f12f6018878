"""Keys in, responses out: one interface for every kind of suspect."""
