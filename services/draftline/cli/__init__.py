"""The `draftline` command. It is the only place where the services are wired together."""
