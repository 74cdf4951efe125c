//! Trust at first contact: the server's chain must lead to a certificate that the token pins.

use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, Error, PeerIncompatible, RootCertStore, SignatureScheme};
use stoker_proto::JoinToken;

#[derive(Debug)]
pub struct Pinned {
    pins: Vec<Vec<u8>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Pinned {
    pub fn new(token: &JoinToken) -> Self {
        Self {
            pins: [token.pin.clone()].into_iter().chain(token.next_pin.clone()).collect(),
            algorithms: default_provider().signature_verification_algorithms,
        }
    }

    fn matches(&self, certificate: &CertificateDer) -> bool {
        self.pins.iter().any(|pin| digest(&SHA256, certificate).as_ref() == pin)
    }

    pub fn matches_any_of(&self, pem: &str) -> bool {
        CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().any(|certificate| self.matches(&certificate))
    }
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let authority = chain.iter().find(|certificate| self.matches(certificate)).ok_or_else(|| {
            Error::General(
                "its certificate authority does not match the token's pin, so the secret was not sent".into(),
            )
        })?;
        // Anybody can show the authority's certificate; only the controller has one that it signed.
        let mut roots = RootCertStore::empty();
        roots.add(authority.clone())?;
        WebPkiServerVerifier::builder_with_provider(Arc::new(roots), Arc::new(default_provider()))
            .build()
            .map_err(|error| Error::General(error.to_string()))?
            .verify_server_cert(leaf, &[], name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
    use stoker_proto::SERVER_NAME;

    use super::*;

    /// A new authority's certificate and a server certificate that it signed.
    fn chain() -> (CertificateDer<'static>, CertificateDer<'static>) {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let server = CertificateParams::new([SERVER_NAME.to_owned()]).unwrap();
        let server = server.signed_by(&KeyPair::generate().unwrap(), &authority).unwrap();
        (authority.der().clone(), server.der().clone())
    }

    #[test]
    fn only_a_server_that_the_pinned_authority_signed_is_trusted() {
        let (authority, server) = chain();
        let (other_authority, impostor) = chain();
        let pinned =
            Pinned::new(&JoinToken { pin: digest(&SHA256, &authority).as_ref().to_vec(), ..JoinToken::default() });
        let trusts = |leaf, shown: &CertificateDer| {
            let name = SERVER_NAME.try_into().unwrap();
            pinned.verify_server_cert(leaf, std::slice::from_ref(shown), &name, &[], UnixTime::now()).is_ok()
        };
        assert!(trusts(&server, &authority));
        assert!(!trusts(&impostor, &other_authority));
        assert!(!trusts(&impostor, &authority));
    }
}
