//! AutoScalingGroup and ScalingPolicy. A group's size is a part of the revision's memory, so each scaling is a revision.

use std::ops::RangeInclusive;
use std::time::Duration;

use stoker_model::problem::{Location, Problem};

use super::groups::{Batching, Members};
use super::{Builder, Definition, MAX_RESOURCES, Place, Stop, known};
use crate::heat::memory::{Change, GroupMemory, ScalingMemory};
use crate::heat::resources::{Attributes, Resource};
use crate::heat::value::Path;

const ADJUSTMENTS: [&str; 3] = ["change_in_capacity", "exact_capacity", "percent_change_in_capacity"];

#[derive(Clone)]
pub(super) struct Limits {
    group: Path,
    sizes: RangeInclusive<usize>,
    /// In seconds, for a policy that has none of its own.
    cooldown: u32,
}

pub struct Policy {
    at: Location,
    limits: Limits,
    adjustment: Adjustment,
    cooldown: u32,
}

enum Adjustment {
    By(f64),
    To(f64),
    ByPercent { percent: f64, smallest_step: f64 },
}

impl ScalingMemory {
    /// The oldest members leave first.
    fn resized(self, size: usize) -> Self {
        Self { oldest: self.oldest + self.size.saturating_sub(size), size, ..self }
    }
}

impl Policy {
    pub fn group(&self) -> &Path {
        &self.limits.group
    }

    /// A share of the group is rounded towards no change, and is at least one member.
    fn size_after(&self, size: usize) -> usize {
        let size = size as f64;
        let wanted = match self.adjustment {
            Adjustment::By(change) => size + change,
            Adjustment::To(wanted) => wanted,
            Adjustment::ByPercent { percent, smallest_step } => {
                let share = (size * percent / 100.0).abs();
                let step = if share < 1.0 { share.ceil() } else { share.floor() };
                size + step.max(smallest_step).copysign(percent)
            }
        };
        (wanted.max(0.0) as usize).clamp(*self.limits.sizes.start(), *self.limits.sizes.end())
    }

    /// `now` is in milliseconds since the Unix epoch.
    pub fn apply(&self, before: ScalingMemory, now: i64) -> Result<ScalingMemory, Problem> {
        let Limits { group, sizes, .. } = &self.limits;
        let size = self.size_after(before.size);
        if size == before.size {
            let (fewest, most) = (sizes.start(), sizes.end());
            return Err(self
                .at
                .problem(format!("{group} would stay at {size}; its size must be from {fewest} to {most}")));
        }
        if now < before.cools_until {
            let left = humantime::format_duration(Duration::from_secs(
                (before.cools_until - now).unsigned_abs().div_ceil(1000),
            ));
            return Err(self.at.problem(format!("{group} is in its cooldown for another {left}")));
        }
        Ok(ScalingMemory { cools_until: now + i64::from(self.cooldown) * 1000, ..before.resized(size) })
    }
}

impl Builder<'_> {
    pub(super) fn scaling_group(&mut self, definition: &Definition, place: &Place) -> Result<Resource, Stop> {
        let properties =
            definition.properties.only("resource min_size max_size desired_capacity cooldown rolling_updates")?;
        let fewest = properties.require("min_size")?.count("min_size", 0, 0..=MAX_RESOURCES as u32)?;
        let most = properties.require("max_size")?.count("max_size", 0, fewest as u32..=u32::MAX)?;
        let desired = match properties.raw("desired_capacity").is_null() {
            true => None,
            false => Some(properties.count("desired_capacity", 0, fewest as u32..=most as u32)?),
        };

        let digest = super::groups::digest_of(&properties.raw("resource"));
        let known = self.program.memory.groups.get(&definition.path).and_then(|known| Some((known, known.scaling?)));
        let (change, scaling) = match (known, &self.knowledge.before) {
            (None, _) => (Change::New, ScalingMemory { size: desired.unwrap_or(fewest), ..ScalingMemory::default() }),
            (Some((known, scaling)), None) => (known.change, scaling),
            (Some((known, scaling)), Some(_)) => {
                let change = if known.definition == digest { Change::Same } else { Change::Other };
                (change, scaling.resized(desired.unwrap_or(scaling.size).clamp(fewest, most)))
            }
        };
        let memory = GroupMemory { definition: digest, change, scaling: Some(scaling), ..GroupMemory::default() };
        self.built.groups.insert(definition.path.clone(), memory);

        let rolling = Batching::of(properties, "rolling_updates", "max_batch_size pause_time min_in_service")?;
        if rolling.is_some() {
            self.built.rolling_groups.push(definition.path.clone());
        }
        let members = Members {
            names: (scaling.oldest..)
                .take(scaling.size.min(MAX_RESOURCES + 1))
                .map(|number| number.to_string())
                .collect(),
            resource: properties.require("resource")?.inner("resource")?,
            index_variable: None,
            batching: if change == Change::Other { rolling } else { None },
        };
        let place = self.inside(definition, place)?;
        let (members, done) = self.make_members(definition, &place, members)?;
        let cooldown = properties.count("cooldown", 0, 0..=u32::MAX)? as u32;
        self.scaling_groups
            .insert(place.id.clone(), Limits { group: definition.path.clone(), sizes: fewest..=most, cooldown });
        Ok(Resource { done, ..definition.resource(place.id, Attributes::Scaling(members)) })
    }

    /// One for a group of another stack is left to the cloud.
    pub(super) fn scaling_policy(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let properties = &definition.properties;
        let group = properties.raw("auto_scaling_group_id");
        let Some(limits) = group.text().and_then(|id| self.scaling_groups.get(id)).cloned() else {
            return Ok(self.unmanaged(definition));
        };
        properties.only("auto_scaling_group_id adjustment_type scaling_adjustment cooldown min_adjustment_step")?;
        let kind = properties.require("adjustment_type")?.choice("adjustment_type", &ADJUSTMENTS)?;
        let amount = properties.require("scaling_adjustment")?.number("scaling_adjustment", 0.0, -1e6..=1e6)?;
        let smallest_step = properties.number("min_adjustment_step", 0.0, 0.0..=1e6)?;
        let policy = Policy {
            at: definition.at.clone(),
            adjustment: match kind.as_str() {
                "change_in_capacity" => Adjustment::By(amount),
                "exact_capacity" => Adjustment::To(amount),
                _ => Adjustment::ByPercent { percent: amount, smallest_step },
            },
            cooldown: properties.count("cooldown", limits.cooldown, 0..=u32::MAX)? as u32,
            limits,
        };
        self.built.policies.insert(definition.path.clone(), policy);
        Ok(definition.resource(self.id(&definition.path), Attributes::Partial(known([]))))
    }
}
