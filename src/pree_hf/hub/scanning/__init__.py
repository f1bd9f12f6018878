"""Looking for copies on the Hub by the marks in their weights."""
