//! What each provider is sent: parameters, reasoning, media and schemas.

use depute::serde_json::Value;
use depute::{
    AgentBuilder, Content, Context, Hook, Media, Message, Model, Reply, Session, Settings, Verdict,
};

use crate::support::*;

const PNG: &[u8] = b"\x89PNG";
const PNG_URL: &str = "data:image/png;base64,iVBORw==";
const PDF_URL: &str = "data:application/pdf;base64,JVBERi0=";

fn at(server: &Server, name: &str) -> Model {
    Model::new(name).base_url(server.url.trim_end_matches("/v1")).api_key("test-key")
}

/// The one request that an agent on this model sends when it is streamed.
async fn request(name: &str, describe: impl FnOnce(AgentBuilder) -> AgentBuilder) -> Sent {
    let server = Server::script([refuse(400, "enough")]).await;
    Way::Streamed
        .error(describe(Agent::builder("a", at(&server, name))).build().unwrap().run("Go"))
        .await;
    server.sent().remove(0)
}

/// The fields of that request other than the conversation.
async fn fields(name: &str, given: Value) -> Value {
    let settings = given
        .as_object()
        .unwrap()
        .iter()
        .fold(Settings::new(), |all, (k, v)| all.extra(k, v.clone()));
    let mut body = request(name, |agent| agent.settings(settings)).await.body;
    body.as_object_mut()
        .unwrap()
        .retain(|key, _| !["model", "stream", "messages", "input"].contains(&key.as_str()));
    body
}

#[tokio::test]
async fn each_preset_has_its_path_and_its_header() {
    let paths = [
        (
            "openai openai-chat openrouter huggingface huggingface-inference deepseek gemini usf",
            "/chat/completions",
        ),
        ("mistral ollama vllm llamacpp llama.cpp", "/v1/chat/completions"),
        ("groq", "/openai/v1/chat/completions"),
        ("openai-responses", "/responses"),
        ("anthropic claude", "/v1/messages"),
    ];
    for (providers, path) in paths {
        for provider in providers.split(' ') {
            let sent = request(&format!("{provider}:vendor/name:8b"), |agent| agent).await;
            assert_eq!(
                (sent.path.as_str(), &sent.body["model"]),
                (path, &json!("vendor/name:8b")),
                "{provider}"
            );
            let is_anthropic = path.ends_with("messages");
            assert_eq!(sent.key(), (!is_anthropic).then_some("test-key"));
            assert_eq!(
                sent.headers.contains_key("x-api-key")
                    && sent.headers.contains_key("anthropic-version"),
                is_anthropic
            );
        }
    }
}

#[tokio::test]
async fn parameters_are_translated_or_left_out_by_provider_and_model() {
    let (usage, cache) = (json!({"include_usage": true}), json!({"type": "ephemeral"}));
    let given = json!({"max_tokens": 9, "temperature": 0.5, "top_p": 0.5, "seed": 1, "stop": "X", "user": "u"});
    let cases = [
        (
            "openai:gpt-4.1",
            json!({"stream_options": usage, "max_tokens": 9, "temperature": 0.5, "top_p": 0.5, "seed": 1, "stop": "X", "user": "u"}),
        ),
        (
            "openai-chat:o3",
            json!({"stream_options": usage, "max_completion_tokens": 9, "seed": 1, "user": "u"}),
        ),
        (
            "mistral:m",
            json!({"max_tokens": 9, "temperature": 0.5, "top_p": 0.5, "random_seed": 1, "stop": "X"}),
        ),
        (
            "openai-responses:gpt-4.1",
            json!({"store": false, "max_output_tokens": 16, "temperature": 0.5, "top_p": 0.5, "user": "u"}),
        ),
        (
            "openai-responses:gpt-6-sol",
            json!({"store": false, "max_output_tokens": 16, "include": ["reasoning.encrypted_content"], "user": "u"}),
        ),
        (
            "claude:claude-sonnet-4-5",
            json!({"max_tokens": 9, "temperature": 0.5, "stop_sequences": ["X"], "metadata": {"user_id": "u"}, "cache_control": cache}),
        ),
        (
            "claude:claude-opus-5-5",
            json!({"max_tokens": 9, "stop_sequences": ["X"], "metadata": {"user_id": "u"}, "cache_control": cache}),
        ),
    ];
    for (model, expected) in cases {
        assert_eq!(fields(model, given.clone()).await, expected, "{model}");
    }
}

