# The data's own clients.
name: natural
