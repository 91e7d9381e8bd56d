//! What stands around a provider: cost, fallbacks and limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use depute::serde_json::Value;
use depute::{Failure, Live, Model, Price, Provider, Reply, Request, TeamFile, Usage};
use futures_util::future::join_all;

use crate::support::*;

/// What a run on this model spends when its one reply reports this usage.
async fn spent(name: &str, reported: Value, price: Option<Price>) -> Usage {
    let server = Server::raw(move |sent, _| {
        let mut body = Protocol::of(&sent.path).whole(&say("Hi."));
        body["usage"] = reported.clone();
        respond(200, "application/json", body.to_string())
    })
    .await;
    let model = price
        .into_iter()
        .fold(Model::new(name).base_url(&server.url).api_key("test-key"), Model::price);
    Way::Whole.done(Agent::builder("a", model).build().unwrap().run("Go")).await.usage
}

fn counts(usage: Usage) -> [u64; 5] {
    [
        usage.input_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.output_tokens,
        usage.reasoning_tokens,
    ]
}

fn micro_dollars(usage: Usage) -> Option<u64> {
    usage.cost.map(|cost| (cost * 1e6).round() as u64)
}

#[tokio::test]
async fn usage_has_cached_and_reasoning_tokens_and_a_cost_from_the_table() {
    let openai = json!({"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 600}, "output_tokens": 100, "output_tokens_details": {"reasoning_tokens": 40}});
    let usage = spent("openai-responses:gpt-4.1-mini", openai, None).await;
    // $0.40, $0.10 and $1.60 a million.
    assert_eq!(
        (counts(usage), micro_dollars(usage)),
        ([1000, 600, 0, 100, 40], Some(160 + 60 + 160))
    );

    let claude = json!({"input_tokens": 100, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": 400, "output_tokens": 10});
    let usage = spent("claude:claude-sonnet-4-5", claude, None).await;
    // $3, $0.30, $3.75 and $15 a million.
    assert_eq!(
        (counts(usage), micro_dollars(usage)),
        ([1500, 1000, 400, 10, 0], Some(300 + 300 + 1500 + 150))
    );
}

#[tokio::test]
async fn a_given_price_goes_over_the_providers_and_an_unknown_one_is_not_zero() {
    let plain = json!({"prompt_tokens": 10, "completion_tokens": 5});
    let charged =
        json!({"prompt_tokens": 10, "completion_tokens": 5, "cost": 0.5, "is_byok": false});
    let hidden = json!({"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115});
    let price = Some(Price::new(1.0, 2.0));
    assert_eq!(spent("openai:home-made", plain.clone(), None).await.cost, None);
    assert_eq!(spent("claude:claude-unheard-of", plain, None).await.cost, None);
    assert_eq!(spent("openai:gpt-4.1-mini", Value::Null, price).await.cost, None);
    assert_eq!(spent("openrouter:x", charged.clone(), None).await.cost, Some(0.5));
    assert_eq!(micro_dollars(spent("openrouter:x", charged, price).await), Some(20));
    assert_eq!(micro_dollars(spent("gemini:x", hidden, price).await), Some(220));
}

both_ways! {
    async fn cost_is_known_by_agent_and_for_the_run(way) {
        for (sub_price, total) in [(Some(Price::new(10.0, 0.0)), Some(120)), (None, None)] {
            let server = Server::script([call("agent_sub", json!({"task": "t"})), say("x"), say("y")]).await;
            let sub = Agent::builder("sub", sub_price.into_iter().fold(server.model(), Model::price)).description("Helps.");
            let lead = Agent::builder("lead", server.model().price(Price::new(1.0, 0.0))).delegate(sub.build().unwrap());
            let done = way.done(lead.build().unwrap().run("Go")).await;
            assert_eq!((micro_dollars(done.usage_by_agent["lead"]), micro_dollars(done.usage)), (Some(20), total));
            assert_eq!(done.usage_by_agent["sub"].input_tokens, 10);
        }
    }

    async fn a_fallback_takes_over_in_mid_run_with_its_own_key(way) {
        let main = Server::script([call("pay", json!({})), refuse(429, "insufficient_quota")]).await;
        let (down, spare) = (Server::script([refuse(503, "down")]).await, Server::script([say("Paid.")]).await);
        let model = main.model().retries(0).fallback(Model::new("other").base_url(&down.url)).fallback(spare.speaking(Protocol::Anthropic).api_key("spare-key"));
        let ledger = Ledger::default();
        assert_eq!(way.done(Agent::builder("a", model).tool(ledger.tool("pay")).build().unwrap().run("Go")).await.text, "Paid.");
        assert!(!down.sent()[0].headers.values().any(|value| value == "Bearer test-key"));
        assert!(spare.sent()[0].raw.contains("pay ok") && spare.sent()[0].headers["x-api-key"] == "spare-key");
        assert_eq!(ledger.entries().len(), 1);
    }

    async fn a_fallback_is_no_way_round_a_refusal_and_every_failure_is_named(way) {
        let server = Server::script([say("").ending(End::Refused), refuse(503, "first down"), refuse(503, "second down")]).await;
        let agent = Agent::builder("a", server.model().retries(0).fallback("second")).build().unwrap();
        assert_eq!((way.error(agent.run("Go")).await.kind(), server.sent().len()), (ErrorKind::Refused, 1));
        assert_has(way.error(agent.run("Go")).await, &["first down", "`openai-chat:second`", "second down"]);
    }
}

/// Takes a second to reply, and notes how many requests it has had at once.
#[derive(Default)]
struct Busy {
    now: AtomicUsize,
    most: Arc<AtomicUsize>,
}

#[depute::async_trait]
impl Provider for Busy {
    fn name(&self) -> &str {
        "busy"
    }

    async fn complete(&self, _: &Request, _: &mut Live) -> Result<Reply, Failure> {
        self.most.fetch_max(self.now.fetch_add(1, Ordering::Relaxed) + 1, Ordering::Relaxed);
        tokio::time::sleep(Duration::from_secs(1)).await;
        self.now.fetch_sub(1, Ordering::Relaxed);
        Ok("Hi.".into())
    }
}

#[tokio::test(start_paused = true)]
async fn limits_are_shared_by_every_run_and_agent_on_a_model() {
    let (few_at_once, slowly): (fn(_) -> _, fn(_) -> _) =
        (|m: Model| m.max_concurrent(3), |m: Model| m.requests_per_minute(30));
    for (limit, expected) in [(few_at_once, (3, 4)), (slowly, (1, 23))] {
        let (busy, started) = (Busy::default(), tokio::time::Instant::now());
        let most = busy.most.clone();
        let model = limit(Model::from_provider(busy));
        let agents = ["a", "b"].map(|name| Agent::builder(name, &model).build().unwrap());
        assert!(
            join_all((0..12).map(|n| agents[n % 2].run("Go").text()))
                .await
                .iter()
                .all(Result::is_ok)
        );
        assert_eq!((most.load(Ordering::Relaxed), started.elapsed().as_secs()), expected);
    }
}

#[tokio::test]
async fn a_team_file_sets_all_of_this() {
    let server = Server::script([refuse(503, "down"), say("Hi.")]).await;
    let text = format!(
        "model:\n  name: vllm:main\n  base_url: {}\n  retries: 0\n  max_concurrent: 2\n  requests_per_minute: 6000\n  extra_body: {{top_k: 3}}\n  \
         fallbacks: [{{name: spare, price: {{input: 1, output: 0}}, dialect: {{max_tokens_field: limit}}}}]\n\
         agents: {{a: {{max_tokens: 5, reasoning_effort: low}}}}",
        server.url
    );
    let done =
        Way::Whole.done(TeamFile::parse(&text, "t.yaml").unwrap().build().unwrap().run("Go")).await;
    let fields = ["model", "top_k", "limit", "reasoning_effort"]
        .map(|name| server.sent()[1].body[name].clone());
    assert_eq!(
        (json!(fields), micro_dollars(done.usage)),
        (json!(["spare", 3, 5, "low"]), Some(10))
    );
}
