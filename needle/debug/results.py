"""What the tools that read a graph must be given."""

from needle.autograd import Tensor


def check_result(tool: str, given: object) -> None:
    if isinstance(given, Tensor):
        return
    if callable(given):
        fix = f"A graph is made by running the model or function: write {tool}(model(x))"
    else:
        fix = "Pass one result, such as the loss, before any .item() or .numpy()"
    raise TypeError(f"{tool} takes a tensor, not {type(given).__name__}. {fix}")
