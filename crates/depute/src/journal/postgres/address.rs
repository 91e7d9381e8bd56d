//! A database's URL, and its TLS.

use std::sync::Arc;
use std::time::Duration;

use reqwest::Url;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

const CONNECTIONS: usize = 8;
const SILENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Address {
    pub(super) config: Config,
    pub(super) tls: MakeRustlsConnect,
    pub(super) connections: usize,
    /// The host and the database, with no password.
    pub(super) label: String,
}

impl Address {
    /// No message repeats the URL, which may hold a password.
    pub(super) fn parse(url: &str) -> Result<Self, String> {
        let form =
            "write it as postgres://USER:PASSWORD@HOST:PORT/DATABASE, with other signs %-encoded";
        let mut url = Url::parse(url.trim()).map_err(|_| form)?;
        let [mode, roots, size] =
            ["sslmode", "sslrootcert", "pool_size"].map(|name| take(&mut url, name));
        let mut config: Config =
            url.as_str().parse().map_err(|e| format!("{}; {form}", super::causes(&e)))?;
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(SILENCE);
        }
        config.keepalives_idle(SILENCE).keepalives_interval(SILENCE).tcp_user_timeout(SILENCE * 3);
        let is_local = config.get_hostaddrs().iter().all(std::net::IpAddr::is_loopback)
            && config.get_hosts().iter().all(|host| match host {
                Host::Tcp(name) => matches!(&**name, "localhost" | "127.0.0.1" | "::1"),
                #[cfg(unix)]
                Host::Unix(_) => true,
            });
        let usual = if is_local && roots.is_none() { "disable" } else { "verify-full" };
        let (mode, verifies) = match mode.as_deref().unwrap_or(usual) {
            "disable" => (SslMode::Disable, false),
            "prefer" => (SslMode::Prefer, roots.is_some()),
            "require" => (SslMode::Require, roots.is_some()),
            "verify-ca" | "verify-full" => (SslMode::Require, true),
            _ => return Err("`sslmode` must be disable, prefer, require or verify-full".into()),
        };
        config.ssl_mode(mode);
        let connections = size
            .map_or(Some(CONNECTIONS), |size| size.parse().ok().filter(|n| (1..=1000).contains(n)));
        Ok(Self {
            tls: MakeRustlsConnect::new(tls(verifies, roots.as_deref())?),
            connections: connections.ok_or("`pool_size` must be 1 to 1000")?,
            label: format!(
                "{}/{}",
                url.host_str().unwrap_or_default(),
                config.get_dbname().unwrap_or_default()
            ),
            config,
        })
    }
}

/// Takes out a parameter that the driver would refuse, and leaves the others as they are written.
fn take(url: &mut Url, name: &str) -> Option<String> {
    let value = url.query_pairs().find(|(key, _)| key == name)?.1.into_owned();
    let others = url.query()?.split('&').filter(|pair| pair.split('=').next() != Some(name));
    let others = Vec::from_iter(others).join("&");
    url.set_query(Some(&*others).filter(|others| !others.is_empty()));
    Some(value)
}

fn tls(verifies: bool, root_file: Option<&str>) -> Result<ClientConfig, String> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let anyone = Arc::new(Anyone(provider.signature_verification_algorithms));
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| error.to_string())?;
    if !verifies {
        return Ok(builder
            .dangerous()
            .with_custom_certificate_verifier(anyone)
            .with_no_client_auth());
    }
    let certificates = match root_file.filter(|file| *file != "system") {
        Some(file) => CertificateDer::pem_file_iter(file)
            .and_then(Iterator::collect)
            .map_err(|error| format!("its `sslrootcert`, {file}, cannot be read: {error}"))?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

/// Takes any certificate, which is what `sslmode=require` means to every Postgres client.
#[derive(Debug)]
struct Anyone(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for Anyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
