"""Files of rows and named columns."""
