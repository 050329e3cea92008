"""Refusals that several algorithms share. Each names the setting that would help."""

from fedrun import Settings, Setup, UsageError


def require_classes(setup: Setup, method: str) -> None:
    if not setup.classes:
        raise UsageError(
            f"{method} needs one class for each row, and a model with a logit for each class. "
            "Choose another algorithm for this task."
        )


def require_hidden_layers(setup: Setup, method: str) -> None:
    if setup.layout.mask(setup.layout.head).all():
        is_pretrained = "tune" in setup.settings.model.declaration.settings
        remedy = {"model.tune": "lora"} if is_pretrained else {"model": "mlp"}
        raise UsageError(f"{method} needs a model that trains layers before its last.", remedy)


def refuse_running_statistics(setup: Setup, method: str) -> None:
    for name, layer in setup.model.named_modules():
        if getattr(layer, "track_running_stats", False):
            raise UsageError(
                f"{method} runs several different models, and they would all share the running "
                f"statistics of the layer {name}. Use a model without such statistics."
            )


def require_plain_server(settings: Settings, method: str) -> None:
    server = settings.server
    if (server.optimizer, server.lr, server.momentum) != ("sgd", 1, 0):
        remedy = {"server.optimizer": "sgd", "server.lr": 1, "server.momentum": 0}
        raise UsageError(f"{method} only takes means, and has no server optimiser.", remedy)


def refuse_compression(settings: Settings, reason: str) -> None:
    if not settings.compress.traits.changes_nothing:
        raise UsageError(f"{reason}, so it cannot be used with compress=.", {"compress": "none"})
