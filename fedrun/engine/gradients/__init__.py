"""The objectives, which compute the gradients of several clients' losses at once."""
