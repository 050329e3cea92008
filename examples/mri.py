"""Brain MRI slices with tumour masks (Buda, Saha and Mazurowski, 2019), as one Dataset per site.

The folder holds TCGA_SITE_PATIENT_DATE/NAME.tif, and beside each slice its NAME_mask.tif.
"""

import random
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor


class Slices(Dataset):
    def __init__(self, patients: list[Path], flip: bool):
        self.masks = sorted(mask for patient in patients for mask in patient.glob("*_mask.tif"))
        self.flip = flip

    def __len__(self):
        return len(self.masks)

    def __getitem__(self, index):
        path = self.masks[index]
        image = to_tensor(Image.open(path.with_name(path.name.replace("_mask", ""))))
        mask = to_tensor(Image.open(path))[0] > 0.5
        if self.flip and torch.rand(()) < 0.5:
            image, mask = image.flip(-1), mask.flip(-1)
        return image, mask


def by_site(path: str, seed: int):
    """Hold out a fifth of each site's patients, so that no patient is on both sides."""
    sites = {}
    for patient in sorted(Path(path).glob("TCGA_*")):
        sites.setdefault(patient.name.split("_")[1], []).append(patient)
    data = {"train": {}, "test": {}}
    for site, patients in sites.items():
        random.Random(seed).shuffle(patients)
        held_out = round(len(patients) / 5)
        data["train"][site] = Slices(patients[held_out:], flip=True)
        if held_out:
            data["test"][site] = Slices(patients[:held_out], flip=False)
    return data
