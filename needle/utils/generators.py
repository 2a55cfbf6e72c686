"""Wraps functions whose body runs later, a step at a time: generators and coroutines."""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, Self

Function = Callable[..., Any]


class _Steps(Generator[Any, Any, Any]):
    """A generator or an awaitable, which is resumed as `call(method, *arguments)`."""

    def __init__(self, steps: Any, call: Function) -> None:
        self.steps, self.call = steps, call

    def send(self, value: Any) -> Any:
        return self.call(self.steps.send, value)

    def throw(self, *error: Any) -> Any:
        return self.call(self.steps.throw, *error)

    def __await__(self) -> Self:
        return self


def stepwise(function: Function, new_caller: Callable[[], Function]) -> Function | None:
    """A function of the same kind, each run of which takes its steps through a new caller.

    For an ordinary function, it is None.
    """

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from _Steps(function(*args, **kwargs), new_caller()))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await _Steps(function(*args, **kwargs), new_caller())

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        items, call = function(*args, **kwargs), new_caller()
        step = items.asend(None)
        while True:
            try:
                item = await _Steps(step, call)
            except StopAsyncIteration:
                return
            try:
                step = items.asend((yield item))
            except BaseException as error:
                step = items.athrow(error)

    if inspect.isgeneratorfunction(function):
        return generator
    if inspect.iscoroutinefunction(function):
        return coroutine
    return async_generator if inspect.isasyncgenfunction(function) else None
