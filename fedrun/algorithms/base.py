"""Released plug-ins import these from here. Their home is `fedrun.contracts`."""

from fedrun import Algorithm, Clients, Server, Update

__all__ = ["Algorithm", "Clients", "Server", "Update"]
