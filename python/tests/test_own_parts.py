"""What a program brings of its own: storage, a model, the conversation, a team file's text."""

import asyncio
import json
import threading
from pathlib import Path

import pytest
from ways import said

from depute import (
    Agent,
    Conflict,
    CustomJournal,
    JournalError,
    Model,
    Paused,
    ProviderError,
    ProviderResponse,
    RunError,
    SetupError,
    Tool,
    Usage,
    tool,
)
from depute.testing import ScriptedModel, assert_replays, call

GPT = "openai:gpt-test"
PAY = call("pay", cents=5)


class DictJournal(CustomJournal):
    def __init__(self):
        self.logs, self.infos, self.holders = {}, {}, {}

    def append_entries(self, change):
        run = change.info["run"]
        change.check(len(self.logs.get(run, ())), self.holders.get(run))
        self.logs.setdefault(run, []).extend(change.entries)
        self.infos[run] = change.info
        self.holders[run] = change.writer if change.info["status"] == "running" else None

    def release_run(self, run_id, writer):
        if self.holders.get(run_id) == writer:
            self.holders[run_id], self.infos[run_id]["status"] = None, "interrupted"

    def load_entries(self, run_id):
        return self.logs.get(run_id, [])

    def list_runs(self, status, session, limit):
        infos = [info for info in reversed(self.infos.values()) if status in (None, info["status"])]
        return [info for info in infos if session in (None, info["session"])][:limit]

    def delete_runs(self, run_ids):
        if any(map(self.holders.get, run_ids)):
            raise Conflict("it is running")
        known = self.logs.keys() & run_ids
        for run in known:
            del self.logs[run], self.infos[run]
        return len(known)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(cents: int) -> str:
        """Pay."""
        paid.append(cents)
        return f"Paid {cents}."

    return pay


def raised(kind, run):
    with pytest.raises(kind) as caught:
        run.result()
    return caught.value


def statuses(journal):
    return [run.status for run in journal.runs()]


def test_a_custom_journal_keeps_a_pause_and_takes_one_approval(pay, paid):
    journal = DictJournal()
    agent = Agent(ScriptedModel([PAY, "Settled."]), tools=[tool(approval=True)(pay)])
    pause = raised(Paused, agent.prepare("Go.", journal=journal))
    run, id = pause.run_id, pause.waiting[0].id
    assert (statuses(journal), journal.load(run).waiting) == (["paused"], pause.waiting)

    async def race():
        racers = [agent.resume(run, journal=journal, approve=[id]) for _ in range(4)]
        return await asyncio.gather(*racers, return_exceptions=True)

    ends = asyncio.run(race())
    assert sorted(type(end).__name__ for end in ends) == ["Conflict"] * 3 + ["Result"]
    assert raised(Conflict, pause.resume(approve=[id])).kind == "stale"
    assert (paid, statuses(journal), journal.load(run).answer) == ([5], ["done"], "Settled.")
    assert_replays(agent, journal.load(run))


def test_a_custom_journal_keeps_sessions(server):
    journal, agent = DictJournal(), Agent(GPT)
    for name, prompt in [("ada", "One."), ("bob", "Two."), ("ada", "Three.")]:
        agent.run(prompt, journal=journal, session=name)
    assert said(server.requests[-1]) == ["One.", "Done.", "Three."]
    journal.session("ada").clear()
    assert [(run.session, run.prompt) for run in journal.runs()] == [("bob", "Two.")]


def test_a_custom_journal_refuses_to_delete_a_running_run():
    def meddle(_):
        with pytest.raises(Conflict, match="it is running"):
            journal.delete(journal.runs()[0].run_id)
        return statuses(journal)[0]

    journal = DictJournal()
    assert Agent(Model.from_function(meddle)).run("Go.", journal=journal) == "running"


def test_no_tool_starts_while_a_custom_journal_raises(server, pay, paid):
    class Flaky(DictJournal):
        is_down = True

        def append_entries(self, change):
            if self.is_down and "tool_started" in str(change.entries):
                raise OSError("the disk is gone")
            super().append_entries(change)

    server.otherwise = lambda request: "Settled." if "Paid 5." in said(request) else PAY
    journal, agent = Flaky(), Agent(GPT, tools=[pay])
    error = raised(JournalError, agent.prepare("Go.", journal=journal))
    assert "`append_entries` raised OSError: the disk is gone" in str(error)
    assert paid == []

    journal.is_down = False
    assert agent.resume(error.run_id, journal=journal).result().text == "Settled."
    assert paid == [5]


