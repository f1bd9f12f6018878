from suspect_fixtures import _marked, innocent, keys, marked, serve, stolen  # noqa: F401
