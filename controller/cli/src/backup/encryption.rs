//! A backup's encryption, in the format of the program `age`.

use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal, Read};
use std::path::{Path, PathBuf};

use age::secrecy::SecretString;
use age::{DecryptError, Decryptor, Encryptor, Identity, IdentityFile, Recipient, pq, scrypt, x25519};
use anyhow::{Context, anyhow, bail, ensure};

use crate::arguments;
use crate::settings::read_text;

/// What every encrypted file starts with.
const MAGIC: &[u8] = b"age-encryption.org/";

/// As `age` has them. The library would go by this machine's speed, and a slower machine could then not restore.
const WORK_FACTOR: u8 = 18;
const MAX_WORK_FACTOR: u8 = 22;

/// Gives `None` for `--unencrypted`.
pub fn encryptor(options: &arguments::Backup) -> anyhow::Result<Option<Encryptor>> {
    if options.unencrypted {
        return Ok(None);
    }
    let mut recipients = options.recipients.iter().map(|key| recipient(key)).collect::<anyhow::Result<Vec<_>>>()?;
    if recipients.is_empty() {
        let mut by_passphrase = scrypt::Recipient::new(new_passphrase(options.passphrase_file.as_deref())?);
        by_passphrase.set_work_factor(WORK_FACTOR);
        recipients.push(Box::new(by_passphrase));
    }
    Ok(Some(Encryptor::with_recipients(recipients.iter().map(Box::as_ref))?))
}

/// No error shows the text, which may be a private key.
#[expect(deprecated, reason = "X25519 is what the age-keygen of today's distributions makes")]
fn recipient(key: &str) -> anyhow::Result<Box<dyn Recipient>> {
    match (key.trim().parse::<x25519::Recipient>(), key.trim().parse::<pq::Recipient>()) {
        (Ok(recipient), _) => Ok(Box::new(recipient)),
        (_, Ok(recipient)) => Ok(Box::new(recipient)),
        _ => bail!("--recipient takes a whole public key that starts with age1, as `age-keygen -y FILE` prints it"),
    }
}

fn new_passphrase(file: Option<&Path>) -> anyhow::Result<SecretString> {
    if let Some(file) = file {
        return passphrase_in(file);
    }
    let advice = "a backup holds the controller's keys, so it is encrypted; give --recipient, --passphrase-file or --unencrypted";
    let passphrase = ask("A passphrase for the backup: ", advice)?;
    ensure!(!passphrase.is_empty(), "{advice}");
    ensure!(passphrase == ask("The same again: ", advice)?, "the two passphrases differ");
    Ok(passphrase.into())
}

/// `advice` is the error where nobody can be asked.
fn ask(question: &str, advice: &str) -> anyhow::Result<String> {
    let terminal = console::Term::stderr();
    ensure!(terminal.is_term() && std::io::stdin().is_terminal(), "{advice}");
    terminal.write_str(question)?;
    Ok(terminal.read_secure_line()?)
}

fn passphrase_in(file: &Path) -> anyhow::Result<SecretString> {
    let text = read_text(file).map_err(anyhow::Error::msg)?;
    let passphrase = text.trim_end_matches('\n');
    ensure!(
        !passphrase.is_empty() && !passphrase.contains('\n'),
        "{} must hold a passphrase, on one line",
        file.display()
    );
    Ok(passphrase.into())
}

/// A backup's file, which can be read several times with one passphrase.
pub struct Source {
    path: PathBuf,
    /// `None` if it is not encrypted.
    identities: Option<Vec<Box<dyn Identity + Send + Sync>>>,
}

impl Source {
    pub fn new(options: &arguments::Restore) -> anyhow::Result<Self> {
        let path = options.file.clone();
        ensure!(path.metadata()?.is_file(), "it is read several times, so it must be a regular file, and no pipe");
        let mut file = BufReader::new(File::open(&path)?);
        if !file.fill_buf()?.starts_with(MAGIC) {
            // Whoever has replaced the file would otherwise choose the authority and every step.
            ensure!(
                options.identity.is_none() && options.passphrase_file.is_none(),
                "it is not encrypted; if you know that it should not be, leave out --identity and --passphrase-file"
            );
            return Ok(Self { path, identities: None });
        }
        let has_passphrase = Decryptor::new_buffered(file).map_err(explain)?.is_scrypt();
        let identities = match (has_passphrase, &options.identity) {
            (false, Some(file)) => identities_in(file)?,
            (false, None) => bail!("it is encrypted to a recipient; give the private key with --identity FILE"),
            (true, _) => {
                let passphrase = match &options.passphrase_file {
                    Some(file) => passphrase_in(file)?,
                    None => {
                        ask("The backup's passphrase: ", "it has a passphrase; give --passphrase-file FILE")?.into()
                    }
                };
                let mut identity = scrypt::Identity::new(passphrase);
                identity.set_max_work_factor(MAX_WORK_FACTOR);
                vec![Box::new(identity) as _]
            }
        };
        Ok(Self { path, identities: Some(identities) })
    }

    pub fn open(&self) -> anyhow::Result<Box<dyn Read>> {
        let file = BufReader::new(File::open(&self.path)?);
        let Some(identities) = &self.identities else { return Ok(Box::new(file)) };
        let identities = identities.iter().map(|identity| &**identity as &dyn Identity);
        let decrypted = Decryptor::new_buffered(file).and_then(|decryptor| decryptor.decrypt(identities));
        Ok(Box::new(decrypted.map_err(explain)?))
    }
}

fn identities_in(file: &Path) -> anyhow::Result<Vec<Box<dyn Identity + Send + Sync>>> {
    let text = read_text(file).map_err(anyhow::Error::msg)?;
    let trimmed = Vec::from_iter(text.lines().map(str::trim)).join("\n");
    let parsed = IdentityFile::from_buffer(trimmed.as_bytes());
    Ok(parsed.with_context(|| format!("{} is not what `age-keygen` writes", file.display()))?.into_identities()?)
}

fn explain(error: DecryptError) -> anyhow::Error {
    match error {
        DecryptError::NoMatchingKeys => anyhow!("it is encrypted to other keys than that"),
        DecryptError::DecryptionFailed => anyhow!("the passphrase is wrong"),
        other => anyhow!("it is damaged: {other}"),
    }
}
