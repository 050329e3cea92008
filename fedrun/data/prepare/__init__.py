"""The steps that turn examples as they were read into inputs and targets of a model."""
