"""Journals, stored sessions, budgets, replay, forks and long conversations, from Python."""

import asyncio
import sqlite3
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from ways import said

from depute import (
    Agent,
    Budget,
    Conflict,
    Diverged,
    JournalError,
    LimitReached,
    MemoryJournal,
    Model,
    Paused,
    ProviderError,
    Recording,
    SetupError,
    SqliteJournal,
    tool,
)
from depute.testing import ScriptedModel, assert_replays, call

GPT = "openai:gpt-test"
REFUND = call("refund", order=17)


@pytest.fixture(params=["memory", "sqlite"])
def journal(request):
    return MemoryJournal() if request.param == "memory" else SqliteJournal("runs.db")


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def desk(server, refunds):
    """Makes an agent whose tool adds to `refunds`."""

    def refund(order: int) -> str:
        """Pay an order back."""
        refunds.append(order)
        return f"Refunded {order}."

    def make(model=GPT, approval=False, **options):
        return Agent(model, name="desk", tools=[tool(approval=approval)(refund)], **options)

    return make


@pytest.fixture
def recording(server, desk, refunds):
    """Three steps: a model call, a refund and the answer."""
    server.script(REFUND, "It is paid.")
    journal = MemoryJournal()
    run_id = desk().prepare("Refund 17.", journal=journal).result().run_id
    server.requests.clear()
    refunds.clear()
    return journal.load(run_id)


def raised(kind, run):
    with pytest.raises(kind) as caught:
        run.result()
    return caught.value


def prompts(journal, **query):
    return [run.prompt for run in journal.runs(**query)]


@pytest.mark.parametrize("form", [str, Path, SqliteJournal])
def test_a_journal_is_a_path_or_an_object(desk, form):
    result = desk().prepare("Hello.", journal=form("new/runs.db")).result()
    [run] = SqliteJournal("new/runs.db").runs()
    assert (run.run_id, run.status, run.agent) == (result.run_id, "done", "desk")
    assert (run.prompt, run.session, run.usage) == ("Hello.", None, result.usage)
    assert Path("new/runs.db").stat().st_mode & 0o777 == 0o600


def test_runs_are_listed_loaded_and_pruned(server, desk, journal):
    agent = desk(approval=True)
    server.script("Hello.", REFUND, 400)
    done = agent.prepare("done", journal=journal, session="ada").result()
    pause = raised(Paused, agent.prepare("paused", journal=journal))
    failure = raised(ProviderError, agent.prepare("failed", journal=journal))

    assert prompts(journal) == ["failed", "paused", "done"]
    assert all(run.status == run.prompt for run in journal.runs())
    assert prompts(journal, status="paused") == ["paused"]
    assert prompts(journal, session="ada") == ["done"]
    assert prompts(journal, limit=2) == ["failed", "paused"]
    assert journal.load(done.run_id).answer == "Hello."
    assert journal.load(pause.run_id).waiting == pause.waiting
    assert journal.load(failure.run_id).error == str(failure)

    assert journal.prune(timedelta(days=1)) == 0
    # Times are kept in milliseconds.
    time.sleep(0.005)
    assert journal.prune(timedelta(0)) == 2
    assert prompts(journal) == ["paused"]
    assert (journal.delete(pause.run_id, done.run_id), journal.runs()) == (1, [])
    with pytest.raises(SetupError, match=pause.run_id):
        journal.load(pause.run_id)


def test_deleted_text_leaves_the_file(desk):
    journal = SqliteJournal("runs.db")
    run_id = desk().prepare("My PIN is 8642097531.", journal=journal).result().run_id

    def is_on_disk():
        files = [path for path in Path().glob("runs.db*") if path.is_file()]
        return any(b"8642097531" in path.read_bytes() for path in files)

    journal.close()
    assert is_on_disk()
    journal.delete(run_id)
    assert not is_on_disk()


