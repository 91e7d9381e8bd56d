"""A model of one's own, which streams."""

from collections.abc import Iterator

from depute import Agent, Model, ModelRequest


def echo(request: ModelRequest) -> Iterator[str]:
    for word in request.messages[-1]["content"].split():
        yield f"{word} "


for event in Agent(Model.from_function(echo)).stream("Is anybody there?"):
    print(event)
