"""The files of model=pretrained. The rest of fedrun reaches them only through `hooks.py`."""
