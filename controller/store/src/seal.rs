//! Encryption at rest. Parameters, scripts, logs and files can all hold secrets, so every record is sealed,
//! and none has to be told apart.
//!
//! A sealed value is AES-256-GCM's ciphertext and tag, followed by the random nonce.

use anyhow::{Context, anyhow};
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::hmac;

use super::StoreError;

pub struct Seal {
    cipher: RandomizedNonceKey,
    namer: hmac::Key,
}

impl Seal {
    pub fn new(key: &[u8]) -> anyhow::Result<Self> {
        anyhow::ensure!(key.len() == 32, "a storage key has 32 bytes");
        let derive = |purpose: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), purpose.as_bytes());
        Ok(Self {
            cipher: RandomizedNonceKey::new(&AES_256_GCM, derive("seal").as_ref())?,
            namer: hmac::Key::new(hmac::HMAC_SHA256, derive("name").as_ref()),
        })
    }

    pub(super) fn close(&self, mut bytes: Vec<u8>) -> anyhow::Result<Vec<u8>> {
        let nonce = self.cipher.seal_in_place_append_tag(Aad::empty(), &mut bytes)?;
        bytes.extend_from_slice(nonce.as_ref());
        Ok(bytes)
    }

    pub(super) fn open(&self, mut bytes: Vec<u8>) -> anyhow::Result<Vec<u8>> {
        let nonce = bytes.split_off(bytes.len().checked_sub(NONCE_LEN).context(StoreError::Damaged)?);
        let opened = self.cipher.open_in_place(Nonce::try_assume_unique_for_key(&nonce)?, Aad::empty(), &mut bytes);
        let length = opened
            .map_err(|_| {
                anyhow!("a record has been changed, or storage.key is not this database's").context(StoreError::Damaged)
            })?
            .len();
        bytes.truncate(length);
        Ok(bytes)
    }

    /// A key for a row that says nothing about its content.
    pub(super) fn name(&self, bytes: &[u8]) -> String {
        hex::encode(hmac::sign(&self.namer, bytes))
    }
}
