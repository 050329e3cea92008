"""One round, in this order: `draw`, `train`, `aggregate` and `server`."""
