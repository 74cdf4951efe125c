//! Functions on lists and maps.

use std::collections::BTreeMap;

use indexmap::IndexSet;

use super::{MAX_PARTS, Outcome, exactly, expected, within_limit};
use crate::heat::python;
use crate::heat::value::{Map, Value};
use crate::heat::version::{NEWTON, PIKE, Version};

/// Null is an empty one.
fn as_list(value: &Value) -> Result<&[Value], String> {
    value.list().or(value.is_null().then_some(&[])).ok_or_else(|| expected("a list", value))
}

/// Likewise.
fn as_map(value: &Value) -> Result<Map, String> {
    value.map().cloned().or(value.is_null().then(Map::new)).ok_or_else(|| expected("a map", value))
}

pub fn repeat(arguments: &Value, version: Version) -> Outcome {
    let (each, template) =
        arguments.get("for_each").zip(arguments.get("template")).ok_or("it takes `for_each` and `template`")?;
    let permutes = match arguments.get("permutations") {
        _ if version < PIKE => true,
        None => true,
        Some(Value::Bool(permutes)) => *permutes,
        Some(other) => return Err(expected("a boolean as `permutations`", other)),
    };
    let each = each.map().filter(|each| !each.is_empty()).ok_or("`for_each` must be a map with at least one key")?;
    let values = |given: &Value| match given.map() {
        Some(map) if permutes && version >= NEWTON => Ok(Vec::from_iter(map.keys().cloned())),
        _ => as_list(given).map(Vec::from),
    };
    let lists = each.values().map(values).collect::<Result<Vec<_>, _>>()?;
    if !permutes && IndexSet::<_>::from_iter(each.values().filter_map(Value::length)).len() > 1 {
        return Err("without permutations, the lists must be equally long".into());
    }
    let lengths = lists.iter().map(Vec::len);
    let rounds = if permutes { lengths.fold(1, usize::saturating_mul) } else { lengths.min().unwrap_or(0) };

    let mut made = (0, 0);
    let round = |round: usize| {
        let mut rest = round;
        let pick = |list: &Vec<Value>| {
            let position = if permutes { rest % list.len() } else { round };
            rest /= list.len();
            list[position].clone()
        };
        let picked: Vec<_> = lists.iter().rev().map(pick).collect();
        fill(template, &Vec::from_iter(each.keys().zip(picked.iter().rev())), &mut made)
    };
    (0..rounds).map(round).collect()
}

/// `made` counts the parts and the bytes.
fn fill(template: &Value, pairs: &[(&Value, &Value)], made: &mut (usize, usize)) -> Outcome {
    made.0 += 1;
    match template {
        _ if made.0 > MAX_PARTS => Err(format!("it would give more than {MAX_PARTS} parts")),
        Value::Text(text) => {
            let mut text = text.to_string();
            for (key, value) in pairs {
                let (key, value) =
                    key.text().zip(value.text()).ok_or("the keys and the values of `for_each` must be text")?;
                within_limit(made.1 + text.len() + text.matches(key).count().saturating_mul(value.len()))?;
                text = text.replace(key, value);
            }
            made.1 += text.len();
            Ok(text.into())
        }
        Value::List(items) => items.iter().map(|item| fill(item, pairs, made)).collect(),
        Value::Map(map) => {
            map.iter().map(|(key, value)| Ok((fill(key, pairs, made)?, fill(value, pairs, made)?))).collect()
        }
        _ => Ok(template.clone()),
    }
}

pub fn merge(arguments: &Value, _: Version) -> Outcome {
    let maps = arguments.list().ok_or_else(|| expected("a list of maps", arguments))?;
    Ok(maps.iter().map(as_map).collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
}

pub fn rename(arguments: &Value, _: Version) -> Outcome {
    let [map, changes] = exactly(arguments, "a map, and a map of `keys` and `values`")?;
    let map = as_map(map)?;
    let mut changes = as_map(changes)?;
    let mut take = |key: &str| as_map(&changes.swap_remove(&Value::from(key)).unwrap_or_default());
    let keys = take("keys")?;
    let values = take("values")?;
    let mut renamed = Map::new();
    if !changes.is_empty() {
        return Err("its second map may have only `keys` and `values`".into());
    }
    for (key, value) in &map {
        let new = keys.get(key).filter(|new| !new.is_null());
        if new.is_some_and(|new| (new != key && map.contains_key(new)) || renamed.contains_key(new)) {
            return Err(format!("the new name of the key {} is taken", python::text(key)));
        }
        renamed.insert(new.unwrap_or(key).clone(), values.get(value).unwrap_or(value).clone());
    }
    Ok(renamed.into())
}

pub fn filter(arguments: &Value, _: Version) -> Outcome {
    let [unwanted, list] = exactly(arguments, "the values to drop, and a list")?;
    if !list.is_true() || (!unwanted.is_true() && list.list().is_some()) {
        return Ok(list.clone());
    }
    let unwanted = IndexSet::<_>::from_iter(as_list(unwanted)?);
    Ok(as_list(list)?.iter().filter(|item| !unwanted.contains(*item)).cloned().collect())
}

pub fn concat(arguments: &Value, _: Version) -> Outcome {
    let lists = arguments.list().ok_or_else(|| expected("a list of lists", arguments))?;
    Ok(lists.iter().map(as_list).collect::<Result<Vec<_>, _>>()?.concat().into())
}

pub fn concat_unique(arguments: &Value, version: Version) -> Outcome {
    Ok(IndexSet::<_>::from_iter(as_list(&concat(arguments, version)?)?).into_iter().cloned().collect())
}

pub fn contains(arguments: &Value, _: Version) -> Outcome {
    match exactly(arguments, "a value and a list")? {
        [item, Value::List(items)] => Ok(Value::Bool(items.contains(item))),
        [Value::Text(part), Value::Text(text)] => Ok(Value::Bool(text.contains(&**part))),
        [_, other] => Err(expected("a list, or text within text", other)),
    }
}

pub fn select(arguments: &Value, _: Version) -> Outcome {
    let [index, from] = exactly(arguments, "an index and a list")?;
    let from = match from.text() {
        Some("") => Value::Null,
        Some(text) => python::load(text).ok_or("text to select from must be JSON")?,
        None => from.clone(),
    };
    let found = match (&from, python::integer(index)) {
        (Value::Null, _) => None,
        (Value::Map(_), _) if index.text().is_some() => from.item(index),
        (Value::List(_), Some(index)) => from.item(&Value::Int(index)),
        _ => return Err("it takes a number and a list, or text and a map".into()),
    };
    Ok(found.unwrap_or("".into()))
}

/// Reads lines such as `.member.0.Name=key`.
pub fn members(arguments: &Value, _: Version) -> Outcome {
    let [key, value, lines] = exactly(arguments, "two names and a list")?;
    let (key, value) = key.text().zip(value.text()).ok_or("the two names must be text")?;
    let mut members = BTreeMap::<u64, BTreeMap<_, _>>::new();
    for line in lines.list().ok_or_else(|| expected("a list", lines))? {
        let (place, text) =
            line.text().and_then(|line| line.split_once('=')).ok_or("each item must be text with a `=`")?;
        let place = place.strip_prefix(".member.").and_then(|place| place.split_once('.'));
        if let Some((number, field)) = place.and_then(|(number, field)| Some((number.parse().ok()?, field))) {
            members.entry(number).or_default().insert(field, text);
        }
    }
    Ok(members.values().filter_map(|member| Some((*member.get(key)?, Value::from(*member.get(value)?)))).collect())
}
