"""Print the test C-index of lifelines' Cox model, fitted on all the training rows of each run.

python pooled_cox.py brca.csv RUN ...
"""

import sys

import numpy as np
import pandas as pd
from lifelines import CoxPHFitter

table = pd.read_csv(sys.argv[1]).drop(columns="pid")
for run in sys.argv[2:]:
    rows = np.load(f"{run}/partition.npz")
    # Some columns repeat others, so the fit needs a penalty.
    model = CoxPHFitter(penalizer=0.01).fit(table.iloc[rows["train_rows"]], "T", "E")
    print(run, round(model.score(table.iloc[rows["test_rows"]], "concordance_index"), 3))
