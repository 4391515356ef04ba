"""Listens to what libraries log. Nothing here imports one, or anything but the standard library."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from gpusched._worker import logged
from gpusched._worker.logged import publish


def _after(owner: Any, name: str, action: Callable[..., None]) -> None:
    """Call the action with the same arguments, once the library's own function has returned."""
    if (original := getattr(owner, name, None)) is None:
        return  # With such a version, the run says that the metric never appeared.

    @wraps(original)
    def followed(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        action(*args, **kwargs)
        return result

    setattr(owner, name, followed)


def watch_lightning(call: Any) -> None:
    """`self.log` is called for each batch. Its epoch's value is read where EarlyStopping does."""
    published: dict[str, object] = {}

    def on_hook(trainer: Any, hook: str, *_: Any, **options: Any) -> None:
        ends_epoch = hook == "on_train_epoch_end" and options.get("monitoring_callbacks")
        if hook == "on_train_start":
            publish(logged.LIGHTNING, {logged.BEGINS: 0})
        elif ends_epoch or hook in ("on_validation_end", "on_test_end"):
            metrics = trainer.callback_metrics.items()
            new = {name: value for name, value in metrics if published.get(name) is not value}
            published.update(new)
            if not trainer.sanity_checking:
                publish(logged.LIGHTNING, new, trainer.current_epoch)

    _after(call, "_call_callback_hooks", on_hook)


def watch_keras(keras: Any) -> None:
    """Each `fit` has a History, which comes after the callbacks that may add to the logs."""

    def on_epoch_end(_: object, epoch: int, logs: Any = None) -> None:
        publish(logged.KERAS, logs or {}, epoch)

    history = getattr(getattr(keras, "callbacks", None), "History", None)
    _after(history, "on_train_begin", lambda *_, **__: publish(logged.KERAS, {logged.BEGINS: 0}))
    _after(history, "on_epoch_end", on_epoch_end)


def watch_transformers(callbacks: Any) -> None:
    def on_log(_: object, args: Any, state: Any, control: Any, logs: Any, **__: Any) -> None:
        publish(logged.TRANSFORMERS, logs, state.global_step)

    _after(getattr(callbacks, "CallbackHandler", None), "on_log", on_log)


def watch_summary_writer(writer: Any) -> None:
    def add_scalar(
        _: object, tag: str, scalar_value: Any, global_step: Any = None, *__: Any, **___: Any
    ) -> None:
        publish(logged.TENSORBOARD, {tag: scalar_value}, global_step)

    def add_scalars(
        _: object,
        main_tag: str,
        tag_scalar_dict: Any,
        global_step: Any = None,
        *__: Any,
        **___: Any,
    ) -> None:
        metrics = {f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}
        publish(logged.TENSORBOARD, metrics, global_step)

    _after(writer.SummaryWriter, "add_scalar", add_scalar)
    _after(writer.SummaryWriter, "add_scalars", add_scalars)
