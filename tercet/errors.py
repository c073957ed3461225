"""Every error that a model, an input or a provider list can cause."""


class Error(Exception):
    """Base class of Tercet's errors."""


class ModelError(Error):
    """The model cannot be read, or is not valid ONNX."""


class UnsupportedError(Error):
    """The model is valid, but no provider that may be used can run it."""


class InputError(Error, ValueError):
    """The inputs of a call do not suit the model."""


class OptionError(Error, ValueError):
    """A provider name or an option is unknown, or has a value that makes no sense."""


class ProviderError(Error):
    """A provider cannot be used on this machine, or its device failed."""


class ProviderWarning(UserWarning):
    """A listed provider was skipped, or has to work more slowly than it should."""


class NodeError(Exception):
    """Raised by an operator's definition. The caller adds which node it was."""


def require(condition: object, cause: str) -> None:
    if not condition:
        raise NodeError(cause)
