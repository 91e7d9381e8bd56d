"""Making agents, and getting them ready."""

import pytest

from depute import Agent, Hook, Model, Paused, SetupError, Tool
from depute.testing import ScriptedModel, call

TEAM = """
agents:
  desk: {model: "openai:a", delegates: [clerk]}
  clerk: {model: "claude:b", description: Looks., instructions: Look closely.}
"""


def test_a_whole_team_file_runs_on_a_scripted_model(tmp_path):
    (tmp_path / "team.yaml").write_text(TEAM)
    with ScriptedModel([call("agent_clerk", task="Look"), "Found.", "Here.", "Again."]) as model:
        assert Agent.from_file("team.yaml", model=model).run("Go") == "Here."
        assert Agent.from_file("team.yaml", model=model, agent="clerk").run("Go") == "Again."
    assert model.requests[-1].system == "Look closely."
    with pytest.raises(SetupError, match="has no agent `clark`"):
        Agent.from_file("team.yaml", model=model, agent="clark")


def test_warming_up_finds_a_missing_key_at_any_depth(server):
    Agent("openai:m").warm_up()
    clerk = Agent("groq:m", name="clerk", description="Looks.")
    with pytest.raises(SetupError, match="GROQ_API_KEY"):
        Agent("openai:m", delegates=[clerk]).warm_up()
    assert server.requests == []


def test_set_model_replaces_its_own_settings_and_keeps_the_agents(server):
    agent = Agent(settings={"temperature": 0.5})
    for options in ({"max_tokens": 7}, {}):
        agent.set_model("openai", "m", **options)
        agent.run("Go")
    sent = [(request["temperature"], request.get("max_tokens")) for request in server.requests]
    assert sent == [(0.5, 7), (0.5, None)]


def test_a_value_of_the_wrong_type_is_named():
    with pytest.raises(SetupError, match="`timeout`: invalid type"):
        Model("openai:m", timeout="3")


def test_context_is_used_or_refused():
    with pytest.raises(SetupError, match="takes no context"):
        Agent(ScriptedModel([])).run("Go", context="Facts.")
    with ScriptedModel([lambda request: request.system]) as model:
        assert Agent(model, context="optional").run("Go", context="Facts.") == "Context: Facts."


@pytest.mark.parametrize("form", [Tool.to_openai_chat, Tool.to_openai, Tool.to_anthropic])
def test_a_definition_makes_a_tool_that_the_caller_runs(form):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    made = Tool.from_definition(form(Tool("pay", "Pays.", schema)))
    assert (made.name, made.description, made.parameters) == ("pay", "Pays.", schema)
    with pytest.raises(Paused, match="`pay`"):
        Agent(ScriptedModel([call("pay", n=1)]), tools=[made]).run("Go")


def test_a_hook_knows_the_stage():
    stages = []

    class Watch(Hook):
        def before_model(self, context, request):
            stages.append(context.stage)

    model = ScriptedModel(["Nothing to do.", "Done."])
    Agent(model, planning={"temperature": 0}, hooks=[Watch()]).run("Go")
    assert stages == ["planning", "final_response"]
