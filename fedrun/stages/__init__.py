"""The built-in stages: compression, attacks, privacy and aggregation of the clients' updates."""
