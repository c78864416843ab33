"""The exceptions that kernfold raises."""


class KernfoldError(Exception):
    """The base of every error that kernfold raises."""


class ValidationError(KernfoldError, ValueError):
    """A shape, name or value is wrong."""


class OperandError(ValidationError, TypeError):
    """A call that Python itself would refuse with a `TypeError`, which some programs catch."""


class ConstantConversionError(KernfoldError):
    """`constant` was given something that is not a concrete number."""


class UnsupportedError(KernfoldError):
    """The request is valid, but the chosen backend cannot carry it out."""


class BackendUnavailableError(KernfoldError):
    """A backend's device or library is missing on this machine."""


class ConvergenceError(KernfoldError):
    """An iterative solver stopped before it reached its tolerance."""
