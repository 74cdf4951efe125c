//! Where a machine gets the agent's package, as the table that `package.sh` reads.

use stoker_proto::PackageList;

pub fn is_word(text: &str) -> bool {
    text.chars().all(|character| character.is_ascii_graphic())
}

/// The script's table: on each line a format, an architecture or `any`, a digest or `-`, who serves it, and a URL.
pub fn sources(urls: &[String], offered: &PackageList) -> Result<String, String> {
    if !urls.is_empty() {
        return urls.iter().map(|url| outside(url, offered)).collect();
    }
    if offered.packages.is_empty() {
        return Err(
            "the controller has no packages of the agent; start it with --packages DIR, or give --package-url".into()
        );
    }
    let mut seen = std::collections::HashSet::new();
    let newest = offered.packages.iter().filter(|package| seen.insert((&package.format, &package.architecture)));
    let lines = newest.flat_map(|package| {
        offered.addresses.iter().map(move |address| {
            let format = &package.format;
            let architecture = &package.architecture;
            let digest = &package.digest;
            let file = &package.file;
            format!("{format} {architecture} {digest} controller https://{address}/packages/{file}\n")
        })
    });
    Ok(lines.collect())
}

fn outside(given: &str, offered: &PackageList) -> Result<String, String> {
    let wrong = |what| format!("--package-url {what}");
    let (url, digest) = given.split_once("#sha256=").map_or((given, None), |(url, digest)| (url, Some(digest)));
    let file = url.split('?').next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
    let format = ["deb", "rpm"].into_iter().find(|format| file.rsplit_once('.').is_some_and(|(_, end)| end == *format));
    let is_web = is_word(url) && (url.starts_with("https://") || url.starts_with("http://"));
    let format = match format {
        Some(format) if is_web => format,
        _ => return Err(wrong("takes the http or https URL of a .deb or .rpm file")),
    };
    let architecture = [("x86_64", "amd64"), ("aarch64", "arm64")]
        .into_iter()
        .find(|(kernel, debian)| file.contains(kernel) || file.contains(debian))
        .map_or("any", |(kernel, _)| kernel);
    let known = offered.packages.iter().find(|package| package.file == file).map(|package| package.digest.as_str());
    let digest = match digest.or(known) {
        Some(digest) if hex::decode(digest).is_ok_and(|bytes| bytes.len() == 32) => digest.to_ascii_lowercase(),
        Some(_) => return Err(wrong("needs 64 hexadecimal digits after #sha256=")),
        None if url.starts_with("https://") => "-".into(),
        None => {
            return Err(wrong("needs https, or #sha256=HEX after it: otherwise anybody on the way could become root"));
        }
    };
    Ok(format!("{format} {architecture} {digest} other {url}\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_from_elsewhere_is_held_to_a_digest_or_comes_over_tls() {
        let line = |url: &str| outside(url, &PackageList::default());
        assert_eq!(
            line("https://a.test/agent_arm64.deb?key=1").unwrap(),
            "deb aarch64 - other https://a.test/agent_arm64.deb?key=1\n"
        );
        assert_eq!(
            line(&format!("http://a.test/a.rpm#sha256={}", "AB".repeat(32))).unwrap(),
            format!("rpm any {} other http://a.test/a.rpm\n", "ab".repeat(32))
        );
        for (url, cause) in [
            ("http://a.test/a.deb", "needs https"),
            ("https://a.test/a.deb#sha256=12", "64 hexadecimal"),
            ("https://a.test/", ".deb or .rpm"),
            ("file:///a.deb", "http or https"),
            ("https://a.test/\nruncmd:/a.deb", "http or https"),
        ] {
            assert!(line(url).unwrap_err().contains(cause), "{url}");
        }
    }
}
