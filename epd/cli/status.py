"""`epd status`."""

from epd.cli import options


def status(url: options.Url = options.DEFAULT_URL, api_key: options.ApiKey = None) -> None:
    """Show a running server's workers, and what each holds.

    \b
    Example: epd status --url http://127.0.0.1:8001
    """
    from epd.cli.remote import show_cluster

    show_cluster(url, api_key)
