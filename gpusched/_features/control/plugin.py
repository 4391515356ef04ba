"""Lets every run take orders."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpusched._engine.protocols import Hook
    from gpusched._model.orders import Order
    from gpusched._record.folder import RunFolder
    from gpusched._study.parts import Parts


def make_hook(parts: "Parts") -> "Hook":
    from gpusched._features.control.server import Control

    return Control(parts)


def give_order(folder: "RunFolder", order: "Order") -> str:
    from gpusched._features.control import client

    return client.give_order(folder, order)
