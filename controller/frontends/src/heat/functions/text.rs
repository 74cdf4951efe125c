//! Functions that give text, or take it apart.

use aws_lc_rs::digest;
use md5::Digest;

use super::{Outcome, exactly, expected, within_limit};
use crate::heat::python::{self, Keys};
use crate::heat::value::Value;
use crate::heat::version::{LIBERTY, Version};

fn as_text(value: &Value) -> Result<&str, String> {
    value.text().ok_or_else(|| expected("text", value))
}

pub fn join(arguments: &Value, version: Version) -> Outcome {
    let (separator, lists) = match arguments.list().unwrap_or_default() {
        [separator, lists @ ..] if lists.len() == 1 || (version >= LIBERTY && !lists.is_empty()) => {
            (as_text(separator)?, lists)
        }
        _ => return Err("it takes a separator and a list".into()),
    };
    let mut items = Vec::new();
    let mut size = 0;
    for list in lists.iter().filter(|list| if version >= LIBERTY { list.is_true() } else { !list.is_null() }) {
        for item in list.list().ok_or_else(|| expected("a list", list))? {
            items.push(match item {
                Value::Null => String::new(),
                Value::List(_) | Value::Map(_) if version >= LIBERTY => python::json(item, Keys::Sorted),
                _ => as_text(item)?.into(),
            });
            size += separator.len() + items.last().map_or(0, String::len);
            within_limit(size)?;
        }
    }
    Ok(items.join(separator).into())
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Strictness {
    Lax,
    /// Every key must be in the template.
    Used,
    /// And no value may be empty.
    Filled,
}

pub fn replace(arguments: &Value, version: Version, strictness: Strictness) -> Outcome {
    let (template, params) =
        arguments.get("template").zip(arguments.get("params")).ok_or("it takes `template` and `params`")?;
    let mut params: Vec<_> = params.map().ok_or_else(|| expected("a map as `params`", params))?.iter().collect();
    params.sort_by_key(|(key, _)| (std::cmp::Reverse(key.length()), key.text()));
    let replacement = |(key, value): (&Value, &Value)| {
        let key = key.text().filter(|key| !key.is_empty()).ok_or("each key of `params` must be text, and not empty")?;
        match value {
            _ if strictness == Strictness::Filled && (value.is_null() || value.length() == Some(0)) => {
                Err(format!("the value of {key} is empty"))
            }
            Value::Null => Ok((key.to_owned(), String::new())),
            Value::List(_) | Value::Map(_) if version >= LIBERTY => Ok((key.into(), python::json(value, Keys::Sorted))),
            Value::List(_) | Value::Map(_) => {
                Err(format!("in this version, the value of {key} must be text or a number"))
            }
            _ => Ok((key.into(), python::text(value))),
        }
    };
    let replacements = params.into_iter().map(replacement).collect::<Result<Vec<_>, String>>()?;

    // Each piece with whether it is still the template's own, since what is put in is not searched again.
    let mut pieces = vec![(as_text(template)?, true)];
    for (key, value) in &replacements {
        let mut next = Vec::with_capacity(pieces.len());
        let before = pieces.len();
        for (piece, is_own) in pieces {
            let mut parts = piece.splitn(if is_own { usize::MAX } else { 1 }, key.as_str());
            next.extend(parts.next().map(|first| (first, is_own)));
            next.extend(parts.flat_map(|part| [(value.as_str(), false), (part, true)]));
        }
        if strictness >= Strictness::Used && next.len() == before {
            return Err(format!("{key} is not in the template"));
        }
        pieces = next;
    }
    within_limit(pieces.iter().map(|(piece, _)| piece.len()).sum())?;
    Ok(pieces.into_iter().map(|(piece, _)| piece).collect::<String>().into())
}

pub fn old_replace(arguments: &Value, version: Version) -> Outcome {
    let [params, template] = exactly(arguments, "a map and a template")?;
    replace(
        &[("params", params.clone()), ("template", template.clone())].into_iter().collect(),
        version,
        Strictness::Lax,
    )
}

pub fn split(arguments: &Value, _: Version) -> Outcome {
    let [separator, text, rest @ ..] = arguments.list().unwrap_or_default() else {
        return Err("it takes a separator, text and perhaps an index".into());
    };
    let pieces: Value = match (separator, text) {
        (_, Value::Null) => return Ok(Value::Null),
        (Value::Null, _) => as_text(text)?.split_whitespace().map(Value::from).collect(),
        _ if !separator.is_true() => return Err("the separator is empty".into()),
        _ => as_text(text)?.split(as_text(separator)?).map(Value::from).collect(),
    };
    let Some(index) = rest.first() else { return Ok(pieces) };
    let index = python::integer(index).ok_or_else(|| expected("a whole number as the index", index))?;
    pieces.item(&Value::Int(index)).ok_or_else(|| format!("there is no piece {index}"))
}

pub fn old_split(arguments: &Value, version: Version) -> Outcome {
    exactly::<2>(arguments, "a separator and text")?.iter().try_for_each(|argument| as_text(argument).map(drop))?;
    split(arguments, version)
}

pub fn digest(arguments: &Value, _: Version) -> Outcome {
    let [name, text] = exactly(arguments, "an algorithm and text")?;
    let bytes = as_text(text)?
        .chars()
        .map(u8::try_from)
        .collect::<Result<Vec<_>, _>>()
        .map_err(|_| "it takes only Latin-1 text")?;
    let algorithm = match as_text(name)?.to_lowercase().as_str() {
        "md5" => return Ok(hex::encode(md5::Md5::digest(bytes)).into()),
        "sha1" => &digest::SHA1_FOR_LEGACY_USE_ONLY,
        "sha224" => &digest::SHA224,
        "sha256" => &digest::SHA256,
        "sha384" => &digest::SHA384,
        "sha512" => &digest::SHA512,
        "sha512_256" => &digest::SHA512_256,
        "sha3_256" => &digest::SHA3_256,
        "sha3_384" => &digest::SHA3_384,
        "sha3_512" => &digest::SHA3_512,
        _ => return Err("the algorithm must be md5, sha1, sha224, sha256, sha384, sha512, sha512_256, sha3_256, sha3_384 or sha3_512".into()),
    };
    Ok(hex::encode(digest::digest(algorithm, &bytes)).into())
}
