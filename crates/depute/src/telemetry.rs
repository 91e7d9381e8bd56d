//! Sending spans to an OpenTelemetry collector, as the standard variables say.

use std::io::Write;
use std::sync::{Mutex, Once};
use std::time::Duration;

use opentelemetry::trace::TracerProvider;
use opentelemetry::{Context, SpanId, TraceId};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{
    BatchSpanProcessor, IdGenerator, SdkTracerProvider, Span, SpanData, SpanExporter, SpanProcessor,
};
use tracing::Level;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use crate::{Error, lock};

/// Exports the spans of all runs over OTLP while it lives. Dropping it sends those that are left.
///
/// A program that has a `tracing` subscriber of its own needs none of this.
#[derive(Debug)]
#[must_use = "spans are exported only while it lives"]
pub struct Telemetry(SdkTracerProvider);

impl Telemetry {
    /// Becomes the global subscriber if `OTEL_EXPORTER_OTLP_ENDPOINT` or its `_TRACES_` form is
    /// set, or `OTEL_TRACES_EXPORTER` is `otlp`. Otherwise it does nothing.
    pub fn from_env() -> Result<Option<Self>, Error> {
        let is_asked = match variable("TRACES_EXPORTER") {
            Some(exporters) => exporters.split(',').any(|name| name.trim() == "otlp"),
            None => otlp("ENDPOINT").is_some(),
        };
        if !is_asked || variable("SDK_DISABLED").is_some_and(|off| off == "true") {
            return Ok(None);
        }
        let refused = |why: &str| Error::setup(format!("no spans are exported: {why}"));
        if otlp("PROTOCOL").is_some_and(|protocol| protocol != "http/protobuf") {
            return Err(refused("the OTLP protocol must be http/protobuf"));
        }
        let is_url = |url: &str| url.starts_with("http://") || url.starts_with("https://");
        if otlp("ENDPOINT").is_some_and(|url| !is_url(&url)) {
            return Err(refused("the OTLP endpoint must start with http:// or https://"));
        }
        let is_named = variable("SERVICE_NAME").is_some()
            || variable("RESOURCE_ATTRIBUTES").is_some_and(|all| all.contains("service.name="));
        let resource = Resource::builder();
        let resource =
            if is_named { resource } else { resource.with_service_name("depute") }.build();
        let first = batcher(&resource).map_err(|why| refused(&why))?;
        let batches = Batches(Mutex::new((std::process::id(), Some(first))), resource.clone());
        let provider = SdkTracerProvider::builder()
            .with_resource(resource)
            .with_id_generator(SystemIds)
            .with_span_processor(batches)
            .build();
        let layer = tracing_opentelemetry::layer()
            .with_tracer(provider.tracer("depute"))
            .with_location(false)
            .with_threads(false)
            .with_target(false)
            .with_tracked_inactivity(false)
            .with_filter(Targets::new().with_target("depute::", Level::INFO));
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))
            .map_err(|_| refused("the program has a `tracing` subscriber already"))?;
        Ok(Some(Self(provider)))
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        let _ = self.0.shutdown();
    }
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var(format!("OTEL_{name}")).ok()?;
    Some(value.trim().to_lowercase()).filter(|value| !value.is_empty())
}

fn otlp(name: &str) -> Option<String> {
    variable(&format!("EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("EXPORTER_OTLP_{name}")))
}

fn batcher(resource: &Resource) -> Result<BatchSpanProcessor, String> {
    let exporter = opentelemetry_otlp::SpanExporter::builder().with_http().build();
    let exporter = Candid(exporter.map_err(|error| error.to_string())?, Once::new());
    let mut batcher = BatchSpanProcessor::builder(exporter).build();
    batcher.set_resource(resource);
    Ok(batcher)
}

/// Says once that spans are being lost, which the SDK keeps to itself.
#[derive(Debug)]
struct Candid(opentelemetry_otlp::SpanExporter, Once);

impl SpanExporter for Candid {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        // The error is left out, since it may quote a URL with a key.
        let notice = "spans could not be exported; check the OTLP endpoint, which gets /v1/traces added, and its headers";
        let warn = || _ = writeln!(std::io::stderr(), "{notice}");
        self.0.export(batch).await.inspect_err(|_| self.1.call_once(warn))
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}

/// A batcher for each process, since its thread does not come with a fork.
#[derive(Debug)]
struct Batches(Mutex<(u32, Option<BatchSpanProcessor>)>, Resource);

impl Batches {
    fn with_own(&self, act: impl FnOnce(&BatchSpanProcessor) -> OTelSdkResult) -> OTelSdkResult {
        let mut slot = lock(&self.0);
        if slot.0 != std::process::id() {
            let own = (std::process::id(), batcher(&self.1).ok());
            std::mem::forget(std::mem::replace(&mut *slot, own));
        }
        slot.1.as_ref().map_or(Ok(()), act)
    }
}

impl SpanProcessor for Batches {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        let _ = self.with_own(|batcher| {
            batcher.on_end(span);
            Ok(())
        });
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.with_own(BatchSpanProcessor::force_flush)
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.with_own(|batcher| batcher.shutdown_with_timeout(timeout))
    }
}

/// Forks of one process would draw the same ids from the usual generator.
#[derive(Debug)]
struct SystemIds;

impl IdGenerator for SystemIds {
    fn new_trace_id(&self) -> TraceId {
        TraceId::from_bytes(random())
    }

    fn new_span_id(&self) -> SpanId {
        SpanId::from_bytes(random())
    }
}

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    // A run has no id without random numbers, so there is no span either.
    let _ = getrandom::fill(&mut bytes);
    bytes
}
