"""What every progress bar can do, and the one that does nothing."""

import abc
from typing import Any, Self


class BaseProgressBar(abc.ABC):
    """What every progress bar can do. As a context manager, it closes itself."""

    @abc.abstractmethod
    def update(self, n: int = 1) -> None:
        """Advances by `n` steps."""

    @abc.abstractmethod
    def set_postfix(self, /, **metrics: Any) -> None:
        """Shows these values in place of the previous ones. It waits for any JAX array."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Goes back to step 0, with no values shown."""

    @abc.abstractmethod
    def close(self) -> None:
        """Shows the final state and stops. Closing again does nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class NullProgressBar(BaseProgressBar):
    """Shows nothing, and never waits for the device.

    Examples:
        >>> with gg.metrics.NullProgressBar() as bar:
        ...     bar.set_postfix(loss=0.5)
    """

    def update(self, n: int = 1) -> None:
        pass

    def set_postfix(self, /, **metrics: Any) -> None:
        pass

    def reset(self) -> None:
        pass

    def close(self) -> None:
        pass
