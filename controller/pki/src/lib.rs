//! Stoker's certificate authority, and what its certificates say of their holders. It reads and writes no file.

mod trust;

use std::sync::Arc;

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SubjectPublicKeyInfo,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use stoker_model::digest;
use time::{Duration, OffsetDateTime};
use x509_parser::prelude::{FromDer, X509Certificate, X509Name};

pub use self::trust::Trust;

/// Certificates are dated back by this much, so that a clock that is some minutes behind does no harm.
const SKEW: Duration = Duration::hours(1);
const AUTHORITY_LIFE: Duration = Duration::days(30 * 365);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Party {
    Node,
    Operator,
    /// One that relays.
    Controller,
}

impl Party {
    /// The subject's organisational unit.
    pub fn word(self) -> &'static str {
        match self {
            Self::Node => "node",
            Self::Operator => "operator",
            Self::Controller => "controller",
        }
    }
}

/// Who is calling, by a certificate that the handshake has verified.
#[derive(Clone, Debug)]
pub struct Caller {
    pub party: Party,
    pub name: String,
    /// As in an operator's record. It is the subject's organisation.
    pub id: String,
    /// The digest of the public key.
    pub key: String,
    /// The [name](Authority::name) of the authority that has signed it.
    pub authority: String,
    pub issued: OffsetDateTime,
    pub expires: OffsetDateTime,
    /// DER.
    pub certificate: Arc<[u8]>,
}

impl Caller {
    pub fn of(der: &[u8]) -> Option<Self> {
        let (_, certificate) = X509Certificate::from_der(der).ok()?;
        let unit = certificate.subject().iter_organizational_unit().next()?.as_str().ok()?;
        Some(Self {
            party: [Party::Node, Party::Operator, Party::Controller].into_iter().find(|party| party.word() == unit)?,
            name: common_name(certificate.subject())?,
            id: certificate.subject().iter_organization().filter_map(|id| id.as_str().ok()).collect(),
            key: digest::of(&certificate.public_key().subject_public_key.data),
            authority: common_name(certificate.issuer())?,
            issued: certificate.validity().not_before.to_datetime().checked_add(SKEW)?,
            expires: certificate.validity().not_after.to_datetime(),
            certificate: der.into(),
        })
    }

    pub fn of_pem(certificate: &str) -> Option<Self> {
        Self::of(&CertificateDer::from_pem_slice(certificate.as_bytes()).ok()?)
    }

    pub fn is_past_half_life(&self) -> bool {
        OffsetDateTime::now_utc() - self.issued > (self.expires - self.issued) / 2
    }
}

fn common_name(name: &X509Name) -> Option<String> {
    Some(name.iter_common_name().next()?.as_str().ok()?.into())
}

pub struct Authority {
    /// No two of one fleet have the same. A handshake picks the authority by it, so it says whose key has signed.
    pub name: String,
    issuer: Issuer<'static, KeyPair>,
    pub certificate: CertificateDer<'static>,
    pub pem: String,
    pub expires: OffsetDateTime,
    /// Of the certificates that it signs.
    life: Duration,
}

impl Authority {
    /// A new authority's certificate and key, as one PEM text.
    pub fn generate() -> anyhow::Result<String> {
        let key = KeyPair::generate()?;
        let name = format!("Stoker certificate authority {:08x}", u32::from_be_bytes(stoker_model::random()?));
        let mut params = params(&name, AUTHORITY_LIFE, Vec::new())?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(params.self_signed(&key)?.pem() + &key.serialize_pem())
    }

    pub fn from_pem(text: &str, life: std::time::Duration) -> anyhow::Result<Self> {
        let (pem, key) = text.split_at(text.find("-----BEGIN PRIVATE KEY").context("it holds no private key")?);
        let certificate = CertificateDer::from_pem_slice(pem.as_bytes())?;
        let (_, parsed) = X509Certificate::from_der(&certificate)?;
        Ok(Self {
            name: common_name(parsed.subject()).context("its certificate has no name")?,
            issuer: Issuer::from_ca_cert_der(&certificate, KeyPair::from_pem(key)?)?,
            expires: parsed.validity().not_after.to_datetime(),
            certificate,
            pem: pem.into(),
            life: life.try_into()?,
        })
    }

    pub fn pin(&self) -> Vec<u8> {
        aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &self.certificate).as_ref().to_vec()
    }

    /// A client's certificate. It cannot serve, so no node can pose as the controller.
    pub fn certify(&self, party: Party, name: &str, id: &str, key: &impl PublicKeyData) -> anyhow::Result<String> {
        let mut params = params(name, self.life, Vec::new())?;
        params.distinguished_name.push(DnType::OrganizationalUnitName, party.word());
        if !id.is_empty() {
            params.distinguished_name.push(DnType::OrganizationName, id);
        }
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }

    pub fn renew(&self, caller: &Caller) -> anyhow::Result<String> {
        self.certify(
            caller.party,
            &caller.name,
            &caller.id,
            &SubjectPublicKeyInfo::from_der(X509Certificate::from_der(&caller.certificate)?.1.public_key().raw)?,
        )
    }

    /// Whether half of a certificate's life is over, or it has more left than a new one, as after the clock was set back.
    pub fn is_due(&self, expires: OffsetDateTime) -> bool {
        !(self.life / 2..=self.life + SKEW).contains(&(expires - OffsetDateTime::now_utc()))
    }

    /// When a certificate that is signed now expires.
    pub fn expiry(&self) -> OffsetDateTime {
        OffsetDateTime::now_utc() + self.life
    }

    /// How often to ask [`Self::is_due`].
    pub fn check_interval(&self) -> std::time::Duration {
        (self.life / 8_u8).min(Duration::hours(1)).unsigned_abs()
    }

    pub fn certify_server(&self, names: Vec<String>, key: &KeyPair) -> anyhow::Result<CertificateDer<'static>> {
        let mut params = params("Stoker controller", self.life, names)?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        Ok(params.signed_by(key, &self.issuer)?.into())
    }
}

/// The public key of a signing request, whose signature proves that the sender holds the private one.
/// All else that it asks for, such as names or being an authority, is ignored.
pub fn requested_key(request: &[u8]) -> Result<rcgen::PublicKey, rcgen::Error> {
    Ok(CertificateSigningRequestParams::from_der(&request.into())?.public_key)
}

fn params(name: &str, life: Duration, names: Vec<String>) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    let now = OffsetDateTime::now_utc();
    params.not_before = now - SKEW;
    params.not_after = now + life;
    params.serial_number = Some(stoker_model::random::<16>()?.to_vec().into());
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.use_authority_key_identifier_extension = true;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}
