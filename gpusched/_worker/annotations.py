"""Since Python 3.14 an annotation is evaluated when it is read, as cloudpickle does."""

import sys
from types import FunctionType


def settle_annotations(value: object) -> None:
    """Turns a function's annotations into text if they name what only a type checker imports."""
    if sys.version_info >= (3, 14) and type(value) is FunctionType:
        import annotationlib

        try:
            value.__annotations__  # noqa: B018
        except Exception:
            text = annotationlib.Format.STRING
            value.__annotations__ = annotationlib.get_annotations(value, format=text)
