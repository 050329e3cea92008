"""Finding, downloading, decoding and caching the files that data comes from."""