@pytest.mark.parametrize(
    ("answer", "shown", "paid"),
    [
        (lambda id: {"approve": [id]}, "Refunded 17.", [17]),
        (lambda id: {"deny": {id: "Too late."}}, "Too late.", []),
        (lambda id: {"results": {id: {"by": "hand"}}}, '{"by": "hand"}', []),
    ],
    ids=["approve", "deny", "result"],
)
def test_another_agent_answers_a_call_once(server, desk, journal, refunds, answer, shown, paid):
    server.script(REFUND)
    pause = raised(Paused, desk(approval=True).prepare("Refund 17.", journal=journal))

    def resume(**answers):
        return desk(approval=True).resume(pause.run_id, journal=journal, **answers)

    assert raised(Paused, resume()).waiting == pause.waiting
    assert resume(**answer(pause.waiting[0].id)).result().text == "Done."
    assert shown in said(server.requests[-1])[-1]
    assert raised(Conflict, resume(approve=[pause.waiting[0].id])).kind == "stale"
    assert resume().result().text == "Done."
    assert (refunds, len(server.requests)) == (paid, 2)


def test_a_running_run_is_neither_resumed_nor_deleted(journal):
    def meddle(_):
        [run] = journal.runs(status="running")
        with pytest.raises(Conflict):
            journal.delete(run.run_id)
        return raised(Conflict, agent.resume(run.run_id, journal=journal)).kind

    agent = Agent(Model.from_function(meddle))
    assert agent.run("Go.", journal=journal) == "busy"


def test_an_approval_is_refused_if_its_tool_has_changed(server, desk, journal):
    @tool(approval=True)
    def refund(order: int, bonus: int = 100) -> str:
        raise AssertionError("nobody approved this")

    server.script(REFUND)
    pause = raised(Paused, desk(approval=True).prepare("Refund 17.", journal=journal))
    changed, id = Agent(GPT, name="desk", tools=[refund]), pause.waiting[0].id
    with pytest.raises(SetupError, match="bonus"):
        changed.resume(pause.run_id, journal=journal, approve=[id]).result()
    assert changed.resume(pause.run_id, journal=journal, deny={id: "No."}).result().text == "Done."


@pytest.mark.parametrize("is_database", [False, True])
def test_another_programs_file_is_refused_and_left_alone(server, desk, is_database):
    path = Path("other.db")
    path.write_text("" if is_database else "A shopping list.\n" * 100)
    if is_database:
        with closing(sqlite3.connect(path)) as database:
            database.execute("create table notes (text)")
    before = path.read_bytes()
    with pytest.raises(JournalError, match=r"other\.db"):
        desk().run("Go.", journal=path)
    assert (path.read_bytes(), server.requests) == (before, [])


def test_a_stored_session_is_continued_by_name(server, desk, journal):
    server.script("Noted.", "Hello.", "Green.")
    desk().run("My tent is green.", journal=journal, session="ada")
    desk().run("I am Bob.", journal=journal, session="bob")
    ada = journal.session("ada")
    desk().run("Its colour?", session=ada)

    assert said(server.requests[-1]) == ["My tent is green.", "Noted.", "Its colour?"]
    assert [message["role"] for message in ada.messages] == ["user", "assistant"] * 2
    assert journal.session("ada", window=2).messages == ada.messages[2:]
    ada.clear()
    assert (ada.messages, prompts(journal)) == ([], ["I am Bob."])


def test_a_stored_session_learns_how_a_paused_run_ended(server, desk, journal):
    server.script(REFUND, "It is paid.")
    agent = desk(approval=True)
    pause = raised(Paused, agent.prepare("Refund 17.", journal=journal, session="ada"))
    agent.resume(pause.run_id, journal=journal, approve=[pause.waiting[0].id]).result()

    agent.run("Thanks.", journal=journal, session="ada")
    assert said(server.requests[-1])[2:] == ["Refunded 17.", "It is paid.", "Thanks."]
    agent.run("Bye.", session=journal.session("ada", text_only=True))
    assert said(server.requests[-1]) == ["Refund 17.", "It is paid.", "Thanks.", "Done.", "Bye."]


@pytest.mark.parametrize(
    ("small", "large", "requests", "paid"),
    [
        (Budget(model_calls=2), Budget(model_calls=4), 2, [1, 2]),
        (Budget(tool_calls=1), Budget(tool_calls=3), 2, [1]),
        (Budget(tokens=1), Budget(tokens=10_000), 0, []),
        (Budget(cost=0.0005), Budget(cost=1), 2, [1, 2]),
    ],
)
def test_a_run_stops_at_its_budget_until_it_gets_a_larger(
    server, desk, refunds, small, large, requests, paid
):
    server.script(*(call("refund", order=order) for order in (1, 2, 3)))
    agent = desk(Model(GPT, price={"input": 10, "output": 50}))
    stop = raised(LimitReached, agent.prepare("Refund them all.", journal="runs.db", budget=small))
    raised(LimitReached, agent.resume(stop.run_id, journal="runs.db"))
    assert (stop.kind, len(server.requests), refunds) == ("budget", requests, paid)

    result = agent.resume(stop.run_id, journal="runs.db", budget=large).result()
    assert (result.text, len(server.requests), refunds) == ("Done.", 4, [1, 2, 3])
    assert result.usage.cost == pytest.approx(0.0008)


