"""The exceptions that gradwire raises."""


class Error(Exception):
    """The base of them all; by itself, a refusal such as a model that does not match its job."""


class ArgumentError(Error, ValueError):
    """A bad argument, which the message names. The call changed nothing."""


class OutOfRange(ArgumentError, IndexError):
    """An index beyond the ends of a replay table."""


class DataError(Error, ValueError):
    """Bytes that are damaged, or weights that differ from the server's."""


class Timeout(Error, TimeoutError):
    """A wait ran out. The message names the server or the ranks that were awaited."""


class ConvergenceWarning(RuntimeWarning):
    """Sinkhorn balancing stopped at its cap on sweeps. The message gives its error."""
