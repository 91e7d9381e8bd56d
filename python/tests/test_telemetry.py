"""Spans, as a collector on loopback receives them."""

import os
import subprocess
import sys

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from served import depute

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
PROGRAM = "import depute; depute.Agent.from_file('team.json').run('Pay 42')"


def spans_in(bodies):
    batches = [
        b for body in bodies for b in ExportTraceServiceRequest.FromString(body).resource_spans
    ]
    spans = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]
    return sorted(spans, key=lambda span: span.start_time_unix_nano)


def attributes(span):
    return {
        pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes
    }


def outline(spans, parent=b"", depth=0):
    for span in spans:
        if span.parent_span_id == parent:
            yield " " * depth + span.name
            yield from outline(spans, span.span_id, depth + 1)


@pytest.mark.parametrize("driver", ["command", "python"])
def test_spans_nest_as_the_team_does_and_hold_no_content(collector, driver):
    if driver == "command":
        assert depute("run", "team.json", "Pay 42").returncode == 0
    else:
        subprocess.run([sys.executable, "-c", PROGRAM], check=True)
    spans = spans_in(collector)
    assert list(outline(spans)) == [
        "invoke_agent desk",
        " chat gpt-4.1-mini",
        " execute_tool agent_billing",
        "  invoke_agent billing",
        "   chat gpt-4.1-mini",
        "   execute_tool agent_clerk",
        "    invoke_agent clerk",
        "     chat gpt-4.1-mini",
        "     execute_tool pay",
        "     chat gpt-4.1-mini",
        "   chat gpt-4.1-mini",
        " chat gpt-4.1-mini",
    ]
    assert (len(spans), len({span.trace_id for span in spans})) == (12, 1)
    for span in (span for span in spans if span.name.startswith("chat")):
        known = attributes(span)
        assert (known["gen_ai.usage.input_tokens"], known["gen_ai.usage.output_tokens"]) == (10, 2)
        assert (known["gen_ai.provider.name"], span.kind) == ("openai", span.SPAN_KIND_CLIENT)
    for private in [b"Pay 42", b"Paid.", b"amount", b"test-key", b".rs"]:
        assert private not in b"".join(collector)


def test_content_is_sent_when_asked_for(collector):
    depute("run", "team.json", "Pay 42", **{CAPTURE: "true"})
    known = {span.name: attributes(span) for span in spans_in(collector)}
    assert known["execute_tool pay"]["gen_ai.tool.call.result"] == "Paid."
    assert "Pay 42" in known["chat gpt-4.1-mini"]["gen_ai.input.messages"]


def test_a_failure_marks_its_spans_with_its_kind(collector, server):
    server.script(401)
    depute("run", "team.json", "Pay 42")
    spans = spans_in(collector)
    assert [(attributes(span)["error.type"], span.status.code) for span in spans] == [
        ("auth", 2)
    ] * 2


@pytest.mark.parametrize(
    "variables",
    [
        {"OTEL_SDK_DISABLED": "true"},
        {"OTEL_TRACES_EXPORTER": "none"},
        {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"},
    ],
)
def test_the_run_goes_on_where_nothing_may_be_sent(collector, variables):
    ran = depute("run", "team.json", "Pay 42", **variables)
    assert (ran.returncode, collector) == (0, [])
    assert ("http/protobuf" in ran.stderr) == ("grpc" in variables.values())


def test_both_sides_of_a_fork_export(collector):
    program = f"{PROGRAM}\nimport os\nif os.fork(): os.wait()\n{PROGRAM}"
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ, timeout=60)
    spans = spans_in(collector)
    assert (len({span.span_id for span in spans}), len(spans)) == (36, 36)
