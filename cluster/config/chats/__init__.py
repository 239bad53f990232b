"""The defaults and options for how a pod renders chats and parses their answers."""
