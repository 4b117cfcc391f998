"""`epd scale`."""

from typing import Annotated

from typer import Argument

from epd.cli import options


def scale(
    topology: Annotated[str, Argument(help="Counts and roles, such as 2E1P1D.")],
    url: options.Url = options.DEFAULT_URL,
    api_key: options.ApiKey = None,
) -> None:
    """Change a running server's topology. Open requests go on.

    \b
    Example: epd scale 1E1P2D
    """
    from epd.cli.remote import show_cluster

    show_cluster(url, api_key, scale_to=topology)