def test_a_budget_covers_sub_agents_and_needs_no_journal(server):
    server.script(call("agent_helper", task="Help."), "Helped.")
    lead = Agent(GPT, delegates=[Agent(name="helper", description="Helps.")])
    stop = raised(LimitReached, lead.prepare("Go.", budget=Budget(model_calls=2)))
    assert (stop.usage.input_tokens, len(server.requests)) == (20, 2)
    assert stop.resume(budget=Budget(model_calls=3)).result().text == "Done."


def test_a_time_budget_stops_a_model_that_hangs():
    async def hang(_):
        await asyncio.Event().wait()

    run = Agent(Model.from_function(hang)).prepare("Go.", budget=Budget(seconds=0.05))
    assert raised(LimitReached, run).kind == "budget"


def test_a_cost_budget_stops_a_first_call_that_does_not_fit(server, desk):
    agent = desk(Model(GPT, price={"input": 10, "output": 50}))
    # About 100,000 tokens, which cost a dollar.
    raised(LimitReached, agent.prepare("word " * 80_000, budget=Budget(cost=0.01)))
    assert server.requests == []


def test_a_cost_budget_needs_a_price(server, desk):
    with pytest.raises(SetupError, match="price"):
        desk().run("Go.", budget=Budget(cost=1))
    assert server.requests == []


def test_an_export_is_opened_and_stored(recording, journal):
    recording.save("run.json")
    opened = Recording.open("run.json")
    assert (opened.answer, opened.info) == ("It is paid.", recording.info)
    assert Path("run.json").stat().st_mode & 0o777 == 0o600
    assert "test-key" not in Path("run.json").read_text()

    journal.store(opened)
    stored = journal.load(opened.info.run_id)
    assert (stored.entries(), stored.tree()) == (recording.entries(), recording.tree())
    assert journal.runs() == [recording.info]