#[tokio::test]
async fn an_effort_of_reasoning_is_asked_for_in_each_providers_way() {
    let adaptive = json!({"type": "adaptive", "display": "summarized"});
    let cases = [
        ("groq:m", "low", json!({"reasoning_effort": "low", "temperature": 1})),
        ("openrouter:m", "low", json!({"reasoning": {"effort": "low"}, "temperature": 1})),
        ("deepseek:m", "none", json!({"thinking": {"type": "disabled"}, "temperature": 1})),
        (
            "deepseek:m",
            "low",
            json!({"thinking": {"type": "enabled"}, "reasoning_effort": "low", "temperature": 1}),
        ),
        ("openai-responses:gpt-4.1-mini", "high", json!({"temperature": 1})),
        ("openai-responses:gpt-6.2-sol", "none", json!({"reasoning": {"effort": "low"}})),
        (
            "claude:claude-opus-4-6",
            "xhigh",
            json!({"thinking": adaptive, "output_config": {"effort": "max"}}),
        ),
        ("openai-responses:gpt-5.2", "high", json!({"reasoning": {"effort": "high"}})),
        (
            "openai-responses:gpt-5.2",
            "none",
            json!({"reasoning": {"effort": "none"}, "temperature": 1}),
        ),
        (
            "claude:claude-haiku-4-5",
            "low",
            json!({"thinking": {"type": "enabled", "budget_tokens": 2048}}),
        ),
        ("claude:claude-haiku-4-5", "none", json!({"temperature": 1})),
        (
            "claude:claude-opus-4-7",
            "max",
            json!({"thinking": adaptive, "output_config": {"effort": "max"}}),
        ),
        (
            "claude:claude-fable-5-2",
            "none",
            json!({"thinking": adaptive, "output_config": {"effort": "low"}}),
        ),
    ];
    for (model, effort, expected) in cases {
        let mut sent = fields(model, json!({"reasoning_effort": effort, "temperature": 1})).await;
        sent.as_object_mut().unwrap().retain(|key, _| {
            ["reason", "think", "temp", "output"].iter().any(|k| key.starts_with(k))
        });
        assert_eq!(sent, expected, "{model}");
    }
}

#[tokio::test]
async fn any_server_takes_headers_fields_and_a_dialect() {
    let server = Server::script([say("Hi.")]).await;
    let model =
        Model::new("m").base_url(format!("{}?api-version=1", server.url)).header("api-key", "k");
    let model = model.extra("top_k", 3).dialect("max_tokens_field", "n_predict");
    Agent::builder("a", &model)
        .settings(Settings::new().max_tokens(5))
        .build()
        .unwrap()
        .run("Go")
        .await
        .unwrap();
    let sent = &server.sent()[0];
    assert_eq!(
        (sent.path.as_str(), sent.key(), &sent.headers["api-key"]),
        ("/v1/chat/completions?api-version=1", None, &"k".parse().unwrap())
    );
    assert_eq!((&sent.body["top_k"], &sent.body["n_predict"]), (&json!(3), &json!(5)));
    assert_has(
        Agent::builder("a", model.dialect("pfd", "file")).build().unwrap_err(),
        &["`pfd`", "`pdf`"],
    );
}

#[tokio::test]
async fn caching_is_asked_for_where_it_must_be() {
    let marked = json!([{"type": "text", "cache_control": {"type": "ephemeral"}, "text": "Help."}]);
    assert_eq!(
        request("claude:claude-x", |a| a.instructions("Help.")).await.body["system"],
        marked
    );
    assert_eq!(
        request("openrouter:anthropic/x", |a| a.instructions("Help.")).await.messages()[0]["content"],
        marked
    );
    assert!(
        !request("openrouter:openai/x", |a| a.instructions("Help."))
            .await
            .raw
            .contains("cache_control")
    );
}

#[tokio::test]
async fn the_cache_mark_moves_to_the_last_message() {
    let server = Server::script([call("look", json!({})), say("Done.")]).await;
    thinker(at(&server, "openrouter:anthropic/x")).build().unwrap().run("Go").await.unwrap();
    let marks = |sent: &Sent| {
        Vec::from_iter(sent.messages().iter().map(|m| m["content"][0]["cache_control"].is_object()))
    };
    assert_eq!(
        Vec::from_iter(server.sent().iter().map(marks)),
        [&[true][..], &[false, false, true]]
    );
    assert_eq!(server.sent()[1].body.get("cache_control"), None);
}