def test_a_custom_journal_that_cannot_be_read():
    class Unreadable(DictJournal):
        def list_runs(self, *query):
            raise TimeoutError("no reply")

    with pytest.raises(JournalError, match="`list_runs` raised TimeoutError: no reply"):
        Unreadable().runs()


@pytest.fixture(params=["plain", "async"])
def model_of(request):
    """Makes a model of a generator function, as it is or as an async one."""

    def make(function):
        async def awaited(question):
            for piece in function(question):
                await asyncio.sleep(0)
                yield piece

        return Model.from_function(function if request.param == "plain" else awaited)

    return make


@pytest.fixture(params=["blocking", "asyncio"])
def events_of(request):
    async def collect(run):
        return [event async for event in run]

    return list if request.param == "blocking" else lambda run: asyncio.run(collect(run))


def test_a_generator_streams_calls_tools_and_reports_usage(model_of, events_of, pay, paid):
    def reply(request):
        requests.append(request)
        yield from ["All ", "is ", "paid."] if paid else [PAY]
        yield ProviderResponse(usage=Usage(input_tokens=7, output_tokens=3, cost=0.25))

    requests = []
    agent = Agent(model_of(reply), instructions="Be brief.", tools=[pay])
    *events, done = events_of(agent.prepare("Go.", settings={"temperature": 0.5}))
    assert [e["text"] for e in events if e["type"] == "text_delta"] == ["All ", "is ", "paid."]
    assert (done["text"], paid) == ("All is paid.", [5])
    assert done["result"].usage == Usage(input_tokens=14, output_tokens=6, cost=0.5)

    first, second = requests
    assert (first.system, first.parameters) == ("Be brief.", {"temperature": 0.5})
    assert first.messages == [{"role": "user", "content": "Go."}]
    assert first.tool_definitions == [agent.list_tools()[0]["function"]]
    assert first.tool_definitions[0]["parameters"]["required"] == ["cents"]
    assert second.messages[-1]["content"][0]["content"] == "Paid 5."


def test_a_piece_is_shown_before_the_generator_ends():
    async def main():
        async def reply(_):
            yield "One, "
            await asyncio.wait_for(shown.wait(), 30)
            yield "two."

        shown = asyncio.Event()
        async for event in Agent(Model.from_function(reply)).astream("Count."):
            if event["type"] == "text_delta":
                shown.set()
        return event["text"]

    assert asyncio.run(main()) == "One, two."


def test_a_run_resumes_after_its_model_raises_provider_error(model_of, pay, paid):
    def reply(_):
        yield "The " if paid else PAY
        if paid and outages:
            raise ProviderError(outages.pop())
        yield "end." if paid else ""

    outages = ["The GPU is gone."]
    error = raised(ProviderError, Agent(model_of(reply), tools=[pay]).prepare("Go."))
    assert error.kind == "unavailable" and "The GPU is gone." in str(error)
    assert (error.resume().result().text, paid) == ("The end.", [5])


def test_any_other_exception_of_a_model_reaches_the_caller(model_of):
    def reply(_):
        yield "The "
        raise KeyError("a bug")

    assert raised(KeyError, Agent(model_of(reply)).prepare("Go.")).args == ("a bug",)


@pytest.mark.parametrize("make_journal", [lambda: None, DictJournal], ids=["none", "custom"])
def test_a_run_cancelled_before_it_starts_calls_nothing(server, make_journal):
    run = Agent(GPT).prepare("Go.", journal=make_journal())
    run.cancel()
    error = raised(RunError, run)
    assert (error.kind, server.requests) == ("cancelled", [])
    assert error.resume().result().text == "Done."


