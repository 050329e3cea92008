"""Plain `nn.Module`s. Input shape and output count always come from the data."""
