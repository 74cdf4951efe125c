//! TLS 1.3: the server's own certificate, and the clients'.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use rcgen::KeyPair;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, RootCertStore, ServerConfig, SignatureScheme};
use stoker_pki::{Caller, Trust};
use stoker_proto::SERVER_NAME;
use time::OffsetDateTime;
use tonic::{Request, Status};

use super::authorities::Authorities;
use super::listener::Peer;
use super::status::invalid;

pub fn host(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host)
}

pub fn config(own: Arc<OwnCertificate>) -> anyhow::Result<ServerConfig> {
    let provider = Arc::new(default_provider());
    let clients = Clients { authorities: own.authorities.clone(), provider: provider.clone() };
    let config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(Arc::new(clients))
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
    authorities: Authorities,
    names: Vec<String>,
    current: Mutex<Issued>,
}

struct Issued {
    chain: Arc<CertifiedKey>,
    expires: OffsetDateTime,
    under: Arc<Trust>,
}

impl OwnCertificate {
    pub fn new<'a>(authorities: &Authorities, hosts: impl Iterator<Item = &'a str>) -> anyhow::Result<Arc<Self>> {
        // Stoker's own clients expect the fixed name. The others are for any other client.
        let hosts = [SERVER_NAME, "localhost", "127.0.0.1"].into_iter().chain(hosts);
        let names: Vec<_> = hosts.map(|host| host.trim_matches(['[', ']']).into()).collect();
        Ok(Arc::new(Self {
            current: Mutex::new(issue(authorities.trust(), &names)?),
            authorities: authorities.clone(),
            names,
        }))
    }

    pub fn expires(&self) -> OffsetDateTime {
        self.current.lock().expires
    }
}

fn issue(trust: Arc<Trust>, names: &[String]) -> anyhow::Result<Issued> {
    let key = KeyPair::generate()?;
    let authority = trust.for_servers();
    // The authorities' certificates go along. A joining agent holds them against its pin, and the command line learns
    // of a rotation from them.
    let mut chain = vec![authority.certify_server(names.into(), &key)?];
    chain.extend(trust.all().map(|authority| authority.certificate.clone()));
    let chain = Arc::new(CertifiedKey::from_der(chain, key.into(), &default_provider())?);
    Ok(Issued { chain, expires: authority.expiry(), under: trust })
}

impl std::fmt::Debug for OwnCertificate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OwnCertificate").finish_non_exhaustive()
    }
}

impl ResolvesServerCert for OwnCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let mut current = self.current.lock();
        let trust = self.authorities.trust();
        if trust.current.is_due(current.expires) || !Arc::ptr_eq(&trust, &current.under) {
            match issue(trust, &self.names) {
                Ok(new) => *current = new,
                Err(error) => tracing::error!("cannot renew the server's certificate: {error:#}"),
            }
        }
        Some(current.chain.clone())
    }
}

/// Verifies all of a client's certificate but its dates, which the guard judges.
struct Clients {
    authorities: Authorities,
    provider: Arc<CryptoProvider>,
}

impl std::fmt::Debug for Clients {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Clients").finish_non_exhaustive()
    }
}

impl ClientCertVerifier for Clients {
    /// Enrolment takes a caller without a certificate. The guard turns one away from all else.
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    /// They would change with a rotation, and a client has only one certificate to pick from.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let issued = Caller::of(leaf).and_then(|caller| u64::try_from(caller.issued.unix_timestamp()).ok());
        let then = issued.map(|seconds| UnixTime::since_unix_epoch(std::time::Duration::from_secs(seconds)));
        let mut roots = RootCertStore::empty();
        self.authorities.trust().all().try_for_each(|authority| roots.add(authority.certificate.clone()))?;
        let verifier = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), self.provider.clone()).build();
        verifier.map_err(|error| Error::General(error.to_string()))?.verify_client_cert(
            leaf,
            chain,
            then.unwrap_or(now),
        )
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.provider.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.provider.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

/// The public key of a client's signing request.
pub fn requested_key(request: &[u8]) -> Result<rcgen::PublicKey, Status> {
    stoker_pki::requested_key(request).map_err(|error| invalid(format!("the signing request is not valid: {error}")))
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