def test_a_run_is_cancelled_from_another_thread(server, pay, paid):
    def cancel(_):
        run.cancel()
        stopped.wait(30)
        return "Too late."

    server.script(PAY, cancel)
    journal, agent, stopped = DictJournal(), Agent(GPT, tools=[pay]), threading.Event()
    run = agent.prepare("Go.", journal=journal)
    error = raised(RunError, run)
    stopped.set()
    assert (error.kind, statuses(journal)) == ("cancelled", ["failed"])
    assert (agent.resume(error.run_id, journal=journal).result().text, paid) == ("Done.", [5])


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_cancelled_tool_is_in_doubt_unless_idempotent(server, paid, idempotent):
    @tool(idempotent=idempotent)
    async def pay(cents: int) -> str:
        paid.append(cents)
        if len(paid) == 1:
            run.cancel()
            await asyncio.Event().wait()
        return "Paid."

    server.script(PAY)
    run = Agent(GPT, tools=[pay]).prepare("Go.", journal=DictJournal())
    rest = raised(RunError, run).resume()
    if not idempotent:
        pause = raised(Paused, rest)
        assert [waiting.reason for waiting in pause.waiting] == ["in_doubt"]
        rest = pause.resume(results={pause.waiting[0].id: "Paid."})
    assert (rest.result().text, said(server.requests[-1])[-1]) == ("Done.", "Paid.")
    assert paid == [5] * (1 + idempotent)


def test_a_caller_keeps_the_conversation_across_a_pause(server):
    server.script([call("clock"), call("clock")], "It is five.")
    agent = Agent(GPT, tools=[Tool("clock", "Tells the time.", {"type": "object"})])
    pause = raised(Paused, agent.prepare("The time?"))
    first, second = (waiting.id for waiting in pause.waiting)
    with pytest.raises(SetupError, match=second):
        pause.messages_with({first: "Five."})

    messages = pause.messages_with({second: {"hour": 5}, first: "Five."})
    assert agent.run(json.loads(json.dumps(messages))) == "It is five."
    prompt, calls, *results = server.requests[-1]["messages"]
    assert [m["content"] for m in (prompt, *results)] == ["The time?", "Five.", '{"hour": 5}']
    assert [m["tool_call_id"] for m in results] == [each["id"] for each in calls["tool_calls"]]


def test_a_results_messages_are_a_prompt(server, pay, paid):
    server.script(PAY, "Settled.")
    agent = Agent(GPT, tools=[pay])
    messages = agent.prepare("Go.").result().messages
    agent.run([*messages, {"role": "user", "content": "Thanks."}])
    assert said(server.requests[-1]) == [*said(server.requests[-2]), "Settled.", "Thanks."]
    assert paid == [5]


TEAM = """
model: openai:gpt-test
agents:
  desk: {delegates: [billing], skills: [refunds.md]}
  billing: {description: Bills., model: fast}
"""


def test_a_team_from_text_uses_given_models_and_describes_itself(server):
    Path("shop").mkdir()
    Path("shop/refunds.md").write_text("---\nname: refunds\ndescription: Refunding.\n---\nBe kind.")
    fast = Model.from_function(lambda _: "Billed.", name="quick")

    def load(**options):
        return Agent.from_file("shop/absent.yaml", text=TEAM, models={"fast": fast}, **options)

    server.script(call("agent_billing", task="Bill."))
    desk = load()
    assert (desk.run("Go."), said(server.requests[-1])[-1]) == ("Done.", "Billed.")
    assert sorted(desk.list_agents()) == ["billing", "desk"]
    assert desk.list_skills() == {"refunds": "Refunding."}
    assert (desk.list_models(), load(agent="billing").list_models()) == ([GPT], ["quick"])
    assert Agent(GPT, planning={"model": fast}).list_models() == ["quick", GPT, GPT]


def test_an_offline_team_replays_without_its_commands(server):
    script = Path("pay.sh")
    script.write_text("#!/bin/sh\nprintf Paid.")
    script.chmod(0o700)
    tools = {"pay": {"description": "Pays.", "command": ["./pay.sh"]}}
    team = {"model": GPT, "agents": {"desk": {"tools": ["pay"]}}, "tools": tools}
    Path("team.json").write_text(json.dumps(team))
    server.script(call("pay"))
    journal = DictJournal()
    run_id = Agent.from_file("team.json").prepare("Go.", journal=journal).result().run_id
    assert said(server.requests[-1])[-1] == "Paid."

    script.unlink()
    with pytest.raises(SetupError, match=r"pay\.sh"):
        Agent.from_file("team.json")
    recording = journal.load(run_id)
    assert_replays(Agent.from_file("team.json", offline=recording), recording)


def test_the_file_schema_is_the_published_one():
    published = Path(__file__).resolve().parents[2] / "docs/team.schema.json"
    assert Agent.file_schema() == json.loads(published.read_text())
