name: natural
