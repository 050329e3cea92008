"""Finds, downloads, decodes and caches the files that data comes from."""
