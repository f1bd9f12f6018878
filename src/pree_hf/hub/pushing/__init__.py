"""Publishing a saved folder on the Hub."""