#[tokio::test]
async fn claude_is_sent_no_blank_stop_and_no_enum_of_two_types() {
    assert_eq!(
        fields("claude:claude-x", json!({"stop": ["\n", "X"]})).await["stop_sequences"],
        json!(["X"])
    );
    let size = json!({"type": ["string", "null"], "enum": ["s", null]});
    let schema = json!({"type": "object", "properties": {"size": size}});
    let sent = request("claude:claude-x", |agent| agent.output_schema(schema)).await;
    assert_eq!(
        sent.body["output_config"]["format"]["schema"]["properties"]["size"],
        json!({"anyOf": [{"type": "string", "enum": ["s"]}, {"type": "null"}]})
    );
}

#[tokio::test]
async fn claude_is_asked_for_json_mode_in_words() {
    let settings = Settings::new().parameter("response_format", json!({"type": "json_object"}));
    let sent = request("claude:claude-x", |agent| agent.settings(settings)).await;
    assert_eq!(sent.body["system"][0]["text"], "Answer with one JSON object, and nothing else.");
}

#[tokio::test]
async fn a_stop_that_the_protocol_lacks_is_applied_by_us() {
    let server = Server::script([say("One. END Two.")]).await;
    let agent = Agent::builder("a", server.speaking(Protocol::Responses))
        .settings(Settings::new().stop([" END"]));
    let events = events(agent.build().unwrap().run("Go")).await;
    assert!(matches!(&events[2], Event::TextDelta { text, .. } if text == "One."));
    assert!(matches!(events.last(), Some(Event::Done(done)) if done.text == "One."));
}

fn thinker(model: Model) -> AgentBuilder {
    Agent::builder("a", model).tool(Ledger::default().tool("look"))
}

async fn thinking_server() -> Server {
    Server::raw(|sent, number| {
        let turn =
            if number % 2 == 0 { say("Secret.").and("look", json!({})) } else { say("Done.") };
        render(turn.after("Let me think."), sent, number)
    })
    .await
}

#[tokio::test]
async fn reasoning_has_its_own_events_and_goes_back_only_to_its_maker() {
    let protocols = [Protocol::Chat, Protocol::Responses, Protocol::Anthropic];
    for (from, to) in protocols.into_iter().flat_map(|from| protocols.map(|to| (from, to))) {
        let (server, session) = (thinking_server().await, Session::new());
        let events =
            events(thinker(server.speaking(from)).build().unwrap().run("One").session(&session))
                .await;
        assert!(
            matches!(&events[2], Event::ReasoningDelta { text, .. } if text == "Let me think.")
        );
        assert_eq!(
            thinker(server.speaking(to))
                .build()
                .unwrap()
                .run("Two")
                .session(&session)
                .text()
                .await
                .unwrap(),
            "Done."
        );

        let moved = &server.sent()[2];
        assert_has(&moved.raw, &["One", "Secret.", "look ok", "Done.", "Two"]);
        assert_eq!(
            (moved.raw.contains(SEAL), moved.fault()),
            (from == to, None),
            "{from:?} to {to:?}"
        );
    }
}

