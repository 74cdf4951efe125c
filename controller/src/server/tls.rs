//! TLS 1.3: the server's own certificate, the clients', and who may call a service.

use std::sync::{Arc, Mutex, PoisonError};

use rcgen::KeyPair;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::{DigitallySignedStruct, DistinguishedName, Error, RootCertStore, ServerConfig, SignatureScheme};
use stoker_proto::SERVER_NAME;
use time::OffsetDateTime;
use tonic::{Request, Status};

use super::authority::{Authority, Caller, Role};
use super::listener::Peer;

pub fn config(authority: &Arc<Authority>, addresses: &[String]) -> anyhow::Result<ServerConfig> {
    // Stoker's own clients expect the fixed name. The others are for any other gRPC client.
    let hosts = addresses.iter().filter_map(|address| Some(address.rsplit_once(':')?.0.trim_matches(['[', ']'])));
    let names: Vec<_> = [SERVER_NAME, "localhost", "127.0.0.1"].into_iter().chain(hosts).map(Into::into).collect();
    let own = OwnCertificate { current: Mutex::new(issue(authority, &names)?), authority: authority.clone(), names };

    let provider = Arc::new(default_provider());
    let mut roots = RootCertStore::empty();
    roots.add(authority.certificate.clone())?;
    let clients = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider.clone()).build()?;
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(Arc::new(Undated(clients)))
        .with_cert_resolver(Arc::new(own));
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(config)
}

/// Made anew, with a new key, by the first handshake that finds it due.
struct OwnCertificate {
    authority: Arc<Authority>,
    names: Vec<String>,
    /// With its expiry.
    current: Mutex<(Arc<CertifiedKey>, OffsetDateTime)>,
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
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        if self.authority.is_due(current.1) {
            match issue(&self.authority, &self.names) {
                Ok(new) => *current = new,
                Err(error) => tracing::error!("cannot renew the server's certificate: {error:#}"),
            }
        }
        Some(current.0.clone())
    }
}

/// Verifies all of a client's certificate but its dates, which [`only`] judges by the role.
#[derive(Debug)]
struct Undated(Arc<dyn ClientCertVerifier>);

impl ClientCertVerifier for Undated {
    /// Enrolment takes a caller without a certificate. The other services turn one away, in [`only`].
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

/// Guards a whole service, so that a new method is closed from the start.
///
/// A node's certificate may have expired: the handshake has proved its key, and the fleet says whether that is
/// still the node's. An operator has nothing but the certificate.
pub fn only(role: Role) -> impl FnMut(Request<()>) -> Result<Request<()>, Status> + Clone {
    move |request| match (caller(&request)?, peer(&request)?.since) {
        (caller, _) if caller.role != role => Err(Status::permission_denied(format!(
            "this call is for {}s, and the certificate is the {} {}'s",
            role.word(),
            caller.role.word(),
            caller.name
        ))),
        (caller, connected) if role == Role::Operator && caller.expires < connected => {
            Err(Status::unauthenticated(format!(
                "the certificate of {} expired on {}; copy the server's admin.toml again",
                caller.name,
                caller.expires.date()
            )))
        }
        _ => Ok(request),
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
