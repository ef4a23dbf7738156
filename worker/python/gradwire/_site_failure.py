"""How the process that speaks for a site passes its errors on to the site's other processes."""

from typing import NamedTuple

from gradwire.errors import Error


class SiteFailure(NamedTuple):
    """It keeps the type of gradwire's own errors, so that all processes take the same handler."""

    kind: type[Error]
    text: str

    @classmethod
    def of(cls, error: BaseException) -> "SiteFailure":
        kind = type(error) if isinstance(error, Error) else Error
        return cls(kind, str(error) or type(error).__name__)

    def error(self, speaker: int) -> Error:
        return self.kind(f"process {speaker}, which speaks for this site, failed: {self.text}")
