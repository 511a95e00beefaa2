"""The client's exceptions. Each message is the one that the command prints."""


class ClientError(Exception):
    """A request was wrong, or the cluster refused it or could not be reached."""


class NotFoundError(ClientError):
    """There is no such job, or no such namespace."""
