"""Give the prepared training rows to their clients, or to one client if they are pooled."""

from dataclasses import replace
from typing import cast

import numpy as np

from fedrun.config.schema import Settings
from fedrun.data.clients import partition
from fedrun.data.clients.owners import find_owners
from fedrun.data.clients.partition import Assignment
from fedrun.data.examples import Examples, Source
from fedrun.data.federated import FederatedData, Owners
from fedrun.data.prepare.labels import strata
from fedrun.errors import UsageError
from fedrun.support import console


def divide_among_clients(
    data: FederatedData,
    source: Source,
    classes: np.ndarray,
    fixed: Assignment | None,
    settings: Settings,
    pooled: bool,
) -> FederatedData:
    """Divide the training rows among the clients. `classes` has an entry for each source row."""
    train, seed, rows = cast(Examples, data.train), settings.data_seed, data.source_rows["train"]
    classes = classes[rows] if data.has_labels else strata(train.y, source.task)
    method = partition.resolve(settings.partition, data.has_labels, train.client is not None)
    if fixed and len(rows) != len(train):
        raise UsageError(
            f"partition={method.title} divides the rows that were read, and these texts are cut "
            "into more rows than that. Name each text's client with data.client instead."
        )

    def assign() -> Assignment:
        if fixed:
            return fixed.take(rows)
        return partition.assign_rows(method, classes, train.client, source.coarse, seed)

    def divide(data: FederatedData, assignment: Assignment) -> FederatedData:
        indices, offsets = assignment.sort_rows()
        remark = ", ".join(filter(None, [method.title, assignment.remark]))
        return replace(data, indices=indices, offsets=offsets, partition_remark=remark)

    # A pooled model needs a built-in partition only if it is scored client by client.
    assignment = None if pooled and method.is_built_in and not fixed else assign()
    names = None
    if method.traits.keeps_client_ids and train.client is not None:
        numbers = np.unique(train.client).tolist()
        names = [train.client_names[n] for n in numbers] if train.client_names else None
        data = replace(data, natural_clients=len(numbers))
    elif assignment and train.client is None:  # Names could be mistaken for the data's own ids.
        names = assignment.present_names
    data = replace(data, partition=method, preparation=replace(data.preparation, clients=names))
    if assignment and (unused := np.count_nonzero(assignment.owners == partition.NO_CLIENT)):
        console.warn(f"partition={method.title} gives {unused:,} training rows to no client.")

    def owners() -> Owners:
        return find_owners(divide(data, assignment or assign()), seed)

    if pooled or assignment is None:
        used = np.sort(assignment.sort_rows()[0]) if assignment else np.arange(len(train))
        offsets = np.array([0, len(used)])
        return replace(data, indices=used, offsets=offsets, find_owners=owners)
    return replace(divide(data, assignment), client_names=names, find_owners=owners)
