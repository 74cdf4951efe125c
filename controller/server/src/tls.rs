//! TLS 1.3: the server's own certificate, and the clients'.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use rcgen::KeyPair;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, RootCertStore, ServerConfig, SignatureScheme};
use stoker_pki::{Authority, Caller};
use stoker_proto::SERVER_NAME;
use time::OffsetDateTime;
use tonic::{Request, Status};

use super::listener::Peer;

pub fn host(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host)
}

pub fn config(own: Arc<OwnCertificate>) -> anyhow::Result<ServerConfig> {
    let provider = Arc::new(default_provider());
    let mut roots = RootCertStore::empty();
    roots.add(own.authority.certificate.clone())?;
    let clients = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider.clone()).build()?;
    let config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(Arc::new(Undated(clients)))
        .with_cert_resolver(own);
    Ok(with_protocols(config))
}

/// A browser is asked for no certificate.
pub fn for_browsers(certificate: Arc<dyn ResolvesServerCert>) -> anyhow::Result<ServerConfig> {
    let builder = ServerConfig::builder_with_provider(Arc::new(default_provider()))
        .with_protocol_versions(&[&rustls::version::TLS13])?;
    Ok(with_protocols(builder.with_no_client_auth().with_cert_resolver(certificate)))
}

fn with_protocols(mut config: ServerConfig) -> ServerConfig {
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    config
}

/// A PEM file with a chain of certificates and a key.
pub fn from_file(path: &Path) -> anyhow::Result<Arc<dyn ResolvesServerCert>> {
    let read = || {
        let chain = CertificateDer::pem_file_iter(path)?.collect::<Result<_, _>>()?;
        anyhow::Ok(CertifiedKey::from_der(
            chain,
            PrivateKeyDer::from_pem_file(path).context("it needs a private key")?,
            &default_provider(),
        )?)
    };
    Ok(Arc::new(SingleCertAndKey::from(
        read().with_context(|| format!("cannot use the certificate in {}", path.display()))?,
    )))
}

/// Made anew, with a new key, by the first handshake that finds it due.
pub struct OwnCertificate {
    authority: Arc<Authority>,
    names: Vec<String>,
    /// With its expiry.
    current: Mutex<(Arc<CertifiedKey>, OffsetDateTime)>,
}

impl OwnCertificate {
    pub fn new<'a>(authority: &Arc<Authority>, hosts: impl Iterator<Item = &'a str>) -> anyhow::Result<Arc<Self>> {
        // Stoker's own clients expect the fixed name. The others are for any other client.
        let hosts = [SERVER_NAME, "localhost", "127.0.0.1"].into_iter().chain(hosts);
        let names: Vec<_> = hosts.map(|host| host.trim_matches(['[', ']']).into()).collect();
        Ok(Arc::new(Self { current: Mutex::new(issue(authority, &names)?), authority: authority.clone(), names }))
    }

    pub fn expires(&self) -> OffsetDateTime {
        self.current.lock().1
    }
}

fn issue(authority: &Authority, names: &[String]) -> anyhow::Result<(Arc<CertifiedKey>, OffsetDateTime)> {
    let key = KeyPair::generate()?;
    // The authority's certificate goes along, for a joining agent to hold against its pin.
    let chain = vec![authority.certify_server(names.into(), &key)?, authority.certificate.clone()];
    Ok((Arc::new(CertifiedKey::from_der(chain, key.into(), &default_provider())?), authority.expiry()))
}

impl std::fmt::Debug for OwnCertificate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OwnCertificate").finish_non_exhaustive()
    }
}

impl ResolvesServerCert for OwnCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let mut current = self.current.lock();
        if self.authority.is_due(current.1) {
            match issue(&self.authority, &self.names) {
                Ok(new) => *current = new,
                Err(error) => tracing::error!("cannot renew the server's certificate: {error:#}"),
            }
        }
        Some(current.0.clone())
    }
}

/// Verifies all of a client's certificate but its dates, which the guard judges.
#[derive(Debug)]
struct Undated(Arc<dyn ClientCertVerifier>);

impl ClientCertVerifier for Undated {
    /// Enrolment takes a caller without a certificate. The guard turns one away from all else.
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.0.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let issued = Caller::of(leaf).and_then(|caller| u64::try_from(caller.issued.unix_timestamp()).ok());
        let then = issued.map(|seconds| UnixTime::since_unix_epoch(std::time::Duration::from_secs(seconds)));
        self.0.verify_client_cert(leaf, chain, then.unwrap_or(now))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}

pub fn peer<T>(request: &Request<T>) -> Result<&Arc<Peer>, Status> {
    request.extensions().get::<Arc<Peer>>().ok_or_else(|| Status::unauthenticated("the caller is not known"))
}

pub fn caller<T>(request: &Request<T>) -> Result<Caller, Status> {
    peer(request)?
        .caller
        .clone()
        .ok_or_else(|| Status::unauthenticated("this call needs a certificate from this controller"))
}
