"""From responses to a verdict."""
