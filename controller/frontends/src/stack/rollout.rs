//! Reads a step's `rollout`. It is one for all of the step's nodes, so it can read only `params`.

use stoker_model::problem::Problem;
use stoker_plan::yaml::Node;
use stoker_plan::{Amount, Order, Promotion, Rollout};

use super::keys;
use super::reader::Reader;
use super::scalar::{self, Expected};

pub fn read(reader: &mut Reader, node: Option<&Node>) -> Result<Rollout, Problem> {
    let Some(node) = node else { return Ok(Rollout::default()) };
    match reader.tracking_nodes(|reader| read_fields(reader, node)) {
        (Ok(_), true) => {
            Err(node.at.problem("a rollout can read only `params`; for a share of the group, use a percentage"))
        }
        (rollout, _) => rollout,
    }
}

fn read_fields(reader: &mut Reader, node: &Node) -> Result<Rollout, Problem> {
    let default = Rollout::default();
    let Some(fields) = reader.fields(node, &keys::ROLLOUT)? else {
        return Ok(default);
    };
    let is_manual = reader.field(&fields, "promote", scalar::either("manual", "automatic", "automatic or manual"))?;
    Ok(Rollout {
        promotion: if is_manual == Some(true) { Promotion::Manual } else { Promotion::Automatic },
        order: Order::Ascending,
        every_change: true,
        batch: reader.field(&fields, "batch", at_least_one)?.unwrap_or(default.batch),
        canary: reader.field(&fields, "canary", amount)?.filter(|canary| !is_zero(*canary)),
        pause: reader.field(&fields, "pause", scalar::duration)?.unwrap_or(default.pause),
        max_failures: reader.field(&fields, "max_failures", amount)?.unwrap_or(default.max_failures),
        first: reader.field(&fields, "first", scalar::boolean)?.unwrap_or(default.first),
    })
}

fn is_zero(amount: Amount) -> bool {
    matches!(amount, Amount::Count(0) | Amount::Percent(0))
}

fn amount(text: &str) -> Result<Amount, Expected> {
    let amount = match text.strip_suffix('%') {
        Some(percent) => percent.trim_end().parse().ok().filter(|percent| *percent <= 100).map(Amount::Percent),
        None => text.parse().ok().map(Amount::Count),
    };
    amount.ok_or("a number of nodes, or a percentage such as 25%")
}

fn at_least_one(text: &str) -> Result<Amount, Expected> {
    Some(amount(text)?).filter(|amount| !is_zero(*amount)).ok_or("a number or a percentage above zero")
}