def test_a_replay_needs_no_model_key_or_tool(server, desk, recording, refunds, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    recording.save("run.json")
    assert_replays(desk("openai:another"), "run.json")
    events = list(desk().replay(recording))
    assert [e["content"] for e in events if e["type"] == "tool_result"] == ["Refunded 17."]
    assert (events[-1]["text"], server.requests, refunds) == ("It is paid.", [], [])


@pytest.mark.parametrize(
    ("change", "line"),
    [({"instructions": "Be rude."}, r"\+.*Be rude\."), ({"approval": True}, r"\+holds refund")],
)
def test_a_replay_that_differs_has_a_diff(desk, recording, change, line):
    with pytest.raises(Diverged, match=line):
        desk(**change).replay(recording).result()
    with pytest.raises(AssertionError, match=line):
        assert_replays(desk(**change), recording)


@pytest.mark.parametrize(("reply", "ending"), [(REFUND, Paused), (400, ProviderError)])
def test_a_run_with_no_answer_replays_to_the_same_end(server, desk, journal, reply, ending):
    server.script(reply)
    agent = desk(approval=True)
    stop = raised(ending, agent.prepare("Go.", journal=journal))
    assert str(raised(ending, agent.replay(journal.load(stop.run_id)))) == str(stop)
    assert_replays(agent, journal.load(stop.run_id))


def test_a_fork_with_another_result(server, desk, recording, journal, refunds):
    journal.store(recording)
    fork = desk().fork(recording, at=2, result="Declined.", journal=journal).result()
    assert [said(request)[-1] for request in server.requests] == ["Declined."]
    assert (journal.load(fork.run_id).answer, fork.usage.input_tokens, refunds) == ("Done.", 10, [])
    assert journal.load(recording.info.run_id).entries() == recording.entries()


def test_a_fork_with_another_model_reuses_a_result(server, desk, recording, refunds):
    with ScriptedModel([REFUND, "Paid, I think."]) as model:
        assert desk().fork(recording, at=1, model=model).result().text == "Paid, I think."
    assert "Refunded 17." in str(model.requests[1].messages[-1])
    assert (server.requests, refunds) == ([], [])


def test_a_fork_with_another_prompt_asks_before_a_new_effect(server, desk, recording, refunds):
    server.script(call("refund", order=18))
    pause = raised(Paused, desk().fork(recording, at=1, prompt="Refund 18."))
    assert (said(server.requests[0]), refunds) == (["Refund 18."], [])
    assert pause.resume(approve=[pause.waiting[0].id]).result().text == "Done."
    assert refunds == [18]


def test_a_long_result_is_cut_for_the_model_alone(server, journal):
    text = f"START{'é' * 5000}END"
    server.script(call("read"))
    agent = Agent(GPT, tools=[tool(name="read")(lambda: text)], max_result_bytes=1000)
    events = list(agent.prepare("Go.", journal=journal))

    shown = said(server.requests[-1])[-1]
    assert shown.startswith("STARTé") and shown.endswith("éEND") and shown.count("é") <= 500
    assert [event["content"] for event in events if event["type"] == "tool_result"] == [text]
    assert text in str(journal.load(events[-1]["run"]).entries())


def reader(pages, overflows_at):
    """A model that reads long pages, one a turn, and sums up when it is offered no tools."""
    unread = list(range(pages))

    def reply(request):
        if not request.tools:
            return "THE GIST"
        if len(str(request.messages)) > overflows_at:
            error = ProviderError("Too long.")
            error.kind = "context_overflow"
            raise error
        return call("page", number=unread.pop(0)) if unread else "Read."

    return Model.from_function(reply)


def page(number: int) -> str:
    """Read a page."""
    return f"Page {number}: " + "word " * 600


def test_a_conversation_that_overflows_is_summarised(journal):
    agent = Agent(reader(6, overflows_at=12_000), tools=[page])
    *events, done = agent.prepare("Read the book.", journal=journal, session="ada")
    assert {event["text"] for event in events if event["type"] == "summary"} == {"THE GIST"}
    assert all(page(number) in str(done["result"].messages) for number in range(6))

    task, summary, *rest = journal.session("ada").messages
    assert task == {"role": "user", "content": "Read the book."}
    assert "THE GIST" in str(summary) and page(5) in str(rest) and page(0) not in str(rest)
    assert_replays(agent, journal.load(done["run"]))


def test_with_compact_off_an_overflow_fails():
    agent = Agent(reader(6, overflows_at=12_000), tools=[page], compact=False)
    assert raised(ProviderError, agent.prepare("Read the book.")).kind == "context_overflow"


def test_a_summary_replaces_the_start_of_chat_history(server):
    server.otherwise = lambda request: "Noted." if request.get("tools") else "THE GIST"
    agent, rule = Agent(tools=[page]), {"role": "system", "content": "Be brief."}
    agent.set_model("openai", "gpt-test", context_window=4000)
    agent.chat_history = [rule]
    for number in range(6):
        agent.chat_history += [
            {"role": "user", "content": page(number)},
            {"role": "assistant", "content": "Noted."},
        ]
    agent.run("And so?")
    history = list(agent.chat_history)
    assert history[0] == rule and "THE GIST" in str(history[1])
    assert page(0) not in str(history) and page(5) in str(history)
    assert str(history).count("And so?") == 1

    agent.run("Go on.")
    assert agent.chat_history[:-2] == history
    assert ["tools" in request for request in server.requests] == [False, True, True]
    assert "THE GIST" in str(server.requests[-1]) and page(0) not in str(server.requests[-1])


def test_the_asyncio_forms(server, desk, journal, refunds):
    async def main():
        with pytest.raises(Paused) as caught:
            await agent.arun("Refund 17.", journal=journal, session="ada")
        run, id = caught.value.run_id, caught.value.waiting[0].id
        racers = [agent.resume(run, journal=journal, approve=[id]) for _ in range(4)]
        ends = await asyncio.gather(*racers, return_exceptions=True)
        assert sorted(type(end).__name__ for end in ends) == ["Conflict"] * 3 + ["Result"]

        replayed = [event async for event in agent.replay(journal.load(run))]
        forked = await agent.fork(journal.load(run), at=3)
        return replayed[-1]["text"], forked.text

    agent = desk(approval=True)
    server.script(REFUND, "It is paid.", "All settled.")
    assert asyncio.run(main()) == ("It is paid.", "All settled.")
    assert refunds == [17]
