"""The plugin's one error."""


class SetupError(ValueError):
    """The topics' file, the messages and the filter do not fit together. It names the cause and the remedy."""
