//! User data of several parts.

use base64::prelude::{BASE64_STANDARD, Engine};
use stoker_model::digest;

pub struct Part {
    /// Of `text/`. Empty for `plain`.
    pub subtype: String,
    pub filename: String,
    pub text: String,
}

pub fn message(parts: &[Part]) -> String {
    let boundary = format!(
        "==============={}==",
        &digest::of(String::from_iter(parts.iter().map(|part| part.text.as_str())))[..19]
    );
    let word = |text: &str| text.replace(|character: char| character.is_control() || "\"\\;".contains(character), "_");
    let mut message = format!("Content-Type: multipart/mixed; boundary=\"{boundary}\"\nMIME-Version: 1.0\n\n");
    for Part { subtype, filename, text } in parts {
        let (charset, encoding, body) = if text.is_ascii() {
            ("us-ascii", "7bit", text.clone())
        } else {
            ("utf-8", "base64", BASE64_STANDARD.encode(text))
        };
        let subtype = if subtype.is_empty() { "plain".into() } else { word(subtype) };
        let named = if filename.is_empty() {
            String::new()
        } else {
            format!("Content-Disposition: attachment; filename=\"{}\"\n", word(filename))
        };
        message += &format!(
            "--{boundary}\nContent-Type: text/{subtype}; charset=\"{charset}\"\nMIME-Version: 1.0\nContent-Transfer-Encoding: {encoding}\n{named}\n{body}\n"
        );
    }
    message + &format!("--{boundary}--\n")
}

/// What is no MIME message is its own one part.
pub fn parts(text: &str) -> Result<Vec<Part>, String> {
    let mut head = text.lines().take_while(|line| !line.is_empty() && !line.starts_with('#'));
    if !head.any(|line| line.to_lowercase().starts_with("mime-version:")) {
        return Ok(vec![Part { subtype: String::new(), filename: String::new(), text: text.into() }]);
    }
    let unreadable = |error: mailparse::MailParseError| format!("the user data is no valid MIME message: {error}");
    let message = mailparse::parse_mail(text.as_bytes()).map_err(unreadable)?;
    let part = |part: &mailparse::ParsedMail| {
        Ok(Part {
            subtype: part.ctype.mimetype.rsplit('/').next().unwrap_or_default().into(),
            filename: part.get_content_disposition().params.remove("filename").unwrap_or_default(),
            text: String::from_utf8(part.get_body_raw().map_err(unreadable)?)
                .map_err(|_| "a part of the user data is not UTF-8 text")?,
        })
    };
    message.parts().filter(|part| !part.ctype.mimetype.starts_with("multipart/")).map(part).collect()
}