#[tokio::test]
async fn reasoning_goes_back_in_its_place_with_what_a_hook_made_of_the_text() {
    struct Censor;
    #[depute::async_trait]
    impl Hook for Censor {
        async fn after_model(&self, _: &Context, reply: &mut Reply) -> Verdict<Reply> {
            reply.text = reply.text.replace("Secret", "Ünknown word");
            Verdict::Continue
        }
    }
    let second_request = async |protocol| {
        let server = thinking_server().await;
        Way::Streamed
            .done(thinker(server.speaking(protocol)).hook(Censor).build().unwrap().run("Go"))
            .await;
        server.sent().remove(1)
    };
    assert_eq!(
        second_request(Protocol::Anthropic).await.messages()[1]["content"],
        json!([
            {"type": "thinking", "thinking": "Let me think.", "signature": SEAL},
            {"type": "text", "text": "Ünknown word."},
            {"type": "tool_use", "id": "call_0_0", "name": "look", "input": {}},
        ])
    );
    let text = json!([{"type": "output_text", "annotations": [], "text": "Ünknown word."}]);
    assert_eq!(
        second_request(Protocol::Responses).await.body["input"],
        json!([
            {"role": "user", "content": "Go"},
            {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Let me think."}], "encrypted_content": SEAL},
            {"type": "message", "role": "assistant", "status": "completed", "id": "msg_1", "content": text},
            {"type": "function_call", "call_id": "call_0_0", "name": "look", "arguments": "{}", "id": "fc_1"},
            {"type": "function_call_output", "call_id": "call_0_0", "output": "look ok"},
        ])
    );
}

#[tokio::test]
async fn thinking_that_is_bound_to_its_prefix_is_dropped_when_that_changes() {
    for (name, seals_after_change) in [("claude-opus-5-5", 0), ("claude-sonnet-4-5", 4)] {
        let (server, session) = (thinking_server().await, Session::new());
        for instructions in ["Same.", "Same.", "Changed."] {
            let agent = thinker(at(&server, &format!("claude:{name}")))
                .instructions(instructions)
                .build()
                .unwrap();
            agent.run("Go").session(&session).await.unwrap();
        }
        let seals = server.sent().into_iter().map(|sent| sent.raw.matches(SEAL).count());
        assert_eq!(
            Vec::from_iter(seals),
            [0, 1, 2, 3, seals_after_change, seals_after_change + 1],
            "{name}"
        );
    }
}

#[tokio::test]
async fn a_foreign_history_is_fitted_to_each_providers_rules() {
    let history = || {
        vec![
            Message::user("One"),
            Message::assistant(Reply::call("look", ())),
            Message::results(["ok"]),
            Message::user("Two"),
        ]
    };
    let sent = async |name| {
        let server = Server::script([say("Hi.")]).await;
        thinker(at(&server, name)).build().unwrap().run(history()).await.unwrap();
        server.sent().remove(0)
    };
    assert_eq!(sent("deepseek:m").await.messages()[1]["reasoning_content"], "");
    assert_has(
        &sent("gemini:gemini-3-pro").await.messages()[1]["tool_calls"][0]["extra_content"],
        &["thought_signature"],
    );
    let mistral = sent("mistral:m").await;
    assert_eq!(mistral.roles(), ["user", "assistant", "tool", "assistant", "user"]);
    assert_eq!(mistral.messages()[2]["tool_call_id"].as_str().unwrap().len(), 9);
}

/// The request after a prompt with a PDF, and a tool that returned an image.
async fn with_media(name: &str) -> Result<Sent, Error> {
    let server = Server::script([call("snap", json!({})), say("Seen.")]).await;
    let snap = Tool::new("snap", json!({"type": "object"}), |_: Value, _| async {
        Media::from_bytes(PNG)
    });
    let prompt = Content::from("Read").with(Media::from_bytes("%PDF-").unwrap());
    Agent::builder("a", at(&server, name)).tool(snap).build()?.run(prompt).await?;
    Ok(server.sent().remove(1))
}

#[tokio::test]
async fn images_and_pdfs_travel_in_prompts_and_results() {
    let chat = with_media("openai:m").await.unwrap();
    assert_eq!(
        chat.messages()[0]["content"][1],
        json!({"type": "file", "file": {"filename": "document.pdf", "file_data": PDF_URL}})
    );
    assert_eq!(
        (chat.roles(), chat.texts("tool")),
        (vec!["user", "assistant", "tool", "user"], vec!["[image]"])
    );
    assert_eq!(
        chat.messages()[3]["content"][1],
        json!({"type": "image_url", "image_url": {"url": PNG_URL}})
    );

    let input = &with_media("openai-responses:m").await.unwrap().body["input"];
    assert_eq!(
        input[0]["content"][1],
        json!({"type": "input_file", "filename": "document.pdf", "file_data": PDF_URL})
    );
    assert_eq!(
        input[2]["output"],
        json!([{"type": "input_image", "detail": "auto", "image_url": PNG_URL}])
    );

    let claude = with_media("claude:m").await.unwrap();
    let source = |kind, data| json!({"type": "base64", "media_type": kind, "data": data});
    assert_eq!(
        claude.messages()[0]["content"][1],
        json!({"type": "document", "source": source("application/pdf", "JVBERi0=")})
    );
    assert_eq!(
        claude.messages()[2]["content"][0]["content"],
        json!([{"type": "image", "source": source("image/png", "iVBORw==")}])
    );

    assert_eq!(
        with_media("mistral:m").await.unwrap().messages()[0]["content"][1]["document_url"],
        PDF_URL
    );
    assert_has(with_media("vllm:m").await.err().unwrap(), &["cannot read PDFs"]);
    assert_has(Media::from_bytes("plain text").unwrap_err(), &["not a PNG"]);
}

#[tokio::test]
async fn an_output_schema_is_adapted_to_what_each_provider_enforces() {
    let schema = json!({
        "type": "object",
        "properties": {"size": {"$ref": "#/$defs/size"}, "note": {"type": ["string", "null"], "default": null}},
        "required": ["size"],
        "$defs": {"size": {"oneOf": [{"type": "integer", "minimum": 1, "format": "uint8"}, {"const": "huge"}]}},
    });
    let strict = |integer: Value, required: Value| {
        let size = json!({"anyOf": [integer, {"const": "huge", "type": "string"}]});
        let properties = json!({"size": size, "note": {"type": ["string", "null"]}});
        json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
    };
    let body = async |name, schema: &Value| {
        request(name, |agent| agent.output_schema(schema.clone())).await.body
    };
    let openai = strict(json!({"type": "integer", "minimum": 1}), json!(["size", "note"]));
    assert_eq!(
        body("openai:m", &schema).await["response_format"]["json_schema"],
        json!({"name": "answer", "strict": true, "schema": openai})
    );
    assert_eq!(
        body("openai-responses:m", &schema).await["text"]["format"],
        json!({"type": "json_schema", "name": "answer", "strict": true, "schema": openai})
    );
    assert_eq!(
        body("claude:claude-sonnet-4-5", &schema).await["output_config"]["format"]["schema"],
        strict(json!({"type": "integer"}), json!(["size"]))
    );
    assert_eq!(
        body("deepseek:m", &schema).await["response_format"],
        json!({"type": "json_object"})
    );

    let recursive = json!({"type": "object", "properties": {"next": {"$ref": "#"}}});
    let map = json!({"type": "object", "additionalProperties": {"type": "integer"}});
    for loose in [recursive, map] {
        assert_eq!(
            body("openai:m", &loose).await["response_format"]["json_schema"],
            json!({"name": "answer", "strict": false, "schema": loose})
        );
        assert_eq!(body("claude:claude-sonnet-4-5", &loose).await.get("output_config"), None);
    }
    for (name, has_format) in [("openai:gpt-4.1", true), ("ollama:m", false)] {
        let sent = request(name, |agent| {
            agent.output_schema(schema.clone()).tool(Ledger::default().tool("look"))
        })
        .await;
        assert_eq!(sent.body.get("response_format").is_some(), has_format);
    }
}

#[tokio::test]
async fn groq_mistral_and_hugging_face_are_read_and_asked_as_their_sdks_have_it() {
    let server = Server::raw(|sent, _| {
        let body = match sent.body["model"].as_str() {
            Some("strict") => json!({"error": "`inputs` is empty", "error_type": "validation"}),
            _ => json!({
                "choices": [{"message": {"content": "Hi."}, "finish_reason": "stop"}],
                "usage": {"prompt_tokens": 94, "completion_tokens": 2, "num_cached_tokens": 48},
            }),
        };
        respond(200, "application/json", body.to_string())
    })
    .await;
    let ask = async |name, effort| {
        let model = Model::new(name).base_url(&server.url).api_key("test-key");
        let settings = Settings::new().reasoning_effort(effort).parameter("stop", "END");
        let ended = Agent::builder("a", model).settings(settings).build().unwrap().run("Go").await;
        (ended.and_then(Outcome::done), server.sent().pop().unwrap().body)
    };
    assert_eq!(ask("groq:qwen/qwen3-32b", "max").await.1["reasoning_effort"], "high");
    assert_eq!(ask("groq:openai/gpt-oss-20b", "none").await.1["reasoning_effort"], "low");
    assert_eq!(ask("mistral:m", "high").await.0.unwrap().usage.cache_read_tokens, 48);
    let (ended, body) = ask("huggingface:strict", "low").await;
    assert_eq!(
        (ended.unwrap_err().kind(), &body["stop"]),
        (ErrorKind::BadRequest, &json!(["END"]))
    );
}
