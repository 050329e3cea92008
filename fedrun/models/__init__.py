"""The built-in models are plain `nn.Module`s. The data sets their input and output sizes."""
