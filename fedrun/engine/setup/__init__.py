"""Everything that happens before the first round: building the parts and checking them."""
